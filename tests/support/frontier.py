"""Tiny checkpoints of the families with sparse attention, hyper-connections or KDA.

Indexers have 32 heads. With a few, many scores are exactly zero, and which of those Transformers
chooses depends on the length of the whole sequence.
"""

import atexit
import shutil
import tempfile
from functools import cache

import pytest
import torch
import transformers

from support.tokenizers import byte_level_tokenizer
from vllm.testing import case

_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
_BASE = {key: value for key, value in case.TINY.items() if key != "model_type"}
_BASE |= {"pad_token_id": None, "num_key_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
_MLA = {"kv_lora_rank": 32, "q_lora_rank": 48, "qk_rope_head_dim": 16}
_MLA |= {"qk_nope_head_dim": 24, "v_head_dim": 40}
_INDEX = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 24}
_V32 = _BASE | _EXPERTS | _MLA | _INDEX
_V32 |= {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_KDA = {"num_heads": 2, "head_dim": 16, "short_conv_kernel_size": 4}
_QWEN = _BASE | {
    **{"num_key_value_heads": 2, "head_dim": 32, "hc_count": 3, "hc_lowrank": 24},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16},
    **{"indexer_budget": 24, "indexer_compress_ratio": 4},
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [2, 1, 1]},
}
_QWEN_MOE = _QWEN | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
_QWEN_MOE |= {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "hc_count": 4}
_QWEN_MOE |= {"ngram_vocab_size_base": 101, "split_ngram_parts": 4, "output_gate_type": "sigmoid"}
_QWEN_MOE |= {"eos_token_id": 29}  # The prompts have it, and it cuts their n-grams.
_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
_TOWER |= {"out_hidden_size": 64, "projection_intermediate_size": 32}

# By name: the model type, and its config's values.
FRONTIER = {
    "deepseek-v3.2": (
        "deepseek_v32",
        _V32 | {"rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1, "mscale_all_dim": 1}},
    ),
    "glm-5": (
        "glm_moe_dsa",
        _V32 | {"num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]},
    ),
    "glm-5-next": (
        "glm5_next",
        {
            "vision_config": _TOWER,
            "text_config": _V32
            | {"qk_rope_head_dim": 0, "index_kpool": 4, "linear_attn_config": _KDA}
            | {"layer_types": ["linear_attention", "full_attention"]}
            | {"mlp_layer_types": ["dense", "sparse"]},
        },
    ),
    "kimi-linear": (
        "kimi_linear",
        _BASE
        | _MLA
        | {"q_lora_rank": None, "num_experts": 4, "num_experts_per_token": 2}
        | {"moe_intermediate_size": 48, "mla_use_nope": True}
        | {"linear_attn_config": _KDA | {"kda_layers": [1], "full_attn_layers": [2]}},
    ),
    "qwen4": ("qwen4_text", _QWEN),
    "qwen4-exp": ("qwen4_exp_text", _QWEN_MOE),
    "deepseek-v4": (
        "deepseek_v4",
        {key: value for key, value in _BASE.items() if key != "intermediate_size"}
        | _EXPERTS
        | _INDEX
        | {"num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 48}
        | {"o_groups": 2, "o_lora_rank": 32, "qk_rope_head_dim": 8, "sliding_window": 24}
        | {"compress_ratios": [0, 4, 128], "compress_rate_hca": 32, "index_topk": 6}
        | {"n_routed_experts": 4, "num_hash_layers": 1, "rope_parameters": _YARN},
    ),
}


def random_model(family, **overrides):
    """`overrides` are for the text's config. Skips a family that this Transformers lacks."""
    model_type, values = FRONTIER[family]
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"Transformers {transformers.__version__} has no {model_type}.")
    if "text_config" in values:
        overrides = {"text_config": values["text_config"] | overrides}
    model = case.random_model({"model_type": model_type} | values | overrides)
    assert model.config.model_type == model_type
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith("dt_bias"):  # From a short memory to a long one.
            tensor -= torch.linspace(0, 6, len(tensor))
        if "qwen" in family and "norm" in name and "linear_attn" not in name:
            tensor -= 1  # It stores its gains less one.
        if name.endswith(("hc.scale", "hc_scale")):
            tensor += 0.5
        if name.endswith(("position_bias", "compress_ape", "sinks")):
            tensor *= 6
        if name.endswith("tid2eid"):  # Some name an expert twice.
            tensor.random_(model.config.n_routed_experts, generator=generator)
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(0, 0.2, generator=generator)
        if name.endswith("ple_embedding.ngram_embedding.weight"):
            tensor *= 6
        if hasattr(model.config.get_text_config(), "swiglu_limit") and "mlp." in name:
            if name.endswith(("gate_proj.weight", "up_proj.weight", "gate_up_proj")):
                tensor *= 5  # So that some reach the limit.
            elif "down_proj" in name:
                tensor /= 25
    return model


def save_checkpoint(folder, family, **overrides):
    random_model(family, **overrides).save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    return str(folder)


@cache
def checkpoint(family):
    """The folder of a checkpoint that the whole test run shares. Don't change its files."""
    folder = tempfile.mkdtemp(prefix=f"tiny-{family}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_checkpoint(folder, family)
