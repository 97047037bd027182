"""Plans a step's dual-chunk attention on the host, and launches it for each layer.

The model's package defines the spec. Its reference backend, which is found by name, chooses each
sparse pattern: a pair of masks, of columns and of bands.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from vllm.api import ATTENTION_BACKENDS, AttentionSpec, BatchLayout, Platform, Staging
from vllm_kernels_triton.attention.backend import TritonAttention
from vllm_kernels_triton.attention.decode import SPLIT_WORDS, plan_splits
from vllm_kernels_triton.attention.dual_chunk import dense
from vllm_kernels_triton.attention.dual_chunk.sparse import SPARSE_TILE, as_lists, sparse_prefill
from vllm_kernels_triton.attention.prefill import Q_TILE_WORDS, plan_q_tiles
from vllm_kernels_triton.attention.store import store_step

_SPARE_Q_TILES = 8


class Plan(NamedTuple):
    layout: BatchLayout
    offsets: BatchLayout  # The same, with positions counted from their chunk's start.
    splits: Tensor
    q_tiles: tuple[Tensor, Tensor, int] | None  # With their count, and the programs for them.
    sparse: list[list[int]]  # (token, row, start, count) of the requests that get a pattern.


class TritonDualChunk(TritonAttention):
    """A step of a captured size is dense, since a pattern's work depends on the step."""

    options = ("dual_chunk",)

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._reference: Any = ATTENTION_BACKENDS.load(spec.reference)(spec, platform)
        self._dual = self._reference.dual
        self._queries = math.gcd(self._queries, self._dual.chunk)
        self._prefill_keys = min(self._prefill_keys, SPARSE_TILE)
        self._decode_keys = min(self._decode_keys, SPARSE_TILE)
        self._sparse_compiled = self._dual.sparsity is None

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if (dual := getattr(spec, "dual_chunk", None)) is None:
            return "it serves only dual-chunk attention"
        if dual.sparsity and dual.sparsity.tile != SPARSE_TILE:
            return f"it needs sparse tiles of {SPARSE_TILE} tokens"
        if dual.chunk % SPARSE_TILE:
            return f"it needs chunk_size - local_size to be a multiple of {SPARSE_TILE}"
        return super().refusal(spec, platform)

    def staging_words(self, max_tokens: int) -> int:
        return super().staging_words(max_tokens) + max_tokens

    def _capacity(self, tokens: int) -> tuple[int, int]:
        """Both ends of a request may be ragged."""
        splits, q_tiles = super()._capacity(tokens)
        return splits, q_tiles + min(tokens, self.spec.max_num_seqs)

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        shape, counts, sparsity = layout.shape, layout.counts, self._dual.sparsity
        requests = np.stack([counts.cumsum() - counts, layout.rows, layout.starts, counts], axis=1)
        captured, offsets = shape in self._captured, self._dual.offsets(layout, staging)
        max_splits, max_q_tiles = self._capacity(shape.tokens)
        tokens, rows, starts, _ = requests[counts == 1].T
        splits = plan_splits(
            tokens,
            rows,
            np.zeros_like(starts),
            starts + 1,
            keys=self._decode_keys,
            min_keys=self.tuning.decode.min_split_keys,
            extra=self._extra_splits,
        )
        staged = staging.ints(splits, max_splits * SPLIT_WORDS.value if captured else None)
        if shape.decode_only:
            return Plan(layout, offsets, staged, None, [])
        many = requests[counts > 1]
        sparse = np.zeros(len(many), bool)
        if sparsity and not captured:
            sparse[:] = [sparsity.applies(*request[2:]) for request in many.tolist()]
        q_tiles = self._aligned_q_tiles(many[~sparse])
        work = (
            staging.ints(q_tiles, max_q_tiles * Q_TILE_WORDS.value if captured else None),
            staging.ints(np.array([len(q_tiles)])),
            shape.tokens // self._queries + _SPARE_Q_TILES if captured else len(q_tiles),
        )
        return Plan(layout, offsets, staged, work, many[sparse].tolist())

    def _aligned_q_tiles(self, requests: np.ndarray) -> np.ndarray:
        """Each lies between two multiples of the tile's size, and so in one chunk."""
        head = requests.copy()
        head[:, 3] = np.minimum(-requests[:, 2] % self._queries, requests[:, 3])
        parts = np.concatenate([requests + head[:, 3:] * [1, 0, 1, -1], head])
        tokens, rows, starts, counts = parts[parts[:, 3] > 0].T
        return plan_q_tiles(tokens, rows, starts, counts, self._queries)

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: Any) -> Tensor:
        spec, dual, tuning, table = self.spec, self._dual, self.tuning, plan.layout.device_table
        qkv, heads = qkv.contiguous(), (spec.num_heads, spec.head_dim)
        queries, out = qkv.new_empty(len(qkv), 3, *heads), qkv.new_empty(len(qkv), *heads)
        store_step(spec, tuning, qkv, weights.plain, cache, plan.offsets)
        dense.rotate_queries[len(qkv), triton.cdiv(spec.num_heads, dense.HEADS_PER_PROGRAM.value)](
            qkv,
            weights.plain.rope,
            plan.layout.positions,
            queries,
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_kv_heads,
            DIM=spec.head_dim,
            WIDTH=self._width,
            ROTARY=spec.rotary_dim,
            REACH=dual.reach,
            CHUNK=dual.chunk,
            TRAINED=dual.trained,
            num_warps=2,
            **tuning.launch,
        )
        dense.chunked_decode[(len(plan.splits) // SPLIT_WORDS.value * spec.num_kv_heads,)](
            queries,
            cache,
            table,
            plan.splits,
            self._partial_outs,
            self._partial_lse,
            self._counters,
            out,
            TABLE_WIDTH=table.shape[1],
            CHUNK=dual.chunk,
            GROUP_WIDTH=triton.next_power_of_2(spec.num_heads // spec.num_kv_heads),
            KEYS=self._decode_keys,
            **self._constants,
            num_warps=tuning.decode.warps,
            num_stages=tuning.decode.stages,
            **tuning.launch,
        )
        if plan.q_tiles is not None:
            q_tiles, count, programs = plan.q_tiles
            dense.chunked_prefill[spec.num_heads, programs](
                queries,
                cache,
                table,
                q_tiles,
                count,
                out,
                TABLE_WIDTH=table.shape[1],
                CHUNK=dual.chunk,
                QUERIES=self._queries,
                KEYS=self._prefill_keys,
                **self._constants,
                num_warps=min(tuning.prefill.warps, max(4, self._queries // 16)),
                num_stages=tuning.prefill.stages,
                **tuning.launch,
            )
        if not self._sparse_compiled:  # No trial step is long enough. This one has no work.
            self._sparse_compiled, marks = True, qkv.new_zeros(1, 1, dtype=torch.bool)
            self._sparse(queries, cache, table, (marks, marks), 1, out, [0] * 4)
        for request in plan.sparse:
            token, row, start, count = request
            rotated = qkv[token : token + count].unflatten(1, (-1, spec.head_dim))[:, : heads[0]]
            pattern = self._reference.pattern(rotated, weights, cache, table[row], start + count)
            self._sparse(queries, cache, table, pattern, weights.budgets.max_lines, out, request)
        return out.flatten(1)

    def _sparse(
        self,
        queries: Tensor,
        cache: Tensor,
        table: Tensor,
        pattern: tuple[Tensor, Tensor],
        most: int,
        out: Tensor,
        request: list[int],
    ) -> None:
        token, row, start, count = request
        columns, bands = pattern
        end, most = start + count, min(most, columns.shape[1])
        lists = *as_lists(bands, bands.shape[1]), *as_lists(columns, most)
        sparse_prefill[triton.cdiv(end, SPARSE_TILE) - start // SPARSE_TILE, self.spec.num_heads](
            queries,
            cache,
            table,
            *lists,
            out,
            token=token,
            row=row,
            start=start,
            end=end,
            max_columns=most,
            TABLE_WIDTH=table.shape[1],
            CHUNK=self._dual.chunk,
            KEYS=self._prefill_keys,
            **self._constants,
            num_warps=4,
            num_stages=self.tuning.prefill.stages,
        )
