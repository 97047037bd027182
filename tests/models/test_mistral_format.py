"""Mistral's own files give what the same model gives in Transformers."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, random_prompts
from support.engines import complete, greedy, start
from support.mistral_files import RESERVED, TEMPLATE, save_mistral
from support.oracle import Oracle
from support.quantized import SAVED, engine, error, expected, logprobs
from support.ranks import in_threads
from support.tokenizers import CHAT_TEMPLATE, byte_level_tokenizer
from vllm import EngineArgs
from vllm.api import CheckpointError, VLLMValidationError, get_tokenizer
from vllm.testing.case import TINY, random_model

FLAGS = {"config_format": "mistral", "load_format": "mistral", "tokenizer_mode": "mistral"}
ORIGINAL = {"original_max_position_embeddings": 32}
PARAMS = {
    **{"dim": 64, "n_layers": 2, "hidden_dim": 160, "vocab_size": 384, "norm_eps": 0.01},
    **{"n_heads": 4, "n_kv_heads": 2, "head_dim": 32, "max_position_embeddings": 512},
    **{"rope_theta": 500.0, "q_lora_rank": None, "moe": None},
}
CONFIG = TINY | {"rms_norm_eps": 0.01, "head_dim": 32, "sliding_window": None, "rope_theta": 500.0}

YARN = {"factor": 16, "beta": 8, "alpha": 2, **ORIGINAL}
LONG = {"yarn": YARN | {"apply_scale": False}, "llama_4_scaling": {"beta": 0.3, **ORIGINAL}}
ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, **ORIGINAL}
ROPE |= {"beta_fast": 8.0, "beta_slow": 2.0}
LONG_ROPE = ROPE | {"llama_4_scaling_beta": 0.3}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2, "image_size": 4}
TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 1}
MLA = {"q_lora_rank": 48, "kv_lora_rank": 32, "v_head_dim": 24}
MLA |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
MOE = {"num_experts": 4, "num_experts_per_tok": 2}
SHARED_MOE = MOE | {"expert_hidden_dim": 48, "num_shared_experts": 1, "routed_scale": 1.5}
SHARED_MOE |= {"first_k_dense_replace": 1, "route_every_n": 1, "expert_parallel": 1}
FP8 = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}

# name: (what differs in params.json, and in the oracle's config)
MODELS = {
    "first release": (
        {"sliding_window": 24, "rope_theta": None, "max_position_embeddings": None},
        {"model_type": "mistral", "sliding_window": 24, "rope_theta": 1e4},
    ),
    "scaled yarn": (
        {"yarn": YARN | {"apply_scale": True}},
        {"model_type": "mistral", "rope_parameters": ROPE},
    ),
    "interleaved windows": (
        {"sliding_window": [None, 24]},
        {"model_type": "ministral", "sliding_window": 24}
        | {"layer_types": ["full_attention", "sliding_attention"]},
    ),
    "ministral3": (
        LONG | {"tied_embeddings": True, "vision_encoder": TOWER | {"image_token_id": 10}},
        {"model_type": "ministral3", "tie_word_embeddings": True}
        | {"rope_parameters": LONG_ROPE | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "mixtral": (
        {"moe": MOE, "rope_theta": None},
        {"model_type": "mixtral", "num_local_experts": 4, "rope_theta": 1e6},
    ),
    "mistral4": (
        LONG | MLA | {"n_kv_heads": 4, "moe": SHARED_MOE, "vision_encoder": TOWER},
        MLA
        | {"model_type": "mistral4", "num_key_value_heads": 4, "first_k_dense_replace": 1}
        | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
        | {"routed_scaling_factor": 1.5, "rope_parameters": LONG_ROPE | {"attention_factor": 1.0}},
    ),
}
QUICK = "first release", "ministral3", "mixtral", "mistral4"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """From a name to two folders, Mistral's and Transformers'. Don't change their files."""
    root = tmp_path_factory.mktemp("formats")

    def save(name):
        own, twin = root / name, root / f"{name} twin"
        if not own.exists():
            params, config = PARAMS | MODELS[name][0], CONFIG | MODELS[name][1]
            if "vision_encoder" in params:
                tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
                parts = {"text_config": config, "vision_config": TOWER | {"head_dim": 8}}
                config = {"model_type": "mistral3", **parts, **tied}
            (model := random_model(config)).save_pretrained(twin)
            save_mistral(own, model.state_dict(), params)
        return own, twin

    return save


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved("first release")[0], tmp_path / "model")


def check(folder, twin, **arguments):
    oracle, prompts = Oracle(twin), random_prompts(70, 9)  # Past the window, and YaRN's length.
    with start(folder, max_model_len=128, max_num_seqs=2, **arguments) as llm:
        for output in llm.generate(prompts, greedy(3, prompt_logprobs=1), use_tqdm=False):
            oracle.check(output)


@pytest.mark.parametrize(
    "name",
    [*QUICK, *(pytest.param(x, marks=pytest.mark.thorough) for x in MODELS if x not in QUICK)],
)
def test_a_model_matches_transformers(saved, name):
    check(*saved(name))


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ministral3", "mixtral", "mistral4"])
def test_on_two_ranks(saved, name, monkeypatch):
    in_threads(monkeypatch)
    check(*saved(name), tensor_parallel_size=2, **FLAGS)


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["ministral3", "mixtral", "mistral4"])
@pytest.mark.parametrize("argument", ["config_format", "load_format"])
def test_a_config_goes_with_the_other_formats_weights(saved, name, argument, tmp_path):
    own, twin = saved(name)
    for source in own, twin:
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    check(tmp_path, twin, **{argument: "mistral"})


@pytest.mark.parametrize("indexed", [True, False])
def test_shards(saved, folder, indexed):
    tensors = load_file(whole := folder / "consolidated.safetensors")
    files = {x: f"consolidated-0000{i % 2 + 1}-of-00002.safetensors" for i, x in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    whole.unlink()
    if indexed:
        (folder / f"{whole.name}.index.json").write_text(json.dumps({"weight_map": files}))
    check(folder, saved("first release")[1])


def quantized(name, folder, **params):
    """One of the checkpoints that real quantizers wrote, in Mistral's files."""
    config = json.loads((SAVED / name / "config.json").read_text())
    sizes = {"dim": 128, "n_layers": 1, "hidden_dim": 256, "vocab_size": 96, "head_dim": 64}
    sizes |= {"n_heads": 2, "n_kv_heads": config["num_key_value_heads"]}
    params = params or {"quantization_config": config["quantization_config"]}
    params |= sizes | {"norm_eps": 1e-6, "rope_theta": 1e4}
    return save_mistral(folder, load_file(SAVED / name / "model.safetensors"), params)


@pytest.mark.parametrize(
    ("name", "params", "arguments"),
    [
        ("compressed-fp8-static", {"quantization": FP8}, {"kv_cache_dtype": "fp8"}),
        ("compressed-fp8-dynamic", {"quantization": FP8 | {"qscheme_act": "NO_SCALES"}}, {}),
        ("compressed-fp8-block", {}, {}),
    ],
)
def test_fp8_matches_the_quantizers_logits(name, params, arguments, tmp_path):
    prompt, logits = expected(name)
    with engine(quantized(name, tmp_path, **params), **arguments) as llm:
        assert error(logprobs(llm, prompt), logits) < 0.005


@pytest.mark.thorough
def test_fp8_on_two_ranks(tmp_path, monkeypatch):
    """Each rank scales its own share of the activations, so the quantizer's logits differ."""
    in_threads(monkeypatch)
    name, results = "compressed-fp8-dynamic", []
    for source in SAVED / name, quantized(name, tmp_path):
        with engine(source, tensor_parallel_size=2) as llm:
            results.append(logprobs(llm, expected(name)[0]))
    assert results[0].equal(results[1])


@pytest.mark.thorough
def test_fp8_experts_and_mla(saved, tmp_path):
    own, twin = saved("mistral4")
    shutil.copytree(own, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "params.json", quantization=FP8)
    with edit_tensors(tmp_path, "consolidated.safetensors") as tensors:
        for name in [x for x in tensors if x.startswith("layers") and x.split(".")[-2][0] == "w"]:
            module, scale = name.removesuffix(".weight"), tensors[name].abs().max() / 448
            tensors[name] = (tensors[name] / scale).to(torch.float8_e4m3fn)
            tensors[f"{module}.qscale_weight"] = scale
            tensors[f"{module}.qscale_act"] = torch.tensor(1 / 16)
        for part in "qkv":
            tensors[f"layers.0.attention.{part}_fake_quantizer.qscale_act"] = torch.tensor(0.1)
    (prompt,) = random_prompts(4)
    with engine(tmp_path) as llm:
        assert error(logprobs(llm, prompt), Oracle(twin).logits(prompt)) < 0.3


def test_rows_that_cannot_be_reordered_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"attention\.w[qk]\.\w+, of shape .* reordered"):
        engine(quantized("gptq-4", tmp_path / "packed"))
    halves = {"quant_method": "fp8", "weight_block_size": [32, 128]}
    folder = quantized("fp8-block", tmp_path / "blocks", quantization_config=halves)
    with edit_tensors(folder, "consolidated.safetensors") as tensors:
        tensors["layers.0.attention.wq.weight_scale_inv"] = torch.ones(4, 1)
    with pytest.raises(CheckpointError, match=r"wq\.weight_scale_inv.*blocks of whole heads"):
        engine(folder)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("layers.0.attention.sinks", r"unexpected layers\.0\.attention\.sinks"),
        ("layers.0.attention.wq.qscale_weight", r"unexpected .*q_proj\.weight_scale"),
        ("vision_encoder.ln_pre.weight", r"unexpected vision_tower\.ln_pre"),
        ("model.norm.weight", r"holds model\.norm\.weight twice"),
    ],
)
def test_no_tensor_is_passed_over(folder, name, message):
    with edit_tensors(folder, "consolidated.safetensors") as tensors:
        tensors[name] = torch.ones(64 if "norm" in name else 1)
    with pytest.raises(CheckpointError, match=message):
        start(folder)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"dsa": {"index_topk": 8}, "lerope": True}, "sets dsa, lerope, which"),
        ({"multimodal": {"whisper_model_args": {}}}, "sets multimodal,"),
        ({"model_type": "mamba"}, "model_type to 'mamba'"),
        ({"causal": False}, "causal to False"),
        ({"hidden_dim": None}, "lacks hidden_dim"),
        ({"dim": "64"}, "dim to '64'. It must be a whole number"),
        ({"n_heads": 0}, "n_heads to 0"),
        ({"yarn": 4}, "yarn to 4. It must be an object"),
        ({"yarn": YARN | {"truncate": False}}, r"sets yarn\.truncate,"),
        (LONG | {"yarn": YARN | dict.fromkeys(ORIGINAL, 64)}, "the same as yarn's, 64"),
        ({"sliding_window": [8, 24]}, r"sliding_window to \[8, 24\]"),
        ({"sliding_window": [None, 8, 8]}, "divides n_layers"),
        ({"moe": SHARED_MOE}, r"moe\.num_shared_experts to 1"),
        ({"moe": MOE | {"route_every_n": 2}}, r"moe\.route_every_n to 2"),
        (LONG | {"moe": MOE}, "sets llama_4_scaling,"),
        (MLA | {"moe": SHARED_MOE}, "sets sliding_window,"),
        (MLA | {"moe": SHARED_MOE, "yarn": YARN}, r"yarn\.apply_scale to True"),
        ({"quantization": FP8 | {"qformat_weight": "int4"}}, r"quantization\.qformat_weight"),
        ({"quantization": FP8 | {"qscheme_act": "BLOCK"}}, "TENSOR or NO_SCALES"),
    ],
)
def test_what_is_not_built_is_refused_by_name(folder, values, message):
    edit_json(folder / "params.json", **values)
    with pytest.raises(CheckpointError, match=f"params.json .*{message}"):
        EngineArgs(str(folder)).create_model_config()


@pytest.mark.parametrize(
    ("argument", "file"),
    [
        ("config_format", "params.json"),
        ("load_format", "consolidated.safetensors"),
        ("tokenizer_mode", "tekken.json"),
    ],
)
def test_a_format_that_is_named_must_be_there(argument, file):
    with pytest.raises(CheckpointError, match=f"has no {file}.*{argument}"):
        start(**{argument: "mistral"})


def test_other_formats_are_not_read_in_its_place(folder):
    with pytest.raises(CheckpointError, match=r"has no config\.json"):
        start(folder, config_format="hf")
    for argument in "config_format", "tokenizer_mode":
        with pytest.raises(VLLMValidationError, match=f"{argument} must be .*mistral"):
            start(folder, **{argument: "nobodys"})


def ids(*pieces):
    words = {"hello": 259, " w": 260}
    return [RESERVED + words.get(piece, piece) for piece in pieces]


@pytest.mark.parametrize("from_windows", [False, True])
def test_text_and_chat(folder, from_windows):
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")] if from_windows else ():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    text, tokens = "hello wé", ids("hello", " w", *"é".encode())
    with start(folder, max_model_len=64, **FLAGS) as llm:
        (plain,) = llm.generate([text], greedy(1), use_tqdm=False)
        (chat,) = llm.chat([{"role": "user", "content": text}], greedy(1), use_tqdm=False)
        assert llm.get_tokenizer().decode(chat.prompt_token_ids, skip_special_tokens=True) == (
            f"\n{text}"
        )
        ends = greedy(4, ignore_eos=False, logit_bias={2: 100})
        assert complete(llm, text, ends).finish_reason == "stop"
    assert plain.prompt_token_ids == [1, *tokens]
    assert chat.prompt_token_ids == [1, *ids(ord("\n")), 3, *tokens, 4]


@pytest.mark.thorough
def test_with_transformers_tokenizer_and_as_a_draft_model(saved, folder):
    """Mistral Large 3 has a tokenizer.json, and no config.json."""
    own, twin = saved("first release")
    byte_level_tokenizer().save_pretrained(folder)
    draft = {"model": str(own), "num_speculative_tokens": 2}
    check(folder, twin, speculative_config=draft)
    assert get_tokenizer(folder).get_vocab() == byte_level_tokenizer().get_vocab()


@pytest.mark.parametrize("file", ["chat_template.json", "tokenizer_config.json"])
def test_other_places_for_the_template(folder, file):
    (folder / "chat_template.jinja").unlink()
    (folder / file).write_text(json.dumps({"chat_template": TEMPLATE}))
    assert get_tokenizer(folder).chat_template == TEMPLATE


@pytest.mark.skipif(bool(find_spec("mistral_common")), reason="It would write a template.")
def test_with_no_template_the_log_says_how_to_get_one(folder, caplog):
    (folder / "chat_template.jinja").unlink()
    assert get_tokenizer(folder).chat_template is None
    assert "install mistral-common" in caplog.text


@pytest.mark.slow
def test_real_vocabularies_give_mistral_commons_ids(tmp_path):
    """Transformers changes its ways once it finds that library, so `uv sync` leaves it out."""
    library = pytest.importorskip("mistral_common")
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    path = tmp_path / "tekken.json"
    shutil.copy(Path(library.__file__).parent / "data/tekken_240911.json", path)
    ours, theirs = get_tokenizer(tmp_path), MistralTokenizer.from_file(path)
    text = " naïve  東京\r\n\tHTTPServer's 12345 🙂 a/b\n\n"
    assert ours.encode(text) == theirs.instruct_tokenizer.tokenizer.encode(text, True, False)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
    request = ChatCompletionRequest.from_openai(messages)
    chat = ours.apply_chat_template(messages, return_dict=False)
    assert chat == theirs.encode_chat_completion(request).tokens
    # Beside Transformers' files, the library's own tokenizer must not take their place.
    copy_checkpoint(tmp_path, "mistral")
    assert get_tokenizer(tmp_path).chat_template == CHAT_TEMPLATE


def test_only_early_tokenizers_may_leave_out_their_special_tokens(folder):
    edit_json(path := folder / "tekken.json", remove=["special_tokens"])
    assert get_tokenizer(folder).encode("[TOOL_CALLS][SYSTEM_PROMPT]") == [1, 9, 17]
    path.write_text(path.read_text().replace('"v7"', '"v13"'))
    with pytest.raises(CheckpointError, match=r"tekken\.json must have .* special_tokens"):
        get_tokenizer(folder)
