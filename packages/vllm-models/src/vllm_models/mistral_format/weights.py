"""consolidated.safetensors, with its tensors named and ordered as Transformers has them."""

import re
from pathlib import Path

from torch import Tensor

from vllm.api import CheckpointError, SafetensorsLoader
from vllm_models.mistral_format import MistralFormat
from vllm_models.text_half import has_tower

_OUTSIDE_LAYERS = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "vision_encoder": "vision_tower",
    "vision_language_adapter": "multi_modal_projector",
    "patch_merger": "multi_modal_projector.patch_merger",
    "pre_mm_projector_norm": "multi_modal_projector.norm",
}
_ATTENTION = {
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "wq_a": "q_a_proj",
    "q_a_norm": "q_a_layernorm",
    "wq_b": "q_b_proj",
    "wkv_a_with_mqa": "kv_a_proj_with_mqa",
    "kv_a_norm": "kv_a_layernorm",
    "wkv_b": "kv_b_proj",
}
_MLP = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_SCALES = {"qscale_weight": "weight_scale", "qscale_act": "input_scale"}

_IN_TOWER = _ATTENTION | _MLP | {"w_in": "linear_1", "w_out": "linear_2"} | _SCALES

_TOWER = "vision_encoder.transformer."
_ROTATED = re.compile(
    rf"({re.escape(_TOWER)})?layers\.\d+\.attention\.w(?P<projection>[qk])\.(?P<kind>.+)"
)
_WEIGHT_SCALES = "qscale_weight", "weight_scale", "weight_scale_inv"


class ConsolidatedLoader(SafetensorsLoader):
    filename = "consolidated.safetensors"
    other_names = MistralFormat.weight_files

    def rename(self, name: str) -> str:
        """A name that isn't known stays, and is then reported as unexpected."""
        match name.split("."):
            case ["layers", index, *module, kind] if inner := _in_layer(module, kind):
                return f"model.layers.{index}.{inner}"
            case [first, *rest] if first in _OUTSIDE_LAYERS:
                return ".".join([_OUTSIDE_LAYERS[first], *(_IN_TOWER.get(x, x) for x in rest)])
        return name

    def map_file(self, path: Path) -> dict[str, Tensor]:
        tensors = super().map_file(path)
        for name, tensor in tensors.items():
            self._has_paired_rows(name, tensor)  # So that it refuses before any weight is read.
        return tensors

    def read(self, path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """RoPE turns neighbouring rows together in the file, and a head's halves in the model."""
        tensors = super().read(path, tensors)
        for name, tensor in tensors.items():
            if self._has_paired_rows(name, tensor):
                pairs = tensor.unflatten(0, (-1, self._head_dim(name) // 2, 2))
                tensors[name] = pairs.transpose(1, 2).flatten(0, 2)
        return tensors

    def _has_paired_rows(self, name: str, tensor: Tensor) -> bool:
        """Whether it has a row for each of the queries' or the keys' features."""
        if not (match := _ROTATED.fullmatch(name)):
            return False
        if match[1] and not has_tower(self.config.hf_config):
            return False
        if (kind := match["kind"]) in ("weight", "bias"):
            return True
        if tensor.numel() == 1:
            return False
        config, head_dim = self.config.hf_config.get_text_config(), self._head_dim(name)
        is_query = match["projection"] == "q"
        heads = config.num_attention_heads if is_query else config.num_key_value_heads
        if kind in _WEIGHT_SCALES:
            if len(tensor) == heads * head_dim:
                return True
            if all(rows % head_dim == 0 for rows in self._block_rows()):
                return False  # No row leaves its block.
        raise CheckpointError(
            f"{name}, of shape {tuple(tensor.shape)}, can't be reordered for RoPE. In Mistral's "
            "format, wq and wk must be unpacked, with scales for the tensor, for each row or for "
            "blocks of whole heads. Use the model's files in Transformers' format."
        )

    def _head_dim(self, name: str) -> int:
        whole = self.config.hf_config
        config = whole.vision_config if name.startswith(_TOWER) else whole.get_text_config()
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    def _block_rows(self) -> list[int]:
        """How many rows share a scale, in each of the schemes that have blocks."""
        settings = getattr(self.config.hf_config, "quantization_config", None) or {}
        groups = (settings.get("config_groups") or {}).values()
        blocks = [(group.get("weights") or {}).get("block_structure") for group in groups]
        return [block[0] for block in (*blocks, settings.get("weight_block_size")) if block]


def _in_layer(module: list[str], kind: str) -> str | None:
    kind = _SCALES.get(kind, kind)
    match module:
        case ["attention_norm"]:
            return f"input_layernorm.{kind}"
        case ["ffn_norm"]:
            return f"post_attention_layernorm.{kind}"
        case ["attention", part] if part in _ATTENTION:
            return f"self_attn.{_ATTENTION[part]}.{kind}"
        case ["attention", part] if part.endswith("_fake_quantizer") and kind == "input_scale":
            return f"self_attn.{part.removesuffix('_fake_quantizer')}_scale"  # For an FP8 cache.
        case ["feed_forward", part] if part in _MLP:
            return f"mlp.{_MLP[part]}.{kind}"
        case ["feed_forward", "gate" | "experts", *_]:  # Mixtral's experts keep w1, w2 and w3.
            return ".".join(["block_sparse_moe", *module[1:], kind])
        case ["gate"]:
            return f"mlp.gate.{kind}"
        case ["experts" | "shared_experts", *_, part] if part in _MLP:
            return ".".join(["mlp", *module[:-1], _MLP[part], kind])
    return None
