"""What families make of real configs, and the options that they refuse."""

import json
from pathlib import Path

import pytest
import torch
from transformers.models.bloom.modeling_bloom import build_alibi_tensor

from support.checkpoints import checkpoint, copy_checkpoint, edit_json, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from vllm import EngineArgs
from vllm.api import AttentionBackend, CheckpointError, PluginError
from vllm.config.resolve import resolve_model_config
from vllm.plugins.kinds import ATTENTION_BACKENDS
from vllm_models.baichuan import alibi_slopes

_BAICHUAN = {"architectures": ["BaichuanForCausalLM"], "model_type": "baichuan"}
_7B = {"hidden_size": 4096, "num_attention_heads": 32, "max_position_embeddings": 4096}
_13B = {"hidden_size": 5120, "num_attention_heads": 40, "model_max_length": 4096}
_GLM = {"architectures": ["ChatGLMModel"], "model_type": "chatglm", "seq_length": 32768}
_STRETCHED = {"max_position_embeddings": 2048}
_COMMAND_R = {"architectures": ["CohereForCausalLM"], "model_type": "cohere"}


@pytest.mark.parametrize(
    ("values", "length", "expected"),
    [
        (_BAICHUAN | _7B | {"vocab_size": 64000}, 4096, {"alibi": False, "normalize_head": False}),
        (_BAICHUAN | _13B | {"vocab_size": 64000}, 4096, {"alibi": True, "normalize_head": False}),
        (_BAICHUAN | _7B | {"vocab_size": 125696}, 4096, {"alibi": False, "normalize_head": True}),
        (_BAICHUAN | _13B | {"vocab_size": 125696}, 4096, {"alibi": True, "normalize_head": True}),
        (_GLM | {"rope_ratio": 16, "_name_or_path": "THUDM/chatglm2-6b-32k"}, 32768, {}),
        (_GLM | {"rope_ratio": 16, "_name_or_path": "tuned"}, 32768, _STRETCHED),
        (_GLM | {"rope_ratio": 50, "padded_vocab_size": 65024}, 32768, {"vocab_size": 65024}),
        (_COMMAND_R | {"max_position_embeddings": 8192, "model_max_length": 131072}, 131072, {}),
    ],
)
def test_what_real_configs_leave_unsaid(tmp_path, values, length, expected):
    (tmp_path / "config.json").write_text(json.dumps(values))
    config = resolve_model_config(EngineArgs(model=str(tmp_path), device="cpu"))
    assert config.max_model_len == length
    assert {key: getattr(config.hf_config, key) for key in expected} == expected


@pytest.mark.parametrize("heads", [1, 6, 32, 40])
def test_alibi_slopes_are_blooms(heads):
    expected = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    assert alibi_slopes(heads) == pytest.approx(expected.tolist(), rel=1e-5)


def test_a_scaling_takes_the_place_of_internlms_own(tmp_path):
    folder = copy_checkpoint(tmp_path, "internlm2")
    edit_json(tmp_path / "config.json", rope_scaling=None, rotary={"type": "dynamic"})
    with start(folder, rope_scaling={"type": "linear", "factor": 2.0}) as llm:
        (output,) = llm.generate(random_prompts(50), greedy(logprobs=2), use_tqdm=False)
    oracle(checkpoint("internlm2")).check(output)


def test_the_cache_holds_only_the_latent():
    with start(checkpoint("deepseek-v2"), kv_cache_memory_bytes=2**20, block_size=16) as llm:
        layers, features = 2, 32 + 16
        assert llm.llm_engine.info.num_blocks == 2**20 // (layers * 16 * features * 4)


@pytest.mark.parametrize(
    ("family", "option", "value"),
    [
        ("llama", "is_causal", False),
        ("gemma2", "use_bidirectional_attention", True),
        ("gemma3", "attn_logit_softcapping", 30.0),
        ("qwen2", "layer_types", ["full_attention", "linear_attention"]),
        ("chatglm3", "position_encoding_2d", True),
        ("chatglm3", "apply_residual_connection_post_layernorm", True),
        ("chatglm3", "pre_seq_len", 128),
        ("baichuan", "quantization_bit", 4),
        ("minicpm", "sparse_config", {"topk": 64}),
        ("deepseek-v2", "topk_method", "lottery"),
        ("deepseek-v3", "index_topk", 2048),
    ],
)
def test_an_option_that_is_not_built_is_refused_by_name(tmp_path, family, option, value):
    edit_json(Path(copy_checkpoint(tmp_path, family), "config.json"), **{option: value})
    with pytest.raises(CheckpointError, match=option):
        start(tmp_path)


@pytest.mark.parametrize(
    ("values", "message"),
    [({"n_group": 5}, "5 equal groups"), ({"num_experts_per_tok": 7}, "7 experts a token")],
)
def test_a_routing_that_cannot_be_is_refused(values, message):
    with pytest.raises(CheckpointError, match=message):
        start(checkpoint("deepseek-v2"), hf_overrides=values)


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("gemma2", "soft_cap"),
        ("baichuan2-alibi", "alibi_slopes"),
        ("command-r", "rotary_interleaved"),
    ],
)
def test_a_backend_serves_only_the_options_that_it_lists(monkeypatch, family, option):
    monkeypatch.setattr(ATTENTION_BACKENDS, "_claims", dict(ATTENTION_BACKENDS._claims))
    ATTENTION_BACKENDS.register("plain", type("Plain", (AttentionBackend,), {}))
    with pytest.raises(PluginError, match=f"it lacks {option}"):
        start(checkpoint(family), attention_backend="plain")
    with start(checkpoint(family), attention_backend="reference") as llm:
        (output,) = llm.generate(random_prompts(50), greedy(logprobs=2), use_tqdm=False)
    oracle(checkpoint(family)).check(output)
