"""MLA. A long prompt attends over expanded keys and values, which takes a third of the arithmetic.

Its cached lines are gathered into a workspace of a fixed size, and expanded there for as many heads
at a time as fit. All other tokens attend in the latents' space, with the Triton kernels.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import AttentionSpec, BatchLayout, LatentSpec, LatentWeights, Platform, Staging
from vllm_kernels_cuda.hopper.gemm import Gemm, Operand
from vllm_kernels_cuda.hopper.kernel import TYPES, kernel, tensor_map
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.attention.latent import LatentPlan, TritonLatentAttention
from vllm_kernels_triton.attention.prefill import plan_runs
from vllm_kernels_triton.attention.store import load_heads
from vllm_kernels_triton.launch import await_inputs, start_next

_PAGE, _QUERIES = 64, 128
_LATENT, _ROTARY, _DIM = 512, 64, 128
_LEAST_TOKENS = 128  # For fewer, expanding their context costs more than it saves.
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
    PAIRED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes the ends of 16 of a token's heads, in place."""
    start_next(EARLY)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)[:, None]
    position, ends = tl.load(positions + token), qkv + token * WIDTH + (heads + 1) * DIM - ROTARY
    await_inputs(EARLY)
    x = load_heads(ends, heads < HEADS, None, rope, position, ROTARY, ROTARY, ROTARY, PAIRED, 0)
    tl.debug_barrier()  # Threads read each other's features.
    tl.store(ends + tl.arange(0, ROTARY)[None, :], x, heads < HEADS)


@triton.jit
def _gather_lines(
    cache: tl.tensor,
    scales: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    latents: tl.tensor,
    key_ends: tl.tensor,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes a page of the workspace: (row, first key, end of the request's keys)."""
    start_next(EARLY)
    page = pages + 3 * tl.program_id(0)
    row, first, end = tl.load(page).to(tl.int64), tl.load(page + 1), tl.load(page + 2)
    await_inputs(EARLY)
    if end == 0:
        return
    keys = first + tl.arange(0, PAGE)[:, None]
    blocks = tl.load(table + row * COLUMNS + keys // BLOCK, keys < end, other=0).to(tl.int64)
    lines = cache + (blocks * BLOCK + keys % BLOCK) * (LATENT + ROTARY)
    places = tl.program_id(0) * PAGE + tl.arange(0, PAGE)[:, None]
    _copy_lines(lines, latents + places * LATENT, keys < end, scales, LATENT)
    _copy_lines(lines + LATENT, key_ends + places * ROTARY, keys < end, scales, ROTARY)


@triton.jit
def _copy_lines(
    lines: tl.tensor, out: tl.tensor, present: tl.tensor, scales: tl.tensor, SIZE: tl.constexpr
) -> None:
    features = tl.arange(0, SIZE)[None, :]
    x = tl.load(lines + features, present, other=0.0)
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales)
    tl.store(out + features, x)


class Expansion(NamedTuple):
    """Requests whose lines are in the workspace together."""

    pages: Tensor
    line_count: Tensor
    runs: Tensor
    run_count: Tensor


class Plan(NamedTuple):
    absorbed: LatentPlan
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


class HopperLatentAttention(TritonLatentAttention):
    options = TritonLatentAttention.options

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        self._most_pages = _pages_that_fit(spec.num_heads)
        self._workspace = torch.empty(_WORKSPACE, dtype=spec.dtype, device=platform.device)
        self._jobs = torch.zeros(1, dtype=torch.int32, device=platform.device)
        self._gemm = Gemm(dtype=spec.dtype, sms=self.tuning.cores)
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
        if isinstance(spec, LatentSpec) and sizes != (
            spec.latent_dim,
            spec.head_dim,
            spec.rotary_dim,
            spec.value_dim,
        ):
            return "it takes latents of {}, keys of {} of which {} turn, and values of {}".format(
                *sizes
            )
        return super().refusal(spec, platform)

    def staging_words(self, max_tokens: int) -> int:
        own = 3 * self._most_pages + 4 * self._most_runs(max_tokens) + 16
        return own + super().staging_words(max_tokens)

    def _most_runs(self, tokens: int) -> int:
        return tokens // _QUERIES + tokens // _LEAST_TOKENS

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        shape = layout.shape
        if shape.decode_only or shape.verifying or shape.tokens < _LEAST_TOKENS:
            return Plan(super().plan(layout, staging), [])
        pages = -(-(layout.starts + layout.counts) // _PAGE)
        expanded = (layout.counts >= _LEAST_TOKENS) & (pages <= _pages_that_fit(1))
        if shape in self._recorded:  # A graph has one expansion, of all heads, which may be empty.
            expanded &= (pages * expanded).cumsum() <= self._most_pages
            sizes = 3 * self._most_pages, 1, 4 * self._most_runs(shape.tokens), 1
            arrays = self._expansion(layout, np.flatnonzero(expanded))
            expansions = [Expansion(*map(staging.ints, arrays, sizes))]
        else:  # There may be too many for the staging buffer.
            requests, upload = np.flatnonzero(expanded), self.platform.upload
            expansions = [
                Expansion(*(upload(x.ravel()) for x in self._expansion(layout, requests[batch])))
                for batch in _batches(pages[requests].tolist(), self._most_pages)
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
        runs = plan_runs(tokens, first_pages, starts, counts, _QUERIES)
        return [np.array(x, np.int32) for x in (pages, [len(pages) * _PAGE], runs, [len(runs)])]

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
                PAIRED=spec.rotary_interleaved,
                **self.tuning.launch,
            )
        for expansion in plan.expansions:
            self._attend_expanded(qkv, weights, cache, layout.device_table, expansion, out)
        return out

    def _attend_expanded(
        self,
        qkv: Tensor,
        weights: LatentWeights,
        cache: Tensor,
        table: Tensor,
        expansion: Expansion,
        out: Tensor,
    ) -> None:
        pages = len(expansion.pages) // 3
        lines = pages * _PAGE
        sizes = [lines * _LATENT, lines * _ROTARY, _WORKSPACE - lines * (_LATENT + _ROTARY)]
        latents, key_ends, room = self._workspace.split(sizes)
        _gather_lines[(pages,)](
            cache,
            weights.cache_scales,
            table,
            expansion.pages,
            latents,
            key_ends,
            COLUMNS=table.shape[1],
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
                self._gemm.multiply(x, weight, result, counts=expansion.line_count)
            paged = (tensor_map(x.view(pages, _PAGE, -1), _PAGE) for x in (keys, values, key_ends))
            self._prefill_kernel.launch(
                (self.tuning.cores, 1, 1),
                threads=384,
                shared=_PREFILL_BYTES,
                maps=[tensor_map(qkv, _QUERIES), *paged],
                tensors=[expansion.runs, expansion.run_count, self._jobs, out],
                ints=[first, heads],
            )
