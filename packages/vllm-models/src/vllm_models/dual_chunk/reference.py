"""Dual-chunk attention (An et al., 2024), as the Qwen2.5-1M report uses it, and its reference.

Keys are rotated by their offset in a chunk. A query is rotated in one of three ways, for the keys
of its own chunk, of the one before, or of any earlier one, so that no distance is new to the model.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm.api import AttentionBackend, AttentionSpec, AttentionWeights, BatchLayout, Staging, rotate
from vllm_models.dual_chunk.sparse import (
    LineBudgets,
    SparsePattern,
    Sparsity,
    choose_pattern,
    line_weights,
)

_SCORES = 1 << 26  # The most that are held at once.


@dataclass(frozen=True, kw_only=True)
class DualChunk:
    reach: int  # Every distance is less than this.
    chunk: int  # Tokens in a chunk: at least half of `reach`.
    trained: int  # Past so many tokens, scores are scaled up. 0 is never.
    sparsity: Sparsity | None = None

    def key_ranges(self, position: int, end: int) -> Iterator[tuple[int, slice]]:
        """For a query, the keys before `end` that are 2 or more chunks back, 1, and 0."""
        own = position // self.chunk * self.chunk
        edges = 0, max(own - self.chunk, 0), own, end
        for back, (first, last) in zip((2, 1, 0), pairwise(edges), strict=True):
            if first < last:
                yield back, slice(first, last)

    def offsets(self, layout: BatchLayout, staging: Staging) -> BatchLayout:
        """`layout`, with each position replaced by its offset in its chunk."""
        starts, counts = layout.starts, layout.counts
        positions = np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts)
        return replace(layout, positions=staging.ints(positions % self.chunk, layout.shape.tokens))


@dataclass(frozen=True, kw_only=True)
class DualChunkSpec(AttentionSpec):
    reference: ClassVar[str] = "reference_dual_chunk"

    dual_chunk: DualChunk | None = None


class DualChunkWeights(NamedTuple):
    plain: AttentionWeights  # Its RoPE table has `reach` positions.
    budgets: LineBudgets | None


class DualChunkBackend(AttentionBackend):
    """The reference. The queries that its methods take are rotated for their own chunk."""

    options = ("dual_chunk",)

    def __init__(self, spec: AttentionSpec, platform: Any) -> None:
        super().__init__(spec, platform)
        assert isinstance(spec, DualChunkSpec) and spec.dual_chunk is not None
        self.dual = spec.dual_chunk

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Any) -> str | None:
        return None if "dual_chunk" in spec.options() else "it serves only dual-chunk attention"

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        return self.dual.offsets(layout, staging)

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: Any) -> Tensor:
        queries = self.store(qkv, weights.plain, cache, plan)
        out, token = torch.zeros_like(queries, memory_format=torch.contiguous_format), 0
        for row, start, count in np.stack([plan.rows, plan.starts, plan.counts], 1).tolist():
            own, blocks = slice(token, token + count), plan.device_table[row]
            end, token, pattern = start + count, token + count, None
            if self.dual.sparsity and self.dual.sparsity.applies(start, count):
                pattern = self.pattern(queries[own], weights, cache, blocks, end)
            keys, values = (self._cached(cache[:, :, kind], blocks, end) for kind in (0, 1))
            step = max(1, _SCORES // (end * self.spec.num_heads))
            for run in self._runs(start, end, step):
                part = slice(run.start - start, run.stop - start)
                scores = self._scores(queries[own][part], keys, weights, run)
                if pattern is not None:
                    scores.masked_fill_(~pattern.mask(run), -torch.inf)
                probs = scores.softmax(-1).unflatten(0, (len(values), -1)).flatten(1, 2)
                mixed = probs @ values[:, : run.stop].float()
                out[own][part] = mixed.view(-1, len(run), mixed.shape[-1]).transpose(0, 1)
        return out.flatten(1)

    def pattern(
        self, queries: Tensor, weights: DualChunkWeights, cache: Tensor, blocks: Tensor, end: int
    ) -> SparsePattern:
        """For one request's queries, which end at `end`, going by what its last ones attend to."""
        sparsity, group = self.dual.sparsity, self.spec.num_heads // self.spec.num_kv_heads
        assert sparsity is not None and weights.budgets is not None
        first, max_count = end - sparsity.probes, max(1, _SCORES // (end * sparsity.probes))
        totals = queries.new_zeros(2, self.spec.num_heads, end, dtype=torch.float32)
        for kv_head in range(self.spec.num_kv_heads):
            keys = self._cached(cache[:, kv_head : kv_head + 1, 0], blocks, end)
            for head in range(kv_head * group, (kv_head + 1) * group, max_count):
                heads = slice(head, min(head + max_count, (kv_head + 1) * group))
                for run in self._runs(first, end, sparsity.probes):
                    probes = queries[run.start - end :][: len(run), heads]
                    scores = self._scores(probes, keys, weights, run, continuous=True)
                    totals[:, heads, : run.stop] += line_weights(scores)
        return choose_pattern(totals[0], totals[1], weights.budgets, sparsity)

    def _cached(self, pages: Tensor, blocks: Tensor, end: int) -> Tensor:
        """From [blocks, heads, block, head_dim] to one request's [heads, tokens, head_dim]."""
        own = pages[blocks[: -(-end // self.spec.block_size)]]
        return own.transpose(0, 1).flatten(1, 2)[:, :end]

    def _runs(self, start: int, end: int, max_count: int) -> Iterator[range]:
        """Positions, up to `max_count` at a time, that lie in one chunk."""
        while start < end:
            stop = min(start + max_count, end, (start // self.dual.chunk + 1) * self.dual.chunk)
            yield range(start, stop)
            start = stop

    def _scores(
        self, queries: Tensor, keys: Tensor, weights: Any, run: range, continuous: bool = False
    ) -> Tensor:
        """float32 [heads, queries, keys], for the queries at `run`.

        With `continuous`, a query's position isn't capped, which keeps diagonals straight.
        """
        dual, heads = self.dual, queries.shape[1]
        positions = torch.arange(run.start, run.stop, device=queries.device)
        scaled = queries.float() * self.spec.scale
        if dual.trained:
            scaled *= 1 + 0.1 * ((positions + 1) / dual.trained).log().clamp(min=0)[:, None, None]
        room, parts = dual.reach - 1 - positions % dual.chunk * (not continuous), []
        for back, seen in dual.key_ranges(run.start, run.stop):
            rotated = scaled
            if back:  # A query stands at `offset + chunk` or at `reach - 1`, whichever is less.
                further = room if back == 2 else room.clamp(max=dual.chunk)
                rotated = rotate(scaled, *weights.plain.rope[further, None].chunk(2, dim=-1))
            grouped = rotated.transpose(0, 1).reshape(len(keys), -1, rotated.shape[-1])
            parts.append((grouped @ keys[:, seen].float().mT).view(heads, len(run), -1))
        scores = torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]
        scores[:, :, run.start :].masked_fill_(positions[:, None] < positions, -torch.inf)
        return scores
