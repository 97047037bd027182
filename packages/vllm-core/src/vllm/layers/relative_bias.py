"""A learned bias of attention's scores, by how far a key is from its query."""

from collections.abc import Sequence

import torch
from torch import Tensor

from vllm.layers.base import BuildContext, Layer


class RelativeBias(Layer):
    """Stored as an embedding of [buckets, heads], for any number of `Attention` layers to name.

    `buckets` has that of each offset from the query, from the most negative to its opposite.
    Farther keys have the first or the last.
    """

    def __init__(self, heads: int, count: int, buckets: Sequence[int]) -> None:
        super().__init__()
        self._shape, self._buckets = (count, heads), list(buckets)
        self.reach = len(buckets) // 2

    def bind(self, context: BuildContext, name: str) -> None:
        self.weight = context.expect(f"{name}.weight", context.allocate(self._shape, torch.float32))

    def table(self) -> Tensor:
        """float32 [heads, offsets], from the loaded weight."""
        return self.weight[self._buckets].t().contiguous()
