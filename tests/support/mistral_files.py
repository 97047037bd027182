"""Tiny models in Mistral's own files, made from Transformers' by undoing its conversion."""

import base64
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
RESERVED = 24  # Ids for special tokens. The bytes follow, and then `WORDS`.
WORDS = [b"he", b"ll", b"hell", b"hello", b" w", b"unused"]
TEMPLATE = "{{ bos_token }}\n{% for m in messages %}\n[INST]{{ m.content }}[/INST]{% endfor %}"

_RENAMES = {
    r"^model\.(language_model\.)?": "",
    "^embed_tokens": "tok_embeddings",
    "^lm_head": "output",
    "^vision_tower": "vision_encoder",
    r"^multi_modal_projector\.norm": "pre_mm_projector_norm",
    r"^multi_modal_projector\.patch_merger": "patch_merger",
    r"linear_1": "w_in",
    r"linear_2": "w_out",
    r"\.attention\.([qkvo])_proj": r".attention.w\1",
    "^multi_modal_projector": "vision_language_adapter",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.([qkv])_scale": r"attention.\1_fake_quantizer.qscale_act",
    r"self_attn\.(\w+)_layernorm": r"attention.\1_norm",
    r"self_attn\.(\w+)_proj": r"attention.w\1",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
    r"mlp\.(?=w\d)": "feed_forward.",
    "weight_scale$": "qscale_weight",
    "input_scale": "qscale_act",
}


def consolidated(tensors, params):
    """Transformers' tensors under Mistral's names, with each pair of RoPE's rows side by side."""
    result, tower = {}, params.get("vision_encoder")
    for name, tensor in _unstacked(tensors):
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        name = name.replace("mlp.", "" if params.get("kv_lora_rank") else "feed_forward.")
        half = params["head_dim"] // 2
        if name.startswith("vision_encoder"):
            half = tower["hidden_size"] // tower["num_attention_heads"] // 2
        if re.search(r"layers\.\d+\.attention\.w[qk]\.", name) and tensor.shape[:1] > (half,):
            order = [
                head + row + second
                for head in range(0, len(tensor), 2 * half)
                for row in range(half)
                for second in (0, half)
            ]
            tensor = tensor[order]
        result[name] = tensor.clone(memory_format=torch.contiguous_format)
    if params.get("tied_embeddings"):
        del result["output.weight"]
    return result


def _unstacked(tensors):
    for name, tensor in tensors.items():
        owner, _, kind = name.rpartition(".")
        if not owner.endswith(".experts"):
            yield name, tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, weights in enumerate(tensor):
            for part, weight in zip(parts, weights.chunk(len(parts)), strict=True):
                yield f"{owner}.{expert}.{part}.weight", weight


def tekken():
    """As in published files, the vocabulary lists more tokens than the model has."""
    tokens = [bytes([byte]) for byte in range(256)] + WORDS
    return {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}|[^\s\p{L}\p{N}]+|\s+",
            "num_vocab_tokens": len(tokens),
            "default_vocab_size": RESERVED + len(tokens) - 1,
            "default_num_special_tokens": RESERVED,
            "version": "v7",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": token, "is_control": True}
            for rank, token in enumerate(SPECIAL_TOKENS)
        ],
    }


def save_mistral(folder, tensors, params):
    """Write Transformers' `tensors` as Mistral publishes a model."""
    (folder := Path(folder)).mkdir(exist_ok=True)
    save_file(consolidated(tensors, params), folder / "consolidated.safetensors")
    (folder / "params.json").write_text(json.dumps(params, indent=2))
    (folder / "tekken.json").write_text(json.dumps(tekken(), indent=2))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder
