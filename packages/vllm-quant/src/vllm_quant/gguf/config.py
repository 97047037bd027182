"""From a file's values and tensor names to those of Transformers."""

import re
from typing import Any

from vllm.api import CheckpointError
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.special_tokens import SpecialTokens

ROPE_FACTORS = "rope_freqs.weight"
_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
_LLAMA_MODULES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_GPT2_MODULES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
# The header's names for sampling's defaults, and those of Transformers.
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def tensor_name(name: str, family: str) -> str:
    """An unknown one is left as it is, for the loader to report."""
    modules, layers = (
        (_GPT2_MODULES, "transformer.h") if family == "gpt2" else (_LLAMA_MODULES, "model.layers")
    )
    parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
    if not parts or parts[2] not in modules:
        return name
    return f"{layers}.{parts[1]}." * bool(parts[1]) + f"{modules[parts[2]]}.{parts[3]}"


def model_config(header: Header) -> dict[str, Any]:
    family = header.need("general.architecture")
    if family not in _ARCHITECTURES or header.values.get(f"{family}.expert_count"):
        found = f"{family} with experts" if family in _ARCHITECTURES else family
        raise CheckpointError(
            f"{header.path} has the architecture {found!r}. Supported in GGUF: "
            f"{', '.join(_ARCHITECTURES)}, with no experts. Use the model's safetensors."
        )
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise CheckpointError(f"{header.path} has no token_embd.weight, so it isn't a whole model.")
    keys = "embedding_length", "feed_forward_length", "block_count", "attention.head_count"
    size, inner, layers, heads = (header.need(f"{family}.{key}") for key in keys)
    length = header.need(f"{family}.context_length")
    specials = SpecialTokens(header)
    config = {
        "architectures": [_ARCHITECTURES[family]],
        "model_type": family,
        "dtype": {"F32": "float32", "F16": "float16"}.get(embedding.type, "bfloat16"),
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": specials.role("bos"),
        "eos_token_id": specials.ends() or None,
        "quantization_config": {"quant_method": "gguf"},
    }
    if family == "gpt2":
        config |= {"n_embd": size, "n_inner": inner, "n_layer": layers, "n_head": heads}
        epsilon = header.need("gpt2.attention.layer_norm_epsilon")
        return config | {"n_positions": length, "layer_norm_epsilon": epsilon}
    head_dim = header.values.get(f"{family}.attention.key_length", size // max(heads, 1))
    return config | {
        "hidden_size": size,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": header.values.get(f"{family}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "max_position_embeddings": length,
        "rms_norm_eps": header.need(f"{family}.attention.layer_norm_rms_epsilon"),
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in header.tensors,
        "rope_parameters": _rope(header, f"{family}.rope", head_dim, length),
    }


def generation_config(header: Header) -> dict[str, Any]:
    stored = {name: header.values.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in stored.items() if value is not None}


def _rope(header: Header, prefix: str, head_dim: int, length: int) -> dict[str, Any]:
    values = header.values
    rope = {"rope_theta": values.get(f"{prefix}.freq_base", 10000.0)}
    if (turned := values.get(f"{prefix}.dimension_count", head_dim)) != head_dim:
        raise CheckpointError(
            f"{header.path} applies RoPE to {turned} of a head's {head_dim} features, and only all "
            "are supported. Use the model's safetensors."
        )
    factor = values.get(f"{prefix}.scaling.factor") or values.get(f"{prefix}.scale_linear")
    kind = values.get(f"{prefix}.scaling.type", "linear" if factor else "none")
    original = values.get(f"{prefix}.scaling.original_context_length", length)
    if kind == "none" and ROPE_FACTORS in header.tensors:
        # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE's form.
        rope |= dict.fromkeys(("short_factor", "long_factor"), header.floats(ROPE_FACTORS))
        rope |= {"factor": 1.0, "attention_factor": 1.0}
        return rope | {"rope_type": "longrope", "original_max_position_embeddings": length}
    if kind == "none":
        return rope | {"rope_type": "default"}
    if kind not in ("linear", "yarn") or not factor or ROPE_FACTORS in header.tensors:
        raise CheckpointError(
            f"{header.path} scales RoPE by {kind!r} with the factor {factor}. Supported in GGUF: "
            "linear, yarn and Llama 3's. Use the model's safetensors."
        )
    rope |= {"original_max_position_embeddings": original} if kind == "yarn" else {}
    return rope | {"rope_type": kind, "factor": factor}
