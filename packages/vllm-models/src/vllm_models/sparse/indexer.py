"""Writing one entry for every few tokens, and choosing each token's entries."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm.api import (
    Batch,
    BuildContext,
    CheckpointError,
    HeadNormOp,
    IndexOp,
    Layer,
    PoolOp,
    RMSNorm,
    Rope,
)
from vllm_models.sparse.cache import PagedCache


def positive(config: Any, option: str) -> int:
    """A size that sparse attention can't do without."""
    if not (isinstance(value := getattr(config, option, None), int) and value > 0):
        raise CheckpointError(
            f"config.json sets {option} to {value!r:.100}, and sparse attention needs a positive "
            "integer."
        )
    return value


def head_norm(
    context: BuildContext, dim: int, norm: RMSNorm | None, rope: Rope | None, **options: Any
) -> HeadNormOp:
    op = HeadNormOp(dim, context.dtype, norm.eps if norm else None, **options)
    if rope:
        op = replace(op, rotary_dim=rope.dim, interleaved=rope.interleaved)
    return context.ops.bind(op)


class Compressor(Layer):
    """Pools every `ratio` tokens into an entry, applies `norm` and `rope`, and caches it.

    `bias` names that of `PoolOp`, in the module that holds this one, which also keeps `norm`. RoPE
    takes the first token's position. Tokens wait in a cache with a sliding window, which is at
    least `window`, so that it may share other layers' blocks.
    """

    def __init__(
        self,
        dim: int,
        ratio: int = 1,
        *,
        bias: str | None = None,
        overlap: bool = False,
        norm: RMSNorm | None = None,
        rope: Rope | None = None,
        trailing: bool = False,
        window: int = 0,
        attended: bool = False,
    ) -> None:
        super().__init__()
        if rope and rope.dim > dim:
            raise CheckpointError(
                f"config.json has RoPE rotate {rope.dim} features, and the indexer's heads have "
                f"{dim}."
            )
        self.dim, self.ratio, self.rope, self.trailing = dim, ratio, rope, trailing
        self._bias_name, self._overlap, self._norms = bias, overlap, [norm]  # No submodule.
        self.entries, self.waiting = PagedCache(dim, ratio, rope=rope, attended=attended), None
        if ratio > 1 or bias:
            size = dim * (1 + overlap) * (2 if bias else 1)
            self.waiting = PagedCache(size, window=max(window, ratio * (1 + overlap)))

    def outline(self, x: Tensor, *others: Any) -> None:
        return None

    def bind(self, context: BuildContext, name: str) -> None:
        options = {"trailing": self.trailing, "lag": self.ratio - 1}
        self._finish = head_norm(context, self.dim, self._norms[0], self.rope, **options)
        self._bias = None
        if self.waiting:
            pool = PoolOp(self.dim, self.ratio, self._overlap, context.dtype)
            self._pool = context.ops.bind(pool)
        if self._bias_name:
            room = context.allocate((self.ratio, self.dim * (1 + self._overlap)), torch.float32)
            self._bias = context.expect(f"{name.rpartition('.')[0]}.{self._bias_name}", room)

    def forward(self, x: Tensor, batch: Batch, logits: Tensor | None = None) -> None:
        """Logits may also follow the values in `x`."""
        if self.waiting:
            x = self._pool(self.waiting.store(batch, x, logits), self._bias)
        gains = norm.weight if (norm := self._norms[0]) else None
        x = self._finish(x[:, None], gains, self.entries.weights.rope, batch.positions)
        self.entries.store(batch, x[:, 0])


class TopEntries(Layer):
    """See `IndexOp`. Queries get `norm`, which the caller keeps, and the RoPE of the `keys`.

    Every rank keeps all of it, so that they choose alike with no collective.
    """

    def __init__(
        self, keys: Compressor, heads: int, top_k: int, norm: RMSNorm | None = None
    ) -> None:
        super().__init__()
        self.heads, self.top_k, self._others = heads, top_k, (keys, norm)  # No submodules.

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return x.new_zeros(len(x), self.top_k, dtype=torch.int32)

    def bind(self, context: BuildContext, name: str) -> None:
        keys, norm = self._others
        self._prepare = head_norm(context, keys.dim, norm, keys.rope, trailing=keys.trailing)
        self.op = context.ops.bind(IndexOp(self.heads, keys.dim, self.top_k, context.dtype))

    def forward(self, queries: Tensor, weights: Tensor | None, batch: Batch) -> Tensor:
        keys, norm = self._others
        gains, rope = norm.weight if norm else None, keys.entries.weights.rope
        queries = self._prepare(
            queries.unflatten(1, (self.heads, -1)), gains, rope, batch.positions
        )
        return self.op(queries, weights, keys.entries.pages(batch))
