"""Prompts with images in bfloat16 with graphs, against Transformers in float32."""

from dataclasses import replace

import pytest
import torch

from support.checkpoints import checkpoint
from support.gpu import gpu_platform, needs_hopper
from support.video_oracle import check_video, clip
from support.vision import VISION, picture
from support.vision_families import WITH_PROCESSORS, case_of
from support.vision_oracle import TiledOracle, VisionOracle, check_images, mixed_prompts
from vllm import LLM, SamplingParams
from vllm.api import Retention
from vllm.testing import ImagePrompt, check_attention, random_image
from vllm.testing.attention import SPECS
from vllm_kernels_cuda.hopper.attention import HopperAttention
from vllm_kernels_triton.attention import TritonAttention

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On logprobs, whose spread is about 1. Rounding may send a token to another expert, and Gemma 4's
# scores are unscaled. So float32 is held closely too, though it has no Hopper kernels.
TOLERANCES = {"bfloat16": 0.25, "float32": 0.02}
TYPICAL = 0.1
SMALL = {"max_num_batched_tokens": 100, "max_num_seqs": 8, "max_cudagraph_capture_size": 8}


@pytest.mark.parametrize("family", VISION)
def test_chunked_preempted_and_on_prefix_hits(family):
    folder = checkpoint(family)
    oracle, prompts = VisionOracle(folder), mixed_prompts(family)
    settings = {"max_num_batched_tokens": 100, "max_num_seqs": 8, "num_gpu_blocks_override": 5}
    with LLM(folder, dtype="bfloat16", max_model_len=256, **settings) as llm:
        check_images(llm, oracle, prompts, new_tokens=40, tolerance=0.25)
        assert llm.llm_engine.stats().preemptions
        outputs = check_images(llm, oracle, prompts[:1] * 2, tolerance=0.25)
    assert outputs[1].num_cached_tokens


def errors(case, llm, prompts):
    """Of the logprob of each token that is generated."""
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, ignore_eos=True)
    outputs = llm.generate([case.request(each) for each in prompts], params, use_tqdm=False)
    for prompt, output in zip(prompts, outputs, strict=True):
        ids, (answer,) = (
            case.oracle.show(case.request(prompt)["prompt"], prompt.images),
            output.outputs,
        )
        assert output.prompt_token_ids == ids
        rows = case.oracle.logprobs([*ids, *answer.token_ids])[len(ids) - 1 : -1]
        for token, entries, row in zip(answer.token_ids, answer.logprobs, rows, strict=True):
            yield abs(entries[token].logprob - row[token].item())


@pytest.mark.parametrize("family", WITH_PROCESSORS)
def test_a_family_in_bfloat16(family):
    case = case_of(family, DEVICE)
    with case.start(dtype="bfloat16", **SMALL) as llm:
        assert "Attention: reference" not in " ".join(llm.llm_engine.info.kernels)
        alone = [ImagePrompt("{} alone", [random_image(64, 40)])]
        found = torch.tensor(
            [x for each in (case.prompts, alone, case.prompts) for x in errors(case, llm, each)]
        )
    assert found.median() <= TYPICAL and (found > 2 * TOLERANCES["bfloat16"]).float().mean() <= 0.1


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3-vision", "gemma4-vision"])
def test_a_family_in_float32(family):
    case = case_of(family, DEVICE, tolerance=TOLERANCES["float32"])
    with case.start(**SMALL) as llm:
        case.check(llm, case.prompts)


def test_a_video():
    case = case_of("qwen3-vl", DEVICE, tolerance=TOLERANCES["bfloat16"])
    with case.start(dtype="bfloat16", **SMALL) as llm:
        check_video(case, llm, clip(5, 32, 24), [0, 7, 15, 22, 30], 25.0)


def test_smolvlm():
    folder, text, images = checkpoint("smolvlm"), "look <image> here", [picture(300, 280)]
    oracle, params = TiledOracle(folder), SamplingParams(temperature=0, max_tokens=8, logprobs=2)
    with LLM(folder, dtype="bfloat16", max_model_len=256, **SMALL) as llm:
        (output,) = llm.generate({"prompt": text, "multi_modal_data": {"image": images}}, params)
    assert output.prompt_token_ids == oracle.show(text, images)
    oracle.check(output, TOLERANCES["bfloat16"])


@pytest.mark.parametrize(
    "backend", [TritonAttention, pytest.param(HopperAttention, marks=needs_hopper)]
)
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"head_dim": 256, "rotary_dim": 64, "scale": 0.06, "retention": Retention()},
        {"cache_dtype": torch.float8_e4m3fn, "head_dim": 128, "rotary_dim": 128},
    ],
    ids=["window", "wide", "fp8"],
)
def test_attention_with_rows_of_rope_and_with_images(backend, changes):
    spec = replace(SPECS["images"], dtype=torch.bfloat16, **changes)
    assert set(spec.options()) <= set(backend.options)
    limit = 0.08 if spec.cache_dtype else None
    check_attention(backend(spec, gpu_platform()), padded=True, limit=limit)
