"""A norm of queries and keys that spans heads. One that doesn't is part of attention."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op


@dataclass(eq=False)
class WideQKNormOp(Op):
    """In place, an RMSNorm of each token's first `queries` features, and one of its next `keys`.

    `gains` has those of both. If the heads are sharded, `means` is the sum of each rank's
    `mean_squares`.
    """

    queries: int
    keys: int
    eps: float
    dtype: torch.dtype

    MEANS_WIDTH: ClassVar[int] = 8  # Two are used. The fastest all-reduces take whole vectors.

    def mean_squares(self, qkv: Tensor, factor: float) -> Tensor:
        """float32 [tokens, MEANS_WIDTH]: of the queries and of the keys, times `factor`."""
        means = torch.stack([part.float().square().mean(1) for part in self._parts(qkv)], 1)
        return F.pad(means * factor, (0, self.MEANS_WIDTH - 2))

    def __call__(self, qkv: Tensor, gains: Tensor, means: Tensor | None = None) -> Tensor:
        factors = ((self.mean_squares(qkv, 1) if means is None else means) + self.eps).rsqrt()
        for place, own in enumerate(self._parts(gains[None])):
            part = self._parts(qkv)[place]
            part.copy_(part * factors[:, place, None] * own)
        return qkv

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, : self.queries], x[:, self.queries : self.queries + self.keys]
