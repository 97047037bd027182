"""Kimi K2.5, which is a DeepSeek-V3 beside a vision tower, and Kimi Linear."""

from typing import Any, ClassVar

from torch import nn

from vllm.api import CheckpointError
from vllm_models.deepseek import DeepseekAttention, DeepseekV3, NoRope, check_layer_types
from vllm_models.kda import KimiDeltaAttention
from vllm_models.text_half import TextHalf

_NOT_OF_THE_TEXT = "text_config", "vision_config"


class KimiK25(TextHalf, DeepseekV3):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Only the text's config is read, as Transformers' releases differ about the tower's."""
        outer = {k: x for k, x in values.items() if k not in _NOT_OF_THE_TEXT and x is not None}
        text = values.get("text_config") or {}
        return super().translate_config(text | outer | {"model_type": "kimi_k2"})


class KimiLinear(DeepseekV3):
    """Kimi Delta Attention, with MLA that has no positions in every few layers."""

    renames: ClassVar = DeepseekV3.renames | {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.forget_gate\.": ".",
    }
    fixed_options: ClassVar = DeepseekV3.fixed_options | {
        "mla_use_nope": True,
        "moe_router_activation_func": "sigmoid",
        "moe_layer_freq": 1,
        # These and the next are Kimi K3's.
        "mla_use_output_gate": False,
        "routed_expert_hidden_size": None,
        "attn_res_block_size": None,
        "dsa_config": None,
    }
    expert_names: ClassVar = "w1", "w3", "w2"

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        return values | {"auto_map": None}

    def __init__(self, config: Any) -> None:
        check_layer_types(config, "layer_types", ("linear_attention", "full_attention"))
        for option in "use_full_rank_gate", "gate_lower_bound":
            if value := (getattr(config, "linear_attn_config", None) or {}).get(option):
                raise CheckpointError(
                    f"config.json sets linear_attn_config.{option} to {value!r:.100}, which "
                    "KimiLinearForCausalLM doesn't implement."
                )
        config.n_routed_experts = config.num_local_experts
        super().__init__(config)
        del self.mtp_renames

    def is_dense(self, index: int) -> bool:
        return self.config.mlp_layer_types[index] == "dense"

    def make_attention(self, index: int) -> nn.Module:
        config = self.config
        if config.layer_types[index] == "linear_attention":
            return KimiDeltaAttention(config)
        return DeepseekAttention(config, rope=NoRope(config.qk_rope_head_dim))
