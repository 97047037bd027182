"""What architectures share: from a header's values and tensors to those of Transformers."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar

from vllm.api import CheckpointError
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.tensors import Stored, Unread

Config = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"
_NEEDED: Any = object()
_NAME = re.compile(r"(?:blk\.(\d+)\.)?([\w.]+?)(?:\.(weight|bias|scale))?")
_YARN = {  # The header's names, and those of Transformers.
    "yarn_attn_factor": "attention_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_truncate": "truncate",
}


def mlp_modules(suffix: str, owner: str, names: str = "gate_proj up_proj down_proj") -> Config:
    stored = (f"ffn_{part}{suffix}" for part in ("gate", "up", "down"))
    return {ours: f"{owner}.{theirs}" for ours, theirs in zip(stored, names.split(), strict=True)}


class Architecture:
    """By default, a decoder that is laid out as Llama is in Transformers."""

    model_class: str
    model_type: str
    layer_prefix: ClassVar = "model.layers"
    # From a module's name in the file, or else from one tensor's. {} is an expert's number.
    modules: ClassVar[dict[str, str]] = {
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
        "post_attention_norm": "post_attention_layernorm",
        "ffn_gate_inp": "mlp.gate",
        **mlp_modules("", "mlp"),
        **mlp_modules("_exps", "mlp.experts.{}"),
    }

    def __init__(self, header: Header) -> None:
        self.header, self._prefix = header, header.need("general.architecture")

    def value(self, key: str, default: Any = _NEEDED) -> Any:
        key = f"{self._prefix}.{key}"
        return self.header.need(key) if default is _NEEDED else self.header.values.get(key, default)

    def by_layer(self, key: str, default: Any = _NEEDED) -> list[Any]:
        value = self.value(key, default)
        return value[: self.layers] if isinstance(value, list) else [value] * self.layers

    def has(self, name: str) -> bool:
        """Whether there is such a tensor, in any layer or outside them."""
        return any(f".{stored}".endswith(f".{name}") for stored in self.header.tensors)

    def floats(self, name: str) -> list[float]:
        return Stored.find(self.header, name).read().tolist()

    @cached_property
    def layers(self) -> int:
        """Without those that only draft tokens."""
        count = self.value("block_count") - self.value("nextn_predict_layers", 0)
        if not 0 < count <= len(self.header.tensors):
            raise CheckpointError(
                f"{self.header.path} has {len(self.header.tensors)} tensors for {count} layers, so "
                "it isn't a whole model."
            )
        return count

    @property
    def head_dim(self) -> int:
        size, heads = self.value("embedding_length"), self.value("attention.head_count")
        return self.value("attention.key_length", size // heads)

    def kv_heads(self) -> list[int]:
        return self.by_layer("attention.head_count_kv", self.value("attention.head_count"))

    def config(self) -> Config:
        return {
            "hidden_size": self.value("embedding_length"),
            "intermediate_size": self.by_layer("feed_forward_length", 0)[0],
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.value("attention.head_count"),
            "num_key_value_heads": max(self.kv_heads()),
            "head_dim": self.head_dim,
            "max_position_embeddings": self.value("context_length"),
            "rms_norm_eps": self.value("attention.layer_norm_rms_epsilon"),
            "attention_bias": self.has("attn_output.bias"),
            "rope_parameters": self.rope(),
        }

    def experts(self, count: str = "num_experts", inner: str = "moe_intermediate_size") -> Config:
        """The config's values for them, under this model's names."""
        down = [x for name, x in self.header.tensors.items() if "ffn_down_exps.weight" in name]
        if not down:
            raise CheckpointError(
                f"{self.header.path} has no ffn_down_exps tensor. If it was converted before "
                "llama.cpp stacked experts, convert the model again."
            )
        top_k = self.value("expert_used_count")
        return {count: self.value("expert_count"), inner: down[0].shape[-1]} | {
            "num_experts_per_tok": top_k
        }

    def sliding_layer_types(self, period: int) -> list[str]:
        """The last layer of each period has no window, unless the header has a pattern."""
        pattern = self.value("attention.sliding_window_pattern", period)
        if not isinstance(pattern, list):
            pattern = [(layer + 1) % pattern for layer in range(self.layers)]
        return ["sliding_attention" if each else "full_attention" for each in pattern]

    def rope(self) -> Config:
        rope = {"rope_theta": self.value("rope.freq_base", 10000.0)}
        if (turned := self.value("rope.dimension_count", self.head_dim)) != self.head_dim:
            rope["partial_rotary_factor"] = turned / self.head_dim
        return rope | self.rope_scaling()

    def rope_scaling(self) -> Config:
        factor = self.value("rope.scaling.factor", None) or self.value("rope.scale_linear", None)
        kind = self.value("rope.scaling.type", "linear" if factor else "none")
        length, has_factors = self.value("context_length"), ROPE_FACTORS in self.header.tensors
        if kind == "none" and has_factors:
            # Llama 3's scaling is stored as a divisor for each frequency, which is LongRoPE's form.
            rope: Config = dict.fromkeys(("short_factor", "long_factor"), self.floats(ROPE_FACTORS))
            rope |= {"factor": 1.0, "attention_factor": 1.0}
            return rope | {"rope_type": "longrope", "original_max_position_embeddings": length}
        if kind == "none":
            return {"rope_type": "default"}
        if kind not in ("linear", "yarn") or not factor or has_factors:
            raise CheckpointError(
                f"{self.header.path} scales RoPE by {kind!r} with the factor {factor}. Supported "
                "in GGUF: linear, yarn, Llama 3's and Phi-3's. Use the model's safetensors."
            )
        rope = {"rope_type": kind, "factor": factor}
        if kind == "yarn":
            stated = {name: self.value(f"rope.scaling.{key}", None) for key, name in _YARN.items()}
            rope |= {name: value for name, value in stated.items() if value is not None}
            original = self.value("rope.scaling.original_context_length", length)
            rope["original_max_position_embeddings"] = original
        return rope

    def tensors(self) -> dict[str, Unread]:
        """By Transformers' names. An unknown one keeps its own, for the loader to report."""
        tensors: dict[str, Unread] = {}
        for name in self.header.tensors:
            stored = Stored.find(self.header, name)
            if not (parts := _NAME.fullmatch(name)):
                tensors[name] = stored
            elif not name.startswith("rope_") and int(parts[1] or 0) < self.layers:
                layer = None if parts[1] is None else int(parts[1])
                tensors.update(self._translate(layer, parts[2], parts[3], stored))
        return tensors

    def unfuse(self, layer: int, module: str, tensor: Stored) -> dict[str, Stored]:
        """The modules that the converter may have joined into `module`."""
        if module == "ffn_gate_up_exps":
            return tensor.cut(dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), tensor.shape[0] // 2))
        if module == "attn_qkv" and module not in self.modules:
            keys = self.key_width(layer)
            queries = max(0, tensor.shape[0] - 2 * keys)
            return tensor.cut({"attn_q": queries, "attn_k": keys, "attn_v": keys})
        return {module: tensor}

    def key_width(self, layer: int) -> int:
        return self.kv_heads()[layer] * self.head_dim

    def restore(self, module: str, tensor: Stored) -> Unread:
        """Undo what the converter does to a module's values."""
        return tensor

    def _translate(
        self, layer: int | None, module: str, kind: str | None, stored: Stored
    ) -> Iterator[tuple[str, Unread]]:
        prefix = "" if layer is None else f"{self.layer_prefix}.{layer}."
        stacked = module.endswith("_exps") and len(stored.shape) > 1
        for expert, whole in enumerate(stored.unstack() if stacked else [stored]):
            for part, tensor in self.unfuse(layer or 0, module, whole).items():
                if (name := self.modules.get(f"{part}.{kind or 'weight'}")) is None:
                    if part not in self.modules:
                        yield stored.name, stored
                        return
                    name = f"{self.modules[part]}.{kind}"
                yield prefix + name.format(expert), self.restore(part, tensor)
