"""MiniMax-M2: a norm across all heads of the queries and of the keys, and sigmoid routing."""

from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    Attention,
    AttentionStyle,
    Batch,
    BuildContext,
    CheckpointError,
    Experts,
    Group,
    Router,
    Routing,
    SelfAttention,
    SparseMLP,
    WideQKNormOp,
)
from vllm_models.llama import Llama


class WideNormAttention(Attention):
    """First applies one RMSNorm to all of a token's queries, and one to all of its keys."""

    _group: Group | None = None

    def __init__(self, eps: float, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self._eps = eps

    def split_heads(self, group: Group) -> None:
        super().split_heads(group)
        self._group = group

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        sizes = self.num_heads * self.head_dim, self.num_kv_heads * self.head_dim
        self._norm = context.ops.bind(WideQKNormOp(*sizes, self._eps, context.dtype))
        self._gains = context.allocate((sum(sizes),))
        parent = name.rpartition(".")[0]
        parts = zip("qk", self._gains.split(sizes), (self.heads, self.kv_heads), strict=True)
        for kind, gains, heads in parts:
            shard = heads and heads.scaled(heads.size * self.head_dim)
            context.expect(f"{parent}.{kind}_norm.weight", gains, is_gain=True, shard=shard)

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        means = None
        if group := self._group:  # Each head is on as many ranks as any other, so means average.
            means = group.all_reduce(self._norm.mean_squares(qkv, 1 / group.size))
        self._norm(qkv, self._gains, means)
        return super().forward(qkv, batch)


class MiniMaxM2(Llama):
    renames: ClassVar = Llama.renames | {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.e_score_correction_bias": ".mlp.gate.e_score_correction_bias",
    }
    fixed_options: ClassVar = Llama.fixed_options | {
        "qk_norm_type": "per_layer",
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 0,
        "sliding_window": None,
        "use_qk_norm": True,
        "use_routing_bias": True,
    }

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        if rotary := values.get("rotary_dim"):
            values = {"partial_rotary_factor": rotary / values.get("head_dim", 128)} | values
        return values | {"model_type": "minimax_m2", "auto_map": None}

    def __init__(self, config: Any) -> None:
        if set(getattr(config, "attn_type_list", None) or ()) - {1}:
            raise CheckpointError(
                "config.json has layers of linear attention in attn_type_list, which "
                "MiniMaxM2ForCausalLM doesn't implement. It needs only ones."
            )
        super().__init__(config)

    def make_attention(self, index: int) -> nn.Module:
        kind = partial(WideNormAttention, self.config.rms_norm_eps)
        return SelfAttention(self.config, AttentionStyle(), kind)

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        inner, names = config.intermediate_size, ("w1", "w3", "w2")
        routing = Routing(experts=count, top_k=top_k, sigmoid=True, normalize=True)
        return SparseMLP(
            Router(size, routing, "e_score_correction_bias"),
            Experts(count, top_k, size, inner, config.hidden_act, names),
        )
