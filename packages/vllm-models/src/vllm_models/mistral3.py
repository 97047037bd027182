"""Mistral 3, Ministral and Mistral 4, whose queries may grow with their position."""

from functools import partial
from typing import Any

from torch import nn

from vllm.api import CheckpointError, Rope, Router, Routing, SelfAttention, Stacking
from vllm_models.deepseek import DeepseekAttention, DeepseekV3
from vllm_models.llama import Mistral
from vllm_models.pixtral import PixtralVision
from vllm_models.query_scale import QueryScale, ScaledAttention, ScaledMLAAttention

_DENSE_TYPES = "mistral", "ministral", "ministral3"


def _query_scale(config: Any) -> QueryScale | None:
    rope = config.rope_parameters
    if not (beta := rope.get("llama_4_scaling_beta")):
        return None
    if not (period := rope.get("original_max_position_embeddings")):
        raise CheckpointError(
            "config.json has a llama_4_scaling_beta, and lacks the "
            "original_max_position_embeddings that goes with it in rope_parameters."
        )
    return QueryScale(beta, period)


class Mistral3(PixtralVision, Mistral):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """One architecture wraps every text model of theirs."""
        values = super().translate_config(values)
        kind = (values.get("text_config") or {}).get("model_type", "mistral")
        if kind == "mistral4":
            return values | {"architectures": ["Mistral4ForCausalLM"]}
        if kind not in _DENSE_TYPES:
            raise ValueError(f"the model_type of its text_config, {kind!r}, isn't implemented.")
        return values

    def make_attention(self, index: int) -> nn.Module:
        scale = _query_scale(self.config)
        return SelfAttention(self.config, self.style(index), ScaledAttention, query_scale=scale)


class Mistral4(PixtralVision, DeepseekV3):
    """Its router has a softmax and no bias, and its config gives RoPE's share of a whole head."""

    stacking = Stacking()

    def make_attention(self, index: int) -> nn.Module:
        config = self.config
        head_dim = config.qk_nope_head_dim + config.qk_rope_head_dim
        rope = Rope(config, head_dim, interleaved=config.rope_interleave)
        if rope.dim != config.qk_rope_head_dim:
            raise CheckpointError(
                f"The partial_rotary_factor in config.json gives RoPE {rope.dim} features, and its "
                f"qk_rope_head_dim is {config.qk_rope_head_dim}."
            )
        kind = partial(ScaledMLAAttention, query_scale=_query_scale(config))
        return DeepseekAttention(config, kind, rope)

    def make_router(self) -> Router:
        config = self.config
        routing = Routing(
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            normalize=bool(config.norm_topk_prob),
            scale=config.routed_scaling_factor,
            groups=config.n_group or 1,
            top_groups=config.topk_group or 1,
            group_leaders=2,
        )
        return Router(config.hidden_size, routing)
