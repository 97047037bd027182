"""DeepSeek V2 and V3: MLA, and routed experts beside shared ones."""

import math
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    CheckpointError,
    ColumnParallelLinear,
    Experts,
    GatedMLP,
    Linear,
    MLAAttention,
    RMSNorm,
    Rope,
    Router,
    Routing,
    RowParallelLinear,
    SparseMLP,
    Stacking,
)
from vllm_models.llama import Llama

_LATENT_EPS = 1e-6  # Whatever the config's epsilon is.
_GROUP_LEADERS = {"greedy": 0, "group_limited_greedy": 1, "noaux_tc": 2}  # By `topk_method`.
LIMITED_SWIGLU = {"hidden_act": "silu", "swiglu_limit": 10}  # The options of that activation.


def check_layer_types(config: Any, option: str, built: Collection[str]) -> None:
    """Refuses a config whose list `option` doesn't give each layer a kind that is `built`."""
    kinds = getattr(config, option)
    if len(kinds) < config.num_hidden_layers:
        raise CheckpointError(
            f"config.json has {len(kinds)} {option} for its {config.num_hidden_layers} layers."
        )
    for kind in kinds:
        if kind not in built:
            raise CheckpointError(f"config.json has {kind!r} in {option}, which isn't implemented.")


class NoRope(Rope):
    """For MLA that keeps its `dim` shared key features, and doesn't rotate them."""

    def __init__(self, dim: int) -> None:
        self.dim, self.interleaved, self.key = dim, False, (NoRope, dim)

    def table(self, length: int, device: torch.device) -> Tensor:
        return (torch.arange(self.dim, device=device) < self.dim // 2).float().repeat(length, 1)


class DeepseekAttention(nn.Module):
    def __init__(
        self,
        config: Any,
        kind: Callable[..., MLAAttention] = MLAAttention,
        rope: Rope | None = None,
        eps: float = _LATENT_EPS,
    ) -> None:
        super().__init__()
        size, heads, bias = config.hidden_size, config.num_attention_heads, config.attention_bias
        nope, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        latent, self.query_rank = config.kv_lora_rank, config.q_lora_rank
        self.kv_a_proj_with_mqa = Linear(size, latent + rotary, bias)
        self.kv_a_layernorm = RMSNorm(latent, eps)
        self.kv_b_proj = Linear(latent, heads * (nope + value))  # Sharded by `attn`.
        gain = 1 if isinstance(rope, NoRope) else _yarn_gain(config.rope_parameters)
        self.attn = kind(
            num_heads=heads,
            head_dim=nope + rotary,
            norm=self.kv_a_layernorm,
            expand=self.kv_b_proj,
            rope=rope or Rope(config, rotary, interleaved=getattr(config, "rope_interleave", True)),
            scale=(nope + rotary) ** -0.5 * gain**2,
        )
        queries = heads * (nope + rotary)
        if self.query_rank:
            self.q_a_proj = Linear(size, self.query_rank, bias)
            self.q_a_layernorm = RMSNorm(self.query_rank, eps)
            self.q_b_proj = ColumnParallelLinear(self.query_rank, queries, heads=self.attn)
        else:
            self.q_proj = ColumnParallelLinear(size, queries, heads=self.attn)
        self.o_proj = RowParallelLinear(heads * value, size, bias, heads=self.attn)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        if self.query_rank:
            queries = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x))[0])
        else:
            queries = self.q_proj(x)
        return self.attn(torch.cat([queries, self.kv_a_proj_with_mqa(x)], dim=1), batch)


def _yarn_gain(rope: dict[str, Any]) -> float:
    """For all of a head's features, and not only those that RoPE rotates."""
    return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(rope.get("factor", 1), 1))


class DeepseekMoE(SparseMLP):
    def __init__(self, router: Router, experts: Experts, shared: GatedMLP) -> None:
        super().__init__(router, experts)
        self.shared_experts = shared

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.experts(x, *self.gate(x, batch), self.shared_experts(x, batch))


class DeepseekV2(Llama):
    fixed_options: ClassVar = Llama.fixed_options | {"index_topk": None, "use_mla": True}
    scoring_func, topk_method = "softmax", "greedy"  # Unless the config says.
    stacking: ClassVar[Stacking | None] = None
    expert_names: ClassVar = "gate_proj", "up_proj", "down_proj"
    activation: ClassVar[str | None] = None  # In place of the config's `hidden_act`.

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        # The layers that follow the last are there to draft tokens.
        first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0) or 0
        self.ignored += tuple(rf"^model\.layers\.{first + i}\." for i in range(count))
        self.mtp_renames = {
            rf"^model\.layers\.{first}\.": "head.layer.",
            r"^head\.layer\.(shared_head\.)?(?=[eh]?norm\.)": "head.",
            r"^head\.layer\.eh_proj": "head.fc",
        }

    def make_attention(self, index: int) -> nn.Module:
        return DeepseekAttention(self.config)

    def is_dense(self, index: int) -> bool:
        period = getattr(self.config, "moe_layer_freq", 1)
        return index < self.config.first_k_dense_replace or index % period > 0

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        size, inner = config.hidden_size, config.moe_intermediate_size
        activation = self.activation or config.hidden_act
        if self.is_dense(index):
            bias = getattr(config, "mlp_bias", False)
            return GatedMLP(size, config.intermediate_size, activation, bias)
        count, top_k = config.n_routed_experts, config.num_experts_per_tok
        router = self.make_router()
        experts = Experts(
            count, top_k, size, inner, activation, self.expert_names, stacking=self.stacking
        )
        if not config.n_shared_experts:
            return SparseMLP(router, experts)
        shared_inner = inner * config.n_shared_experts
        shared = GatedMLP(size, shared_inner, activation, reduced_by=experts)
        return DeepseekMoE(router, experts, shared)

    def make_router(self) -> Router:
        config = self.config
        scoring = getattr(config, "scoring_func", self.scoring_func)
        method = getattr(config, "topk_method", self.topk_method)
        if scoring not in ("softmax", "sigmoid") or method not in _GROUP_LEADERS:
            raise CheckpointError(
                f"config.json has the scoring_func {scoring!r} and the topk_method {method!r}. "
                f"They must be softmax or sigmoid, and one of {', '.join(_GROUP_LEADERS)}."
            )
        leaders = _GROUP_LEADERS[method]
        normalize = self.normalizes()
        routing = Routing(
            experts=config.n_routed_experts,
            top_k=config.num_experts_per_tok,
            sigmoid=scoring == "sigmoid",
            normalize=normalize,
            scale=self.routed_scale(normalize),
            groups=config.n_group or 1 if leaders else 1,
            top_groups=config.topk_group or 1 if leaders else 1,
            group_leaders=leaders or 1,
        )
        bias = "e_score_correction_bias" if method == "noaux_tc" else None
        return Router(config.hidden_size, routing, bias)

    def normalizes(self) -> bool:
        return bool(self.config.norm_topk_prob) and self.config.num_experts_per_tok > 1

    def routed_scale(self, normalized: bool) -> float:
        return 1.0 if normalized else self.config.routed_scaling_factor


class DeepseekV3(DeepseekV2):
    scoring_func, topk_method = "sigmoid", "noaux_tc"

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Kimi K2 has this architecture, under a model type that Transformers lacks."""
        is_kimi = values.get("model_type") == "kimi_k2"
        return values | {"model_type": "deepseek_v3", "auto_map": None} if is_kimi else values

    def normalizes(self) -> bool:
        return bool(self.config.norm_topk_prob)

    def routed_scale(self, normalized: bool) -> float:
        return self.config.routed_scaling_factor
