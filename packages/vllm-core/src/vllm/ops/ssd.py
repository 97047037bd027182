"""Mamba-2's scan, in its matmul form: the state space duality (SSD) of Dao and Gu, 2024."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op
from vllm.ops.state import StateLayout

_CHUNK = 64


class SSDWeights(NamedTuple):
    """All float32 [heads]."""

    A: Tensor  # Negative.
    D: Tensor
    dt_bias: Tensor


@dataclass(eq=False)
class SSDOp(Op):
    """For each token and head, with h that head's part of a slot's state:

        delta = clamp(softplus(dt + dt_bias), *dt_limit)
        h = exp(delta * A) * h + delta * outer(x, B)
        out = h @ C + D * x

    `x` is [tokens, heads * head_dim] and `dt` [tokens, heads]. `B` and `C` are
    [tokens, groups * size], and neighbouring heads share a group's. Each has any stride between
    tokens. A slot's state is float32 [heads, head_dim, size].
    """

    capturable: ClassVar[bool] = False

    heads: int
    head_dim: int
    groups: int
    size: int
    dt_limit: tuple[float, float]
    dtype: torch.dtype

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        weights: SSDWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        deltas = F.softplus(dt + weights.dt_bias).clamp_(*self.dt_limit).t()  # [heads, tokens]
        values, B, C = _by_head(x, self.heads), _by_head(B, self.groups), _by_head(C, self.groups)
        out = values * weights.D[:, None, None]
        for tokens, h, after in layout.pieces(state):
            for first in range(tokens.start, tokens.stop, _CHUNK):
                run = slice(first, min(first + _CHUNK, tokens.stop))
                b, c = (y[:, run].repeat_interleave(self.heads // self.groups, 0) for y in (B, C))
                inputs = values[:, run] * deltas[:, run, None]
                result, h = _chunk(inputs, deltas[:, run] * weights.A[:, None], b, c, h)
                out[:, run] += result
            after.copy_(h)
        return out.transpose(0, 1).flatten(1).to(x.dtype).contiguous()


def _by_head(x: Tensor, heads: int) -> Tensor:
    return x.float().unflatten(1, (heads, -1)).transpose(0, 1)


def _chunk(x: Tensor, rates: Tensor, B: Tensor, C: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """A chunk's outputs and last state. Axes are [heads, tokens, ...], and `rates` log decays."""
    # decays[:, t, s] is what is left at token t of what token s wrote.
    decays = rates[:, :, None].expand(-1, -1, x.shape[1]).tril(-1).cumsum(1).exp_().tril_()
    carried = rates.cumsum(1).exp_()[:, :, None]
    out = (C @ B.mT * decays) @ x + carried * (C @ h.mT)
    return out, carried[:, -1:] * h + (x * decays[:, -1, :, None]).mT @ B
