"""Ops that multiply a mixer's result by a gate. Their inputs may have any stride between tokens."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op


@dataclass(eq=False)
class SigmoidGateOp(Op):
    """`x * sigmoid(gate)`. `x` is [tokens, size], and `gate` that or [tokens, 1]."""

    size: int
    dtype: torch.dtype

    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        return (x * gate.float().sigmoid()).to(x.dtype)


@dataclass(eq=False)
class SplitGatesOp(Op):
    """Takes out the gate that follows each head's query. Returns (all the rest, the gates)."""

    heads: int
    head_dim: int
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        width = 2 * self.heads * self.head_dim
        queries, gates = x[:, :width].unflatten(1, (self.heads, 2, self.head_dim)).unbind(2)
        return torch.cat([queries.flatten(1), x[:, width:]], dim=1), gates.flatten(1)


@dataclass(eq=False)
class GatedNormOp(Op):
    """An RMSNorm of each `group_size` features, times `silu(gate)`.

    `x` and `gate` are [tokens, size]. `weight` is [size], or [group_size] if all groups share it.
    """

    size: int
    group_size: int
    eps: float
    gate_first: bool  # The gate comes before the norm, as in Mamba-2.
    dtype: torch.dtype

    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        values, gates = (each.float().unflatten(1, (-1, self.group_size)) for each in (x, gate))
        gates, gains = F.silu(gates), weight.view(-1, self.group_size)
        if self.gate_first:
            values = F.rms_norm(values * gates, (self.group_size,), eps=self.eps) * gains
        else:
            values = F.rms_norm(values, (self.group_size,), eps=self.eps) * gains * gates
        return values.flatten(1).to(x.dtype)
