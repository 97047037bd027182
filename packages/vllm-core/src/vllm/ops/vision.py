"""Ops for tokens that lie on a grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm.ops.base import Op


@dataclass(eq=False)
class GridRopeOp(Op):
    """M-RoPE: each run of frequencies follows its own axis. It works in place.

    It rotates the first `heads` heads of `x`, [tokens, features], pairing feature i of each with
    i + head_dim / 2. `table` is float32 [positions, head_dim], cosines and then sines, and
    `coordinates` int32 [tokens, axes].
    """

    heads: int
    head_dim: int
    sections: tuple[int, ...]  # How many pairs each axis has. Together, all of them.
    dtype: torch.dtype

    def __call__(self, x: Tensor, table: Tensor, coordinates: Tensor) -> Tensor:
        parts = table.unflatten(1, (2, -1)).split(list(self.sections), dim=2)
        angles = torch.cat([part[coordinates[:, axis]] for axis, part in enumerate(parts)], dim=2)
        cos, sin = angles[:, None].unbind(2)
        heads = x[:, : self.heads * self.head_dim].unflatten(1, (self.heads, -1))
        low, high = heads.float().chunk(2, dim=2)
        heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2))
        return x
