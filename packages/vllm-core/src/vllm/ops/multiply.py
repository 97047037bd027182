"""An elementwise product, for models whose steps must hold only kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm.ops.base import Op


@dataclass(eq=False)
class MultiplyOp(Op):
    """`x *= factors[index]`, which returns `x`, or `x * factors`, which may overwrite it.

    `x` is [tokens, size], and a row of `factors` has `size` values or one. Both have any stride
    between rows. `index` is int32 [tokens].
    """

    size: int
    dtype: torch.dtype

    def __call__(self, x: Tensor, factors: Tensor, index: Tensor | None = None) -> Tensor:
        return x.mul_(factors if index is None else factors.index_select(0, index))
