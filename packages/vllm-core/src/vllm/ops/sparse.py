"""Sparse attention: an indexer chooses each token's keys, and it attends to those alone.

The references wait for the device, to bound their work. No op reads an entry that is yet to be
written, and their results for padding are zeros or, for indices, -1.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op

_ELEMENTS = 1 << 24  # Bounds the references' memory.


class Pages(NamedTuple):
    """A paged cache with an entry for every `ratio` tokens, and where a step's tokens are in it.

    An entry lies in the block of the last of its tokens, so it is shared just when they all are.
    """

    cache: Tensor  # [blocks, ceil(block_size / ratio), features]
    table: Tensor  # int32 [rows, columns]: each request's blocks.
    rows: Tensor  # int32 [tokens], as are the next two.
    positions: Tensor
    slots: Tensor  # block * block_size + offset, or -1 for padding.
    block_size: int
    ratio: int

    def lengths(self) -> Tensor:
        """The tokens that each token sees, itself included."""
        return (self.positions + 1) * (self.slots >= 0)

    def read(self, tokens: slice, entries: Tensor) -> Tensor:
        """[tokens, n, features], from each token's `entries`. A negative one gives zeros."""
        last = (entries.clamp(min=0) + 1) * self.ratio - 1
        columns = (last // self.block_size).clamp(max=self.table.shape[1] - 1)
        blocks = self.table[self.rows[tokens, None], columns]
        found = self.cache[blocks, last % self.block_size // self.ratio]
        return found.float().masked_fill_(entries[..., None] < 0, 0)


def _slices(start: int, stop: int, elements: int) -> Iterator[slice]:
    step = max(1, _ELEMENTS // max(1, elements))
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


@dataclass(eq=False)
class StoreOp(Op):
    """Writes `x`, and then any `more`, as the entry that each token completes.

    Both are [tokens, features], with any stride between tokens.
    """

    capturable: ClassVar[bool] = False

    def __call__(self, pages: Pages, x: Tensor, more: Tensor | None = None) -> None:
        complete = (pages.slots >= 0) & (pages.lengths() % pages.ratio == 0)
        slots, x = pages.slots[complete], (x if more is None else torch.cat([x, more], 1))[complete]
        if pages.cache.itemsize == 1:
            x = x.clamp(-(limit := torch.finfo(pages.cache.dtype).max), limit)
        places = slots // pages.block_size, slots % pages.block_size // pages.ratio
        pages.cache[places] = x.to(pages.cache.dtype)


@dataclass(eq=False)
class PoolOp(Op):
    """For each token that ends a group of `ratio`, its weighted mean, [tokens, dim], or else 0.

    `pages` has an entry for each token. With no `bias`, that is its values, and weights are equal.
    Otherwise as many logits follow, and each feature's weights are the softmax of those plus
    `bias`, which is float32 and has a row for each place in a group. With `overlap`, the group
    before joins in: values, logits and `bias` then have `dim` features for serving the next group,
    and `dim` for their own.
    """

    capturable: ClassVar[bool] = False

    dim: int
    ratio: int
    overlap: bool
    dtype: torch.dtype

    def __call__(self, pages: Pages, bias: Tensor | None) -> Tensor:
        lengths, groups = pages.lengths(), 1 + self.overlap
        out = lengths.new_zeros(len(lengths), self.dim, dtype=self.dtype)
        (ends,) = ((lengths > 0) & (lengths % self.ratio == 0)).nonzero(as_tuple=True)
        members = lengths[ends, None] + torch.arange(-groups * self.ratio, 0, device=out.device)
        found = pages._replace(rows=pages.rows[ends]).read(slice(None), members)
        if bias is None:
            return out.index_copy_(0, ends, found.mean(1).to(self.dtype))
        values, logits = found.chunk(2, dim=2)
        logits = (logits + bias.repeat(groups, 1)).masked_fill_(members[..., None] < 0, -torch.inf)
        if self.overlap:
            values, logits = (
                torch.cat([x[:, : self.ratio, : self.dim], x[:, self.ratio :, self.dim :]], 1)
                for x in (values, logits)
            )
        return out.index_copy_(0, ends, (values * logits.softmax(1)).sum(1).to(self.dtype))


@dataclass(eq=False)
class IndexOp(Op):
    """Each token's `top_k` best entries, of those that are complete by then (DeepSeek-AI, 2025).

    An entry's score is the sum over heads of `weight * relu(query @ entry)`, and of equal scores
    the earlier wins. `queries` is [tokens, heads, dim], and `weights` [tokens, heads] or None for
    ones. The result is int32 [tokens, top_k], in any order, and ends in -1 if there are too few.
    """

    capturable: ClassVar[bool] = False

    heads: int
    dim: int
    top_k: int
    dtype: torch.dtype

    def __call__(self, queries: Tensor, weights: Tensor | None, pages: Pages) -> Tensor:
        counts, stop = pages.lengths() // pages.ratio, 0
        out = counts.new_full((len(counts), self.top_k), -1)
        for run in pages.rows.unique_consecutive(return_counts=True)[1].tolist():
            start, stop = stop, stop + run
            entries = torch.arange(int(counts[start:stop].max()), device=out.device)
            keys = pages.read(slice(start, start + 1), entries[None])[0]
            for part in _slices(start, stop, self.heads * len(keys)):
                scores = (queries[part].float() @ keys.T).relu_()
                scores = (scores if weights is None else scores * weights[part, :, None]).sum(1)
                scores.masked_fill_(entries >= counts[part, None], -torch.inf)
                best = scores.argsort(dim=1, descending=True, stable=True)[:, : self.top_k]
                out[part, : best.shape[1]] = best.masked_fill_(best >= counts[part, None], -1)
        return out


@dataclass(eq=False)
class SparseAttentionOp(Op):
    """One softmax over a token's `chosen` entries of `pages`, and its latest ones in `recent`.

    An entry has each KV head's key, of `dim` features and then `extra_dim`. If `own_values`, each
    one's value follows them all, and otherwise that is the key's first `dim`. `queries` and the
    result are [tokens, heads, dim], and `extra` has the queries' other features.

    `chosen` is an `IndexOp`'s result, or None for all entries. Each of its indices stands for
    `span` entries in a row. `recent` gives the last `window` tokens, or with no window, those past
    the last whole span. Each head's sink, in float32, is one more score, whose value is zero.
    """

    capturable: ClassVar[bool] = False

    heads: int
    kv_heads: int
    dim: int
    scale: float
    dtype: torch.dtype
    extra_dim: int = 0
    own_values: bool = False
    span: int = 1
    window: int = 0

    def __call__(
        self,
        queries: Tensor,
        extra: Tensor | None,
        pages: Pages | None,
        chosen: Tensor | None,
        recent: Pages | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        sources = [(pages, self._chosen(pages, chosen))] if pages else []
        sources += [(recent, self._latest(recent))] if recent else []
        out, width = torch.empty_like(queries), self.dim + self.extra_dim
        queries = queries if extra is None else torch.cat([queries, extra], 2)
        absent = torch.cat([entries < 0 for _, entries in sources], 1)
        for part in _slices(0, len(out), absent.shape[1] * 2 * self.kv_heads * width):
            found = torch.cat([source.read(part, entries[part]) for source, entries in sources], 1)
            keys = found[..., : self.kv_heads * width].unflatten(2, (self.kv_heads, width))
            values = keys[..., : self.dim]
            if self.own_values:
                values = found[..., self.kv_heads * width :].unflatten(2, values.shape[2:])
            grouped = queries[part].float().unflatten(1, (self.kv_heads, -1))
            scores = torch.einsum("tgqd,tngd->tgqn", grouped, keys) * self.scale
            scores = F.pad(scores.masked_fill_(absent[part, None, None], -torch.inf), (1, 0))
            scores[..., 0] = -1e30 if sinks is None else sinks.view(self.kv_heads, -1)
            mixed = torch.einsum("tgqn,tngd->tgqd", scores.softmax(-1)[..., 1:], values)
            out[part] = mixed.flatten(1, 2)
        return out

    def _chosen(self, pages: Pages, chosen: Tensor | None) -> Tensor:
        counts = pages.lengths()[:, None] // (pages.ratio * self.span)
        every = torch.arange(int(counts.max()), device=counts.device)
        chosen = every.where(every < counts, -1) if chosen is None else chosen[:, : len(every)]
        members = torch.arange(self.span, device=counts.device)
        return (chosen[..., None] * self.span + members).flatten(1)

    def _latest(self, recent: Pages) -> Tensor:
        lengths = recent.lengths()[:, None]
        ages = torch.arange(self.window or self.span, device=lengths.device)
        return (lengths - 1 - ages).where(ages < (self.window or lengths % self.span), -1)
