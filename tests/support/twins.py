"""Checkpoints in formats that Transformers doesn't write.

Each is made from its *twin*, a Transformers model that computes the same function and so is its
oracle. A disguise takes the twin's config and tensors, and gives those of the real format.
"""

import json
import re
from functools import partial

import torch
from safetensors.torch import load_file, save_file

from support.papers import taps

_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "rms_norm_eps",
    "bos_token_id",
    "eos_token_id",
)


def _config(twin, architecture, model_type, *keys, **values):
    own_code = {"AutoConfig": f"configuration_{model_type}.Config"}
    identity = {"architectures": [architecture], "model_type": model_type, "auto_map": own_code}
    return identity | {key: twin[key] for key in (*_SIZES, *keys)} | values


def _renamed(tensors, *rules):
    for pattern, replacement in rules:
        tensors = {re.sub(pattern, replacement, name): x for name, x in tensors.items()}
    return tensors


def _merge_qkv(tensors, name, groups=1):
    """Each group's queries, keys and values come before the next group's."""
    for query in [each for each in tensors if ".q_proj." in each]:
        parts = [tensors.pop(query.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        pieces = [part.chunk(groups)[group] for group in range(groups) for part in parts]
        tensors[query.replace("q_proj", name)] = torch.cat(pieces)
    return tensors


def _minicpm(twin, tensors):
    config = _config(
        twin,
        "MiniCPMForCausalLM",
        "minicpm",
        "num_key_value_heads",
        "max_position_embeddings",
        scale_emb=twin["embedding_multiplier"],
        scale_depth=twin["residual_multiplier"] * twin["num_hidden_layers"] ** 0.5,
        dim_model_base=twin["hidden_size"] // twin["logits_scaling"],
    )
    del config["model_type"]
    return config, tensors


def _chatglm(twin, tensors, **values):
    heads, kv_heads = twin["num_attention_heads"], twin["num_key_value_heads"]
    config = _config(
        twin,
        "ChatGLMModel",
        "chatglm",
        add_qkv_bias=True,
        kv_channels=twin["head_dim"],
        multi_query_attention=kv_heads < heads,
        multi_query_group_num=2,
        seq_length=512,
        **values,
    )
    config = _renamed(
        config,
        ("^vocab", "padded_vocab"),
        ("intermediate", "ffn_hidden"),
        ("hidden_layers", "layers"),
        ("rms_norm_eps", "layernorm_epsilon"),
    )
    return config, {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)} | _renamed(
        _merge_qkv(tensors, "query_key_value", 1 if kv_heads < heads else heads),
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        ("model.norm", "model.final_layernorm"),
        ("^model", "transformer.encoder"),
        ("lm_head", "transformer.output_layer"),
        ("self_attn", "self_attention"),
        ("o_proj", "dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
    )


def _internlm(twin, tensors):
    rope = twin["rope_parameters"]
    rotary = {"base": rope["rope_theta"], "type": "dynamic", "scaling_factor": rope["factor"]}
    keys = "num_key_value_heads", "max_position_embeddings"
    return _config(twin, "InternLMForCausalLM", "internlm", *keys, rotary=rotary), tensors


def _internlm2(twin, tensors):
    rope, keys = twin["rope_parameters"], ("num_key_value_heads", "max_position_embeddings")
    config = _config(twin, "InternLM2ForCausalLM", "internlm2", *keys, bias=False)
    config["rope_theta"] = rope["rope_theta"]
    config["rope_scaling"] = {"type": rope["rope_type"], "factor": rope["factor"]}
    return config, _renamed(
        _merge_qkv(tensors, "wqkv", twin["num_key_value_heads"]),
        ("embed_tokens", "tok_embeddings"),
        ("post_attention_layernorm", "ffn_norm"),
        ("input_layernorm", "attention_norm"),
        ("self_attn", "attention"),
        ("o_proj", "wo"),
        ("mlp.gate_proj", "feed_forward.w1"),
        ("mlp.down_proj", "feed_forward.w2"),
        ("mlp.up_proj", "feed_forward.w3"),
        ("lm_head", "output"),
    )


def _baichuan(twin, tensors):
    config = _config(twin, "BaiChuanForCausalLM", "baichuan", "max_position_embeddings")
    return config, _merge_qkv(tensors, "W_pack")


def _baichuan2(twin, tensors):
    """The twin's head has rows of length one. Real sizes would imply the two options."""
    options = {"alibi": True, "normalize_head": True, "model_max_length": 512}
    tensors["lm_head.weight"] *= torch.linspace(0.2, 5, twin["vocab_size"])[:, None]
    config = _config(twin, "BaichuanForCausalLM", "baichuan", **options)
    return config, _merge_qkv(tensors, "W_pack")


def _baichuan_m1(twin, tensors):
    keys = [key for key in twin if re.search("key_value_heads|swa|window|max_position", key)]
    config = _config(twin, "BaichuanM1ForCausalLM", "baichuan_m1", *keys)
    tensors["lm_head.weight"] *= torch.linspace(0.2, 5, twin["vocab_size"])[:, None]
    for layer in range(twin["num_hidden_layers"]):
        for kind, weights in zip("kv", taps(twin, layer), strict=True):
            stored = weights[None, None, :, None].clone()
            tensors[f"model.layers.{layer}.self_attn.conv_{kind}"] = stored
    config["rope_theta"] = twin["rope_parameters"]["rope_theta"]
    return config, _merge_qkv(tensors, "W_pack")


def _gemma3_with_vision(twin, tensors):
    keys = "num_key_value_heads", "head_dim", "sliding_window", "query_pre_attn_scalar"
    text = {key: twin[key] for key in (*_SIZES, *keys)} | {"sliding_window_pattern": 2}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3"}
    vision = "vision_tower.vision_model.post_layernorm.bias", "multi_modal_projector.weight"
    tensors = _renamed(tensors, ("^", "language_model.")) | {name: torch.ones(1) for name in vision}
    return config | {"text_config": text}, tensors


def _gemma4_with_vision(twin, tensors):
    text = {key: value for key, value in twin.items() if key != "per_layer_config"}
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    text |= {"use_bidirectional_attention": "vision", "architectures": None}
    config = {"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4"}
    vision = "model.vision_tower.std_bias", "model.embed_vision.embedding_projection.weight"
    tensors = _renamed(tensors, ("^model", "model.language_model"))
    return config | {"text_config": text}, tensors | {name: torch.ones(1) for name in vision}


def _llama4_with_vision(twin, tensors):
    newer = "rope_parameters", "layer_types", "moe_layers", "architectures"
    text, scaling = {k: x for k, x in twin.items() if k not in newer}, twin["rope_parameters"]
    text |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    text |= {"attn_temperature_tuning": 4, "for_llm_compressor": False}
    config = {"architectures": ["Llama4ForConditionalGeneration"], "model_type": "llama4"}
    vision = "vision_model.class_embedding", "multi_modal_projector.linear_1.weight"
    tensors = _renamed(tensors, ("^", "language_model.")) | {name: torch.ones(1) for name in vision}
    return config | {"text_config": text}, tensors


def _deepseek_with_draft_layer(twin, tensors):
    draft = f"model.layers.{twin['num_hidden_layers']}.eh_proj.weight"
    options = {"num_nextn_predict_layers": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    return twin | options, tensors | {draft: torch.ones(1)}


def _kimi_with_vision(twin, tensors):
    text = twin | {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    config = {"architectures": ["KimiK25ForConditionalGeneration"], "model_type": "kimi_k25"}
    config["auto_map"] = {"AutoConfig": "configuration_kimi_k25.KimiK25Config"}
    vision = "vision_tower.patch_embed.proj.bias", "mm_projector.pre_norm.bias"
    tensors = _renamed(tensors, ("^", "language_model.")) | {name: torch.ones(1) for name in vision}
    return config | {"text_config": text, "vision_config": {"patch_size": 14}}, tensors


def _minimax(twin, tensors):
    config = {key: x for key, x in twin.items() if key != "rope_parameters"}
    config |= {"rotary_dim": 8, "rope_theta": twin["rope_parameters"]["rope_theta"]}
    config |= {"attn_type_list": [1, 1], "use_qk_norm": True, "qk_norm_type": "per_layer"}
    return config | {"auto_map": {"AutoConfig": "configuration_minimax_m2.Config"}}, tensors


def _qwen3_5_with_vision(twin, tensors):
    """With stacked experts, and a head for multi-token prediction."""
    text = {
        key: x for key, x in twin.items() if key not in ("architectures", "partial_rotary_factor")
    }
    text |= {"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []}
    config = {"architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe"}
    config |= {"tie_word_embeddings": text.pop("tie_word_embeddings"), "text_config": text}
    tensors = _renamed(tensors, (r"^model\.(language_model\.)?", "model.language_model."))
    others = "model.visual.pos_embed.weight", "mtp.fc.weight"
    return config, tensors | {name: torch.ones(1) for name in others}


def _nemotron_h(twin, tensors):
    """As it is published: with a pattern for its layers, and with layers that draft tokens."""
    config = {key: x for key, x in twin.items() if not key.endswith("layers_block_type")}
    config |= {"hybrid_override_pattern": "ME*E", "num_hidden_layers": 4}
    config["auto_map"] = {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"}
    config["attention_head_dim"] = config.pop("head_dim")
    return config, tensors | {"mtp.layers.0.eh_proj.weight": torch.ones(1)}


DISGUISES = {
    "baichuan": _baichuan,
    "baichuan-m1": _baichuan_m1,
    "baichuan2-alibi": _baichuan2,
    "chatglm2": partial(_chatglm, rope_ratio=4, _name_or_path="THUDM/chatglm2-6b-32k"),
    "chatglm3": partial(_chatglm, rope_ratio=50),
    "deepseek-v3": _deepseek_with_draft_layer,
    "gemma3-with-vision": _gemma3_with_vision,
    "gemma4-moe": _gemma4_with_vision,
    "internlm": _internlm,
    "internlm2": _internlm2,
    "kimi-k2.5": _kimi_with_vision,
    "llama4": _llama4_with_vision,
    "minicpm": _minicpm,
    "minimax-m2": _minimax,
    "nemotron-h": _nemotron_h,
    "qwen3.5-moe-with-vision": _qwen3_5_with_vision,
}


def disguise(family, folder):
    """Rewrite the twin in `folder / "twin"` into `folder`."""
    twin = json.loads((folder / "twin" / "config.json").read_text())
    tensors = {k: x.clone() for k, x in load_file(folder / "twin" / "model.safetensors").items()}
    config, tensors = DISGUISES[family](twin, tensors)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
