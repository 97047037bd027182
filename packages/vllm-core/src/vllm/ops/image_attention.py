"""Attention that goes both ways within an image, on any backend whose cache can be read.

The backend first attends causally, which stores every key. The images' tokens then attend again,
to a copy of the keys from their window's start to their image's end.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from vllm.ops.attention import AttentionBackend, AttentionWeights, BatchLayout, prepare_heads
from vllm.ops.encoder import SDPA_KERNELS

_MASK_ELEMENTS, _COPY_ELEMENTS = 1 << 24, 1 << 25  # Bounds on one call's mask, and on its keys.


class _Run(NamedTuple):
    """Consecutive queries of one image, and the positions of the keys that any of them sees."""

    keys: int
    first_key: int
    row: int
    token: int  # In the batch.
    position: int
    queries: int


class _Call(NamedTuple):
    """Runs that attend together. A shorter one repeats its last query, and its last key."""

    tokens: Tensor  # [runs, queries]
    firsts: Tensor  # [runs, queries]: the earliest position that each sees.
    positions: Tensor  # [runs, keys], or -1 for one that is repeated.
    blocks: Tensor
    offsets: Tensor


class ImageAttention:
    """One step's plan for one backend. `images` are (first token, count), each to its own end."""

    def __init__(
        self, backend: AttentionBackend, layout: BatchLayout, images: Iterable[tuple[int, int]]
    ) -> None:
        self._backend, self._layout, spec = backend, layout, backend.spec
        self._group = spec.num_heads // spec.num_kv_heads
        together: list[list[_Run]] = []
        queries = 0
        for run in sorted(self._runs(images)):
            queries = max(queries, run.queries)
            keys = run.keys * (1 + len(together[-1])) if together else _MASK_ELEMENTS
            if keys * max(queries * self._group, spec.head_dim) >= _MASK_ELEMENTS:
                together.append([])
                queries = run.queries
            together[-1].append(run)
        self._calls = [self._call(runs) for runs in together]

    def _runs(self, images: Iterable[tuple[int, int]]) -> Iterator[_Run]:
        layout, ends = self._layout, self._layout.counts.cumsum()
        for token, count in images:
            request = ends.searchsorted(token, side="right")
            start = int(layout.starts[request] + layout.counts[request] - ends[request]) + token
            first = self._backend.spec.retention.first_needed(start)
            row, keys = int(layout.rows[request]), start + count - first
            most = max(1, _MASK_ELEMENTS // (keys * self._group))
            for done in range(0, count, most):
                yield _Run(keys, first, row, token + done, start + done, min(most, count - done))

    def _call(self, runs: list[_Run]) -> _Call:
        spec, columns = self._backend.spec, np.array(runs).T[..., None]
        keys, first_key, row, token, position, queries = columns
        members, places = np.arange(queries.max()).clip(max=queries - 1), np.arange(keys.max())
        blocks, offsets = np.divmod(first_key + places.clip(max=keys - 1), spec.block_size)
        arrays = (
            token + members,
            spec.first_visible(position + members),
            np.where(places < keys, first_key + places, -1),
            self._layout.table[row, blocks],
            offsets,
        )
        return _Call(*(self._backend.platform.upload(each.astype(np.int64)) for each in arrays))

    def forward(
        self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: object
    ) -> Tensor:
        """In place of the backend's."""
        spec = self._backend.spec
        heads = qkv.unflatten(1, (-1, spec.head_dim))[:, : spec.num_heads]
        rows = weights.rope_rows if spec.rope_rows else self._layout.positions
        queries = prepare_heads(spec, weights.rope, rows, heads, weights.q_norm)
        queries = queries.unflatten(1, (spec.num_kv_heads, -1))
        gathered = [queries[call.tokens] for call in self._calls]  # Before `qkv` is overwritten.
        out = self._backend.forward(qkv, weights, cache, plan)
        for call, query in zip(self._calls, gathered, strict=True):
            seen = call.positions[:, None] >= call.firsts.repeat(1, self._group)[..., None]
            most = max(1, _COPY_ELEMENTS // (call.blocks.numel() * spec.head_dim))
            parts = zip(query.split(most, dim=2), cache.split(most, dim=1), strict=True)
            results = [self._attend(call, seen, *part, weights.cache_scales) for part in parts]
            out[call.tokens] = torch.cat(results, dim=2).flatten(2)
        return out

    def _attend(
        self, call: _Call, seen: Tensor, query: Tensor, cache: Tensor, scales: Tensor | None
    ) -> Tensor:
        """`query` and the result are [runs, queries, KV heads, group, head_dim]."""
        key, value = self._backend.read(cache, call.blocks, call.offsets)
        if scales is not None:
            key, value = key * scales[0], value * scales[1]
        with sdpa_kernel(SDPA_KERNELS):
            result = F.scaled_dot_product_attention(
                query.permute(0, 2, 3, 1, 4).flatten(2, 3),
                key.transpose(1, 2),
                value.transpose(1, 2),
                seen[:, None],
                scale=self._backend.spec.scale,
            )
        return result.unflatten(2, (self._group, -1)).permute(0, 3, 1, 2, 4)
