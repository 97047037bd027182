"""From params.json to the values of a config.json."""

from typing import Any

from vllm_models.mistral_format.section import Section

_SIZES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "hidden_dim": "intermediate_size",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "vocab_size": "vocab_size",
}
_MLA_SIZES = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
_ARCHITECTURES = {
    "mistral": "MistralForCausalLM",
    "ministral": "MinistralForCausalLM",
    "ministral3": "Ministral3ForCausalLM",
    "mistral3": "Mistral3ForConditionalGeneration",
    "mistral4": "Mistral4ForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
_ACTIVATION_SCHEMES = {"TENSOR": "static", "NO_SCALES": "dynamic"}
_ORIGINAL = "original_max_position_embeddings"
_UNSTATED_LENGTH = 128_000


def transformers_config(values: dict[str, Any]) -> dict[str, Any]:
    params = Section(values)
    params.require(model_type="transformer", causal=True, use_biases=False)
    params.drop("max_batch_size")
    config = {theirs: params.size(key) for key, theirs in _SIZES.items()}
    length = params.size("max_seq_len", _UNSTATED_LENGTH)
    config |= {
        "max_position_embeddings": params.size("max_position_embeddings", length),
        "rms_norm_eps": params.take("norm_eps", float),
        "hidden_act": params.take("activation", str, "silu"),
        "tie_word_embeddings": params.take("tied_embeddings", bool, False),
    }
    if "kv_lora_rank" in params:
        config |= _mistral4(params)
    elif "moe" in params:
        config |= _mixtral(params, config)
    else:
        config |= _dense(params, config)
    if "vision_encoder" in params and config["model_type"] != "mixtral":
        config = {
            "model_type": "mistral3",
            "text_config": config,
            "tie_word_embeddings": config["tie_word_embeddings"],
            **_vision(params.section("vision_encoder")),
        }
    config["architectures"] = [_ARCHITECTURES[config["model_type"]]]
    config["dtype"] = params.take("dtype", str, "bfloat16")
    config |= _quantization(params)
    params.finish()
    return config


def _vision(tower: Section) -> dict[str, Any]:
    """Pixtral 12B and Large merge no patches, and only their text halves are loaded."""
    if tower.take("mm_projector_id", str, "") != "patch_merge":
        return {}
    tower.require(num_channels=3, add_pre_mm_projector_layer_norm=True)
    tower.drop("image_break_token_id", "image_end_token_id")  # The tokenizer has them.
    sizes = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    vision = {key: tower.size(key) for key in (*sizes, "patch_size", "image_size")}
    vision["image_size"] = tower.size("max_image_size", vision["image_size"])
    vision |= {"rope_theta": tower.take("rope_theta", float), "hidden_act": "silu"}
    config = {
        "vision_config": vision,
        "image_token_index": tower.take("image_token_id", int),
        "spatial_merge_size": tower.size("spatial_merge_size", 1),
        "multimodal_projector_bias": tower.take("adapter_bias", bool, True),
    }
    tower.finish()
    return config


def _dense(params: Section, shared: dict[str, Any]) -> dict[str, Any]:
    config = _attention(params, shared)
    if "llama_4_scaling" in params:
        _add_query_scale(params, config["rope_parameters"])
        return config | {"model_type": "ministral3"}
    return config | {"model_type": "ministral" if "layer_types" in config else "mistral"}


def _mixtral(params: Section, shared: dict[str, Any]) -> dict[str, Any]:
    moe = params.section("moe")
    config = {
        "model_type": "mixtral",
        "num_local_experts": moe.size("num_experts"),
        "num_experts_per_tok": moe.size("num_experts_per_tok"),
        "intermediate_size": moe.size("expert_hidden_dim", shared["intermediate_size"]),
    }
    moe.require(num_shared_experts=0, first_k_dense_replace=0, routed_scale=1)
    _finish_moe(moe)
    return config | _attention(params, shared)


def _mistral4(params: Section) -> dict[str, Any]:
    """MLA, with routed and shared experts. Mistral Large 3 is one too."""
    params.drop("head_dim")  # The sizes of a head's parts say it all.
    config = {key: params.size(key) for key in _MLA_SIZES}
    moe = params.section("moe")
    config |= {
        "model_type": "mistral4",
        "q_lora_rank": params.size("q_lora_rank", None),
        "n_routed_experts": moe.size("num_experts"),
        "num_experts_per_tok": moe.size("num_experts_per_tok"),
        "moe_intermediate_size": moe.size("expert_hidden_dim"),
        "n_shared_experts": moe.size("num_shared_experts"),
        "first_k_dense_replace": moe.take("first_k_dense_replace", int, 0),
        "routed_scaling_factor": moe.take("routed_scale", float, 1.0),
        "rope_parameters": _rope(params, usual_theta=1e4, mla=True),
    }
    _finish_moe(moe)
    if "llama_4_scaling" in params:
        _add_query_scale(params, config["rope_parameters"])
    return config


def _finish_moe(moe: Section) -> None:
    moe.require(route_every_n=1, num_expert_groups=1, num_expert_groups_per_tok=1)
    moe.require(renorm_strategy="WEIGHTS", use_load_balancing_bias=False)
    moe.drop("expert_parallel", "expert_model_parallel")  # How it was trained.
    moe.finish()


def _attention(params: Section, shared: dict[str, Any]) -> dict[str, Any]:
    config = _windows(params, shared["num_hidden_layers"])
    even_share = shared["hidden_size"] // shared["num_attention_heads"]
    usual_theta = 1e4 if config["sliding_window"] else 1e6  # The first releases state none.
    return config | {
        "head_dim": params.size("head_dim", even_share),
        "rope_parameters": _rope(params, usual_theta),
    }


def _windows(params: Section, layers: int) -> dict[str, Any]:
    """One window for all layers, or a list that repeats, in which a null is full attention."""
    given = params.take("sliding_window", default=None)
    pattern = given if isinstance(given, list) else [given]
    sizes = {str(size) for size in pattern if size is not None}  # Some releases quote theirs.
    valid = all(size.isdecimal() and int(size) for size in sizes)
    if not (valid and pattern and len(sizes) <= 1 and layers % len(pattern) == 0):
        expected = "one size, or a list of that size and nulls whose length divides n_layers"
        params.refuse("sliding_window", given, expected)
    config: dict[str, Any] = {"sliding_window": int(*sizes) if sizes else None}
    if sizes and None in pattern:
        types = ["sliding_attention" if size else "full_attention" for size in pattern]
        config["layer_types"] = types * (layers // len(pattern))
    return config


def _rope(params: Section, usual_theta: float, mla: bool = False) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": params.take("rope_theta", float, usual_theta)}
    if "yarn" not in params:
        return rope
    yarn = params.section("yarn")
    rope |= {
        "rope_type": "yarn",
        "factor": yarn.take("factor", float),
        _ORIGINAL: yarn.size(_ORIGINAL),
        "beta_fast": yarn.take("beta", float, 32.0),
        "beta_slow": yarn.take("alpha", float, 1.0),
    }
    if not yarn.take("apply_scale", bool, True):
        # Not as equal `mscale` and `mscale_all_dim`, under which MLA still scales its scores.
        rope["attention_factor"] = 1.0
    elif mla:  # Engines disagree on whether the features that RoPE leaves still are scaled.
        yarn.refuse("apply_scale", True, "false with MLA")
    yarn.finish()
    return rope


def _add_query_scale(params: Section, rope: dict[str, Any]) -> None:
    scaling = params.section("llama_4_scaling")
    rope["llama_4_scaling_beta"] = scaling.take("beta", float)
    period = scaling.size(_ORIGINAL)
    if rope.setdefault(_ORIGINAL, period) != period:
        scaling.refuse(_ORIGINAL, period, f"the same as yarn's, {rope[_ORIGINAL]}")
    scaling.finish()


def _quantization(params: Section) -> dict[str, Any]:
    if "quantization_config" in params:
        return {"quantization_config": params.take("quantization_config", dict)}
    if not (values := params.take("quantization", dict, None)):
        return {}
    if method := values.get("quant_method"):  # A quantization_config, under the other key.
        return {"quantization_config": values | {"quant_method": str(method).replace("_", "-")}}
    fp8 = Section(values, "quantization.")
    fp8.require(qformat_weight="fp8_e4m3")
    if (scheme := fp8.take("qscheme_act", str, "TENSOR")) not in _ACTIVATION_SCHEMES:
        fp8.refuse("qscheme_act", scheme, " or ".join(_ACTIVATION_SCHEMES))
    fp8.finish()
    settings = {"quant_method": "fp8", "activation_scheme": _ACTIVATION_SCHEMES[scheme]}
    return {"quantization_config": settings}
