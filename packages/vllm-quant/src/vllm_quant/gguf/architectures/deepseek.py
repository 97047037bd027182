"""DeepSeek V2 and V3, the families that share their code, and GLM-4.5, which has their experts."""

from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from vllm.api import CheckpointError
from vllm_quant.gguf.architectures.base import Architecture, Config, mlp_modules
from vllm_quant.gguf.header import Header
from vllm_quant.gguf.tensors import Computed, Stored, Unread

_GATES = {1: "softmax", 2: "sigmoid"}


class _RoutedExperts(Architecture):
    modules: ClassVar = Architecture.modules | {
        **mlp_modules("_shexp", "mlp.shared_experts"),
        "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    }

    def config(self) -> Config:
        corrected, groups = self.has("exp_probs_b.bias"), self.value("expert_group_count", 1)
        gate = self.value("expert_gating_func", 0) or (2 if corrected else 1)
        uncorrected = "group_limited_greedy" if groups > 1 else "greedy"
        return super().config() | {
            **self.experts("n_routed_experts"),
            "first_k_dense_replace": self.value("leading_dense_block_count", 0),
            "n_shared_experts": self.value("expert_shared_count", 0),
            "scoring_func": _GATES.get(gate, gate),
            "topk_method": "noaux_tc" if corrected else uncorrected,
            "n_group": groups,
            "topk_group": self.value("expert_group_used_count", 1),
            "norm_topk_prob": self.value("expert_weights_norm", False),
            "routed_scaling_factor": self.value("expert_weights_scale", 1.0),
            "num_nextn_predict_layers": 0,
        }


class Glm4Moe(_RoutedExperts):
    model_class, model_type = "Glm4MoeForCausalLM", "glm4_moe"

    def config(self) -> Config:
        return super().config() | {
            "attention_bias": self.has("attn_q.bias") or self.has("attn_qkv.bias"),
            "use_qk_norm": self.has("attn_q_norm.weight"),
        }

    def rope(self) -> Config:
        return {"partial_rotary_factor": 1.0} | super().rope()


class Deepseek2(_RoutedExperts):
    """V3's class covers V2's routing too."""

    model_class, model_type = "DeepseekV3ForCausalLM", "deepseek_v3"
    modules: ClassVar = _RoutedExperts.modules | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
    }

    def __init__(self, header: Header) -> None:
        super().__init__(header)
        if self.value("attention.temperature_scale", 0):
            raise CheckpointError(
                f"{header.path} scales its queries by their position, which isn't supported in "
                "GGUF for this architecture. Use the model's safetensors."
            )

    @property
    def head_dim(self) -> int:
        """As in Transformers, only the features that RoPE turns."""
        return self.value("rope.dimension_count")

    def config(self) -> Config:
        keys, values = (
            self.value(f"attention.{part}_length_mla", 0) or self.value(f"attention.{part}_length")
            for part in ("key", "value")
        )
        return super().config() | {
            "num_key_value_heads": self.value("attention.head_count"),
            "q_lora_rank": self.value("attention.q_lora_rank", 0) or None,
            "kv_lora_rank": self.value("attention.kv_lora_rank"),
            "qk_rope_head_dim": self.head_dim,
            "qk_nope_head_dim": keys - self.head_dim,
            "v_head_dim": values,
        }

    def rope_scaling(self) -> Config:
        gain = round(10 * self.value("rope.scaling.yarn_log_multiplier", 0), 6)
        return super().rope_scaling() | ({"mscale": gain, "mscale_all_dim": gain} if gain else {})

    def tensors(self) -> dict[str, Unread]:
        """Later files have the keys' part of kv_b_proj apart from the values', and transposed."""
        tensors = super().tensors()
        for layer in range(self.layers):
            keys, values = (tensors.pop(f"blk.{layer}.attn_{x}_b.weight", None) for x in "kv")
            if isinstance(keys, Stored) and isinstance(values, Stored):
                heads, rank, width = keys.shape
                rows, name = heads * (width + values.shape[1]), "self_attn.kv_b_proj.weight"
                whole = values.reshaped(heads, values.shape[1], rank)
                joined = Computed([rows, rank], partial(_joined, keys, whole))
                tensors[f"{self.layer_prefix}.{layer}.{name}"] = joined
        return tensors


def _joined(keys: Unread, values: Unread) -> Tensor:
    return torch.cat([keys.read().mT, values.read()], dim=1).flatten(0, 1)
