"""Kimi Delta Attention (KDA): a gated delta net in which each key feature has its own decay."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    BuildContext,
    ColumnParallelLinear,
    Convolution,
    EngineConfig,
    Group,
    HeadNormOp,
    KDAOp,
    Linear,
    Part,
    Recurrent,
    RowParallelLinear,
    Shard,
    Sharding,
    SigmoidGateOp,
    Split,
    StateSpec,
)


class KDARule(Recurrent):
    """`KDAOp`, a norm of each head and a sigmoid gate.

    It takes its parent's `A_log`, `dt_bias` and `o_norm.weight`.
    """

    parallel = True
    capturable = True  # If its op is.
    _own_heads: Shard | None = None

    def __init__(self, heads: int, dim: int, eps: float, floor: float | None) -> None:
        super().__init__()
        self.heads, self.dim, self.eps, self.floor = heads, dim, eps, floor

    def outline(self, x: Tensor, *others: Tensor) -> Tensor:
        return torch.empty_like(others[0])

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        features = Split((Part(self.heads, self.dim),), group)
        self._own_heads = heads = Split((Part(self.heads, 1),), group).shard()
        self.channel_shard = own = features.shard()
        self.heads = heads.local_size
        inputs = features.repeated(3).shard(), own, heads, own
        return Sharding(inputs=dict(enumerate(inputs)), output=own)

    def bind(self, context: BuildContext, name: str) -> None:
        heads, dim, parent = self.heads, self.dim, name.rpartition(".")[0]
        self.spec = StateSpec((heads, dim, dim), torch.float32)
        self.op = context.ops.bind(KDAOp(heads, dim, self.floor, context.dtype))
        self._norm = context.ops.bind(HeadNormOp(dim, context.dtype, self.eps))
        self._gate = context.ops.bind(SigmoidGateOp(heads * dim, context.dtype))

        # All heads' rates are read, since checkpoints differ about which axis has them.
        own = self._own_heads or Shard(heads, (range(heads),))
        stored = (context.slots.stored(parent)[1] or {}).get("A_log")
        shape = stored.shape if stored is not None and stored.numel() == own.size else (own.size,)
        rates = context.allocate(shape, torch.float32)
        context.expect(f"{parent}.A_log", rates, adjust=lambda x: x.exp_().neg_())
        self.A = own.take(rates.flatten())
        room = context.allocate((heads * dim,), torch.float32)
        self.dt_bias = context.expect(f"{parent}.dt_bias", room, shard=self.channel_shard)
        self.gains = context.expect(f"{parent}.o_norm.weight", context.allocate((dim,)), True)

    def forward(self, qkv: Tensor, a: Tensor, b: Tensor, gate: Tensor, batch: Batch) -> Tensor:
        assert batch.states is not None
        x = self.op(qkv, a, b, self.A, self.dt_bias, self.state, batch.states)
        return self._gate(self._norm(x.unflatten(1, (self.heads, -1)), self.gains).flatten(1), gate)


class _QKVConvolution(Convolution):
    """A checkpoint may have one for each of the three."""

    def expect(self, context: BuildContext, name: str) -> None:
        if context.slots.stored(name)[1]:
            return super().expect(context, name)
        parent, own = name.rpartition(".")[0], self.channel_shard
        for kind, room in zip("qkv", self.weight.t()[:, None].chunk(3), strict=True):
            shard = own and own.within(0, own.size // 3)
            context.expect(f"{parent}.{kind}_conv1d.weight", room, shard=shard)


class KimiDeltaAttention(nn.Module):
    """`floor` is as in `KDAOp`. The caller applies `o_proj`."""

    def __init__(self, config: Any, floor: float | None = None) -> None:
        super().__init__()
        size, heads, dim = config.hidden_size, config.linear_num_heads, config.linear_head_dim
        width, parts = math.prod(part := Part(heads, dim)), [part]
        sources = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        self.qkv_proj = ColumnParallelLinear(size, sources, parts=3 * parts)
        self.conv1d = _QKVConvolution(
            3 * width,
            config.linear_conv_kernel_dim,
            activation=config.hidden_act,
            parallel=True,
            parts=3 * parts,
        )
        self.f_a_proj, self.g_a_proj = Linear(size, dim), Linear(size, dim)
        self.f_b_proj = ColumnParallelLinear(dim, width, parts=parts)
        self.g_b_proj = ColumnParallelLinear(dim, width, parts=parts)
        self.b_proj = ColumnParallelLinear(size, heads, parts=[Part(heads, 1)])
        self.rule = KDARule(heads, dim, config.rms_norm_eps, floor)
        self.o_proj = RowParallelLinear(width, size, parts=parts)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, b = self.qkv_proj(x), self.b_proj(x)
        a, gate = self.f_b_proj(self.f_a_proj(x)), self.g_b_proj(self.g_a_proj(x))
        return self.rule(self.conv1d(qkv, batch), a, b, gate, batch)
