"""MLA. A long prompt attends over expanded keys and values, which takes a third of the arithmetic.

Its cached latents are gathered into a workspace of a fixed size, and expanded there for as many
heads at a time as fit. All other tokens use the absorbed form, in the Triton kernels.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import AttentionSpec, BatchLayout, MLASpec, MLAWeights, Platform, Staging
from vllm_kernels_cuda.hopper.gemm import Gemm, Operand
from vllm_kernels_cuda.hopper.kernel import TYPES, kernel, tensor_map
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.attention.mla import MLAPlan, TritonMLA
from vllm_kernels_triton.attention.prefill import plan_q_tiles
from vllm_kernels_triton.attention.store import load_heads
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait

_PAGE, _QUERIES = 64, 128
_LATENT, _ROTARY, _DIM = 512, 64, 128
_MIN_TOKENS = 128  # For fewer, expanding their context costs more than it saves.
_WORKSPACE = 160 * 2**20  # In elements.
_PREFILL_BYTES = 220 * 1024


@triton.jit
def _rotate_queries(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes the RoPE part of 16 of a token's heads, in place."""
    pdl_launch_dependents(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    position, ends = tl.load(positions + token), qkv + token * WIDTH + (heads + 1) * DIM - ROTARY
    pdl_wait(PDL)
    x = load_heads(
        ends, heads < HEADS, None, rope, position, ROTARY, ROTARY, ROTARY, INTERLEAVED, 0
    )
    tl.debug_barrier()  # Threads read each other's features.
    tl.store(ends + tl.arange(0, ROTARY)[None, :], x, heads < HEADS)


@triton.jit
def _gather_latents(
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    latents: tl.tensor,
    k_rope: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes a page of the workspace: (row, first key, end of the request's keys)."""
    pdl_launch_dependents(PDL)
    page = pages + 3 * tl.program_id(0)
    row, first, end = tl.load(page).to(tl.int64), tl.load(page + 1), tl.load(page + 2)
    pdl_wait(PDL)
    if end == 0:
        return
    keys = first + tl.arange(0, PAGE)[:, None]
    blocks = tl.load(table + row * TABLE_WIDTH + keys // BLOCK, keys < end, other=0).to(tl.int64)
    lines = cache + (blocks * BLOCK + keys % BLOCK) * (LATENT + ROTARY)
    places = tl.program_id(0) * PAGE + tl.arange(0, PAGE)[:, None]
    _copy_entries(lines, latents + places * LATENT, keys < end, scales, LATENT)
    _copy_entries(lines + LATENT, k_rope + places * ROTARY, keys < end, scales, ROTARY)


@triton.jit
def _copy_entries(
    lines: tl.tensor, out: tl.tensor, present: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr
) -> None:
    features = tl.arange(0, SIZE)[None, :]
    x = tl.load(lines + features, present, other=0.0)
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales)
    tl.store(out + features, x)


class Expansion(NamedTuple):
    """Requests whose latents are in the workspace together."""

    pages: Tensor
    token_count: Tensor
    q_tiles: Tensor
    q_tile_count: Tensor


class Plan(NamedTuple):
    absorbed: MLAPlan
    expansions: list[Expansion]


def _pages_that_fit(heads: int) -> int:
    return _WORKSPACE // (_PAGE * (_LATENT + _ROTARY + 2 * heads * _DIM))


def _batches(pages: list[int], most: int) -> Iterator[list[int]]:
    """Runs of indices that have at most `most` pages in all, or else just one request."""
    batch: list[int] = []
    total = 0
    for index, count in enumerate(pages):
        if batch and total + count > most:
            yield batch
            batch, total = [], 0
        batch.append(index)
        total += count
    if batch:
        yield batch


class HopperMLA(TritonMLA):
    options = TritonMLA.options

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._max_pages = _pages_that_fit(spec.num_heads)
        self._workspace = torch.empty(_WORKSPACE, dtype=spec.dtype, device=platform.device)
        self._jobs = torch.zeros(1, dtype=torch.int32, device=platform.device)
        self._gemm = Gemm(dtype=spec.dtype, sms=self.tuning.sms)
        self._gemm.kernel()
        self._prefill_kernel = kernel(
            "prefill_expanded",
            spec.dtype,
            (_QUERIES,),
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_heads,
            DIM=_DIM,
            KEY_DIM=spec.head_dim,
            SCALE=f"{spec.scale * math.log2(math.e)!r}f",
        )

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not (isinstance(platform, CudaPlatform) and platform.is_hopper and spec.dtype in TYPES):
            return "it needs compute capability 9.0 and a 16-bit type"
        sizes = _LATENT, _DIM + _ROTARY, _ROTARY, _DIM
        if isinstance(spec, MLASpec):
            given = spec.latent_dim, spec.head_dim, spec.rotary_dim, spec.value_dim
            if given != sizes:
                return f"it needs (latent_dim, head_dim, rotary_dim, value_dim) to be {sizes}"
        return super().refusal(spec, platform)

    def staging_words(self, max_tokens: int) -> int:
        own = 3 * self._max_pages + 4 * self._max_q_tiles(max_tokens) + 16
        return own + super().staging_words(max_tokens)

    def _max_q_tiles(self, tokens: int) -> int:
        return tokens // _QUERIES + tokens // _MIN_TOKENS

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        shape = layout.shape
        if shape.decode_only or shape.verifying or shape.tokens < _MIN_TOKENS:
            return Plan(super().plan(layout, staging), [])
        pages = -(-(layout.starts + layout.counts) // _PAGE)
        expanded = (layout.counts >= _MIN_TOKENS) & (pages <= _pages_that_fit(1))
        if shape in self._captured:  # A graph has one expansion, of all heads, which may be empty.
            expanded &= (pages * expanded).cumsum() <= self._max_pages
            sizes = 3 * self._max_pages, 1, 4 * self._max_q_tiles(shape.tokens), 1
            arrays = self._expansion(layout, np.flatnonzero(expanded))
            expansions = [Expansion(*map(staging.ints, arrays, sizes))]
        else:  # There may be too many for the staging buffer.
            requests, upload = np.flatnonzero(expanded), self.platform.upload
            expansions = [
                Expansion(*(upload(x.ravel()) for x in self._expansion(layout, requests[batch])))
                for batch in _batches(pages[requests].tolist(), self._max_pages)
            ]
        return Plan(self.plan_requests(layout, ~expanded, staging), expansions)

    def _expansion(self, layout: BatchLayout, requests: np.ndarray) -> list[np.ndarray]:
        """The fields of an `Expansion`."""
        tokens = (layout.counts.cumsum() - layout.counts)[requests]
        rows, starts, counts = (
            layout.rows[requests],
            layout.starts[requests],
            layout.counts[requests],
        )
        sizes = -(-(starts + counts) // _PAGE)
        first_pages = sizes.cumsum() - sizes
        pages = np.stack([rows, -first_pages * _PAGE, starts + counts], axis=1).repeat(
            sizes, axis=0
        )
        pages[:, 1] += np.arange(len(pages)) * _PAGE
        q_tiles = plan_q_tiles(tokens, first_pages, starts, counts, _QUERIES)
        return [
            np.array(x, np.int32) for x in (pages, [len(pages) * _PAGE], q_tiles, [len(q_tiles)])
        ]

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: Any) -> Tensor:
        spec, qkv, layout = self.spec, qkv.contiguous(), plan.absorbed.layout
        out = super().forward(qkv, weights, cache, plan.absorbed)
        if plan.expansions:
            _rotate_queries[len(qkv), triton.cdiv(spec.num_heads, 16)](
                qkv,
                weights.rope,
                layout.positions,
                WIDTH=qkv.shape[1],
                HEADS=spec.num_heads,
                DIM=spec.head_dim,
                ROTARY=_ROTARY,
                INTERLEAVED=spec.rotary_interleaved,
                **self.tuning.launch,
            )
        for expansion in plan.expansions:
            self._attend_expanded(qkv, weights, cache, layout.device_table, expansion, out)
        return out

    def _attend_expanded(
        self,
        qkv: Tensor,
        weights: MLAWeights,
        cache: Tensor,
        table: Tensor,
        expansion: Expansion,
        out: Tensor,
    ) -> None:
        pages = len(expansion.pages) // 3
        lines = pages * _PAGE
        sizes = [lines * _LATENT, lines * _ROTARY, _WORKSPACE - lines * (_LATENT + _ROTARY)]
        latents, k_rope, room = self._workspace.split(sizes)
        _gather_latents[(pages,)](
            cache,
            weights.cache_scales,
            table,
            expansion.pages,
            latents,
            k_rope,
            TABLE_WIDTH=table.shape[1],
            BLOCK=self.spec.block_size,
            PAGE=_PAGE,
            LATENT=_LATENT,
            ROTARY=_ROTARY,
            num_warps=8,
            **self.tuning.launch,
        )
        at_once = len(room) // (2 * lines * _DIM)
        for first in range(0, self.spec.num_heads, at_once):
            heads = min(at_once, self.spec.num_heads - first)
            keys, values = room[: 2 * lines * heads * _DIM].view(2, lines, -1)
            for matrices, result in (weights.keys, keys), (weights.values, values):
                weight = Operand(matrices[first : first + heads].flatten(0, 1))
                x = Operand(latents.view(lines, -1))
                self._gemm.multiply(x, weight, result, counts=expansion.token_count)
            paged = (tensor_map(x.view(pages, _PAGE, -1), _PAGE) for x in (keys, values, k_rope))
            self._prefill_kernel.launch(
                (self.tuning.sms, 1, 1),
                threads=384,
                shared=_PREFILL_BYTES,
                maps=[tensor_map(qkv, _QUERIES), *paged],
                tensors=[expansion.q_tiles, expansion.q_tile_count, self._jobs, out],
                ints=[first, heads],
            )
