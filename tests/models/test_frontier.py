"""The families with sparse attention, hyper-connections or KDA, against Transformers."""

import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import edit_json, edit_tensors
from support.frontier import FRONTIER, checkpoint, save_checkpoint
from support.gpu import REAL, Interpreted
from support.interpreter import speed_up
from support.ranks import in_threads
from support.reloading import answer, reloadable
from support.speculation import counts
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import PLATFORMS
from vllm.testing import ModelCase, ModelSuite, Oracle
from vllm.testing.case import greedy, random_prompts

pytestmark = pytest.mark.thorough
ARGUMENTS = {"device": "cpu", "model_impl": "vllm"}
PROMPTS = random_prompts(100, 47, 1)
PROMPTS[0][40] = PROMPTS[0][47] = 29  # Qwen4's end of a sequence.


def case_of(folder, oracle=None, prompts=PROMPTS):
    oracle = oracle or Oracle(folder)
    return ModelCase(str(folder), oracle, prompts, 6, 128, 3e-4, ARGUMENTS)


@cache
def shared_case(family):
    return case_of(checkpoint(family))


def copy_of(family, folder):
    return shutil.copytree(checkpoint(family), folder, dirs_exist_ok=True)


@pytest.mark.parametrize("family", FRONTIER)
def test_batched_in_chunks_and_on_prefix_hits(family):
    case = shared_case(family)
    with case.start(block_size=16, max_num_batched_tokens=27, async_scheduling=True) as llm:
        case.check(llm, PROMPTS, prompt_logprobs=1)
        (again,) = case.check(llm, [PROMPTS[0] + PROMPTS[1][:9]])
    assert again.num_cached_tokens >= 80


@pytest.mark.parametrize("family", ["glm-5", "glm-5-next", "qwen4-exp", "deepseek-v4"])
@pytest.mark.parametrize("way", ["tensor", "pipeline"])
def test_on_two_ranks(family, way, monkeypatch, caplog):
    in_threads(monkeypatch)
    case = shared_case(family)
    with case.start(**{f"{way}_parallel_size": 2}) as llm:
        case.check(llm, PROMPTS[1:])
    assert "can't be sharded as it declares" not in caplog.text


@pytest.mark.parametrize(
    ("family", "values", "named"),
    [
        ("deepseek-v3.2", {"index_topk_freq": 4}, "index_topk_freq"),
        ("deepseek-v3.2", {"index_topk": 0}, "index_topk"),
        ("glm-5", {"indexer_types": ["shared", "full", "full"]}, "indexer_types"),
        ("kimi-linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("kimi-linear", {"linear_attn_config": {"gate_lower_bound": -5}}, "gate_lower_bound"),
        ("deepseek-v4", {"swiglu_limit": 7.0}, "swiglu_limit"),
        ("deepseek-v4", {"scoring_func": "sigmoid"}, "scoring_func"),
    ],
)
def test_an_option_that_is_not_built_is_named(family, values, named, tmp_path):
    edit_json(copy_of(family, tmp_path) / "config.json", **values)
    with pytest.raises(CheckpointError, match=named):
        case_of(tmp_path, oracle=object).start()


@pytest.mark.parametrize(
    ("family", "tensor"), [("deepseek-v4", "tid2eid"), ("qwen4-exp", "ngram_heads_offsets")]
)
def test_a_table_that_points_too_far_is_refused(family, tensor, tmp_path):
    with edit_tensors(copy_of(family, tmp_path)) as tensors:
        next(x for name, x in tensors.items() if name.endswith(tensor)).add_(1000)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        case_of(tmp_path, oracle=object).start()


def test_deepseek_v4_under_its_published_names(tmp_path):
    """They have no `model.`, and a layer for drafting tokens."""
    renames = {r"^model\.": "", "embed_tokens": "embed", r"hc_head\.hc_": "hc_head_"}
    renames |= {r"attn\.norm\.": "attn.kv_norm."}
    with edit_tensors(copy_of("deepseek-v4", tmp_path)) as tensors:
        for name in list(tensors):
            tensor = tensors.pop(name)
            for pattern, replacement in renames.items():
                name = re.sub(pattern, replacement, name)
            tensors[name] = tensor
        tensors["mtp.0.enorm.weight"] = torch.ones(64)
    case = case_of(tmp_path, shared_case("deepseek-v4").oracle)
    with case.start() as llm:
        case.check(llm, PROMPTS[1:2])


@pytest.mark.parametrize("family", ["deepseek-v3.2", "glm-5"])
def test_drafts_with_its_own_last_layer(family, tmp_path):
    case = shared_case(family)
    count = case.oracle.model.config.num_hidden_layers
    last, extra = f"model.layers.{count - 1}.", f"model.layers.{count}."
    with edit_tensors(copy_of(family, tmp_path)) as tensors:
        tensors |= {k.replace(last, extra): x.clone() for k, x in tensors.items() if last in k}
        tensors |= {f"{extra}{x}norm.weight": torch.ones(64) for x in ("e", "h", "shared_head.")}
        tensors[f"{extra}eh_proj.weight"] = torch.eye(64, 128)
    edit_json(tmp_path / "config.json", num_nextn_predict_layers=1)
    drafts = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    with case_of(tmp_path, case.oracle).start(speculative_config=drafts) as llm:
        case.check(llm, PROMPTS[1:])
        assert counts(llm)["drafts"]


def fp8_blocks(weight):
    """Its stored form and scales, which are powers of two, and the values that those stand for."""
    blocks = weight.unflatten(0, (-1, 32)).unflatten(2, (-1, 32))
    scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
    stored = (blocks / scales).to(torch.float8_e4m3fn)
    exact = (stored.float() * scales).view_as(weight)
    return stored.view_as(weight), scales[:, 0, :, 0].to(torch.float8_e8m0fnu), exact


def fp4_groups(weight):
    """Likewise, two to a signed byte."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    levels, groups = torch.cat([levels, -levels]), weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - levels).abs().argmin(3)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(1).byte().view(torch.int8)
    return packed, scales[..., 0].to(torch.float8_e8m0fnu), (levels[codes] * scales).flatten(1)


def test_deepseek_v4_in_fp8_with_fp4_experts(tmp_path):
    sizes = {"q_lora_rank": 64, "moe_intermediate_size": 64}
    rounded = save_checkpoint(tmp_path / "rounded", "deepseek-v4", **sizes)
    packed = shutil.copytree(rounded, tmp_path / "packed")
    with edit_tensors(rounded) as plain, edit_tensors(packed) as stored:
        for name in filter(re.compile(r"(attn\.w\w+|wq_b|\.w\d)\.weight$").search, list(plain)):
            quantize = fp4_groups if ".experts." in name else fp8_blocks
            stored[name], stored[name.replace(".weight", ".scale")], plain[name] = quantize(
                plain[name]
            )
    settings = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [32, 32]}
    edit_json(packed / "config.json", expert_dtype="fp4", quantization_config=settings)
    with case_of(packed, oracle=object).start() as llm:
        (output,) = llm.generate(PROMPTS[1:2], greedy(1, prompt_logprobs=0), use_tqdm=False)
    expected, tokens = Oracle(rounded).logprobs(PROMPTS[1]), PROMPTS[1][1:]
    found = torch.tensor(
        [x[i].logprob for x, i in zip(output.prompt_logprobs[1:], tokens, strict=True)]
    )
    assert (found - expected[range(len(tokens)), tokens]).abs().median() < 0.1


class TestFamily(ModelSuite):
    lora_excluded = ModelSuite.lora_excluded + r"|o_[ab]_proj$"
    int8_tolerance = 0.2  # Rounding changes some of the few keys that are chosen.

    @pytest.fixture(scope="class", params=FRONTIER)
    @classmethod
    def case(cls, request):
        folder = checkpoint(request.param)
        return ModelCase(folder, Oracle(folder), tolerance=3e-4, arguments=ARGUMENTS)

    def test_with_ngram_drafts(self, case):
        drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
        with case.start(speculative_config=drafts) as llm:
            case.check(llm, [case.prompts[0], case.prompts[1] * 2])

    def test_loaded_again(self, case):
        llm, load = reloadable(case.model, **ARGUMENTS)
        with llm:
            tensors = load_file(Path(case.model, "model.safetensors"))
            load({name: x / 2 if x.is_floating_point() else x for name, x in tensors.items()})
            load(tensors)
            case.oracle.check(answer(llm), case.tolerance)


@pytest.mark.slow
@pytest.mark.skipif(REAL, reason="tests/gpu does this on the device")
@pytest.mark.parametrize("family", FRONTIER)
def test_on_the_gpus_kernels_in_the_interpreter(family, monkeypatch):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    PLATFORMS.register("interpreted", Interpreted)
    speed_up(monkeypatch)
    case = shared_case(family)
    settings = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "max_cudagraph_capture_size": 4}
    with case.start(device="interpreted", **settings) as llm:
        assert all("Linear" in x for x in llm.llm_engine.info.kernels if ": reference" in x)
        case.oracle.check(llm.generate([PROMPTS[0][:34]], greedy(3, logprobs=2))[0], case.tolerance)
