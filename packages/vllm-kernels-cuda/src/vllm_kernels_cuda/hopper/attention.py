"""Plans a step's attention on the host, and launches the decode and prefill kernels."""

import math
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm.api import (
    AttentionBackend,
    AttentionSpec,
    AttentionWeights,
    BatchLayout,
    Platform,
    Staging,
)
from vllm_kernels_cuda.hopper.kernel import TYPES, Kernel, kernel, sliding_map, tensor_map
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.attention.prefill import plan_q_tiles
from vllm_kernels_triton.attention.store import store_step
from vllm_kernels_triton.platform import VERIFYING_SIZES

_PAGE = 64
_QUERIES = 128
_MIN_PAGES = 4  # For a block. A merge takes as long as reading about this many.
_MIN_PAGES_ALONE = 2  # With one token, the time to the last page is all that counts.
_LATER_PAGES = (8, 3)  # For a block of each later wave.
_MAX_QUERIES = 24  # That share a KV head, in the decode kernel for a 16-bit cache.
_DECODE_BYTES = {2: 108 * 1024, 4: 48 * 1024}  # Of shared memory, by the blocks on an SM.
_CACHED = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


class Plan(NamedTuple):
    layout: BatchLayout
    requests: Tensor
    bounds: Tensor
    q_tiles: Tensor | None = None
    q_tile_count: Tensor | None = None


def share_pages(
    pages: np.ndarray, heads: int, wave: int, waves: int, least: int | None = _MIN_PAGES
) -> np.ndarray:
    """Each block's first page and its request, and then the end: int [wave * waves + 1, 2].

    Pages are numbered by request, then head. `wave` blocks run at once. Some finish late, so where
    there is enough work, smaller waves follow to even that out. Idle blocks come last.
    A block gets at `least` so many pages, or with None, only whole heads.
    """
    ends = (pages * heads).cumsum()
    total = int(ends[-1]) if len(ends) else 0
    later = [size for size in _LATER_PAGES[: waves - 1] if total >= 2 * size * wave]
    first = total - wave * sum(later)
    busy = min(wave, -(-first // (least or 1)))
    sizes = np.repeat(later, wave).astype(int)
    cuts = np.append(np.arange(busy) * first // max(busy, 1), first + sizes.cumsum() - sizes)
    requests = ends.searchsorted(cuts, side="right")
    # A cut near the start or the end of a head moves there, which saves a merge.
    size = pages[requests]
    into, reach = (cuts - ends[requests]) % size, (least or size) // 2
    cuts = np.unique(cuts - np.where(into <= reach, into, (into - size) * (size - into <= reach)))
    bounds = np.full((wave * waves + 1, 2), total)
    bounds[: len(cuts), 0], bounds[: len(cuts), 1] = cuts, ends.searchsorted(cuts, side="right")
    return bounds


@lru_cache(maxsize=16)
def _shared_pages(pages: bytes, heads: int, wave: int, waves: int, least: int | None) -> np.ndarray:
    """With few requests, most steps have the pages of the one before."""
    return share_pages(np.frombuffer(pages, np.int32), heads, wave, waves, least)


def prefill_bytes(head_dim: int) -> int:
    """Of shared memory: the tiles, the results, and alignment."""
    keys, columns = (64, 64) if head_dim > 128 else (128, head_dim)
    return (_QUERIES + 4 * keys) * 2 * head_dim + _QUERIES * (2 * columns + 16) + 1024


class HopperAttention(AttentionBackend):
    capturable = True
    options: ClassVar[tuple[str, ...]] = (
        "cache_dtype",
        "sinks",
        "chunked",
        "value_norm",
        "rope_rows",
        "readable",
    )
    _invariant = False

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        assert isinstance(platform, CudaPlatform)
        self.tuning = platform.tuning
        group, device = spec.num_heads // spec.num_kv_heads, platform.device
        # With many narrow KV heads, starting and ending each takes longer than reading its pages.
        self._per_sm = 4 if (group, spec.head_dim, spec.cache_dtype) == (1, 64, None) else 2
        self._wave = self._per_sm * self.tuning.sms
        self._blocks = (1 + len(_LATER_PAGES)) * self._wave
        # The kernel for an 8-bit cache declares the room for its queries itself.
        queries = group // 4 * 1024 if spec.cache_dtype else 0
        self._decode_bytes = _DECODE_BYTES[self._per_sm] - queries
        keys = _PAGE if self._invariant or spec.head_dim > 128 else 128
        self._prefill_kernel = self._kernel("prefill", keys)
        self._decode_kernels = {only: self._decode_kernel(only) for only in (False, True)}
        self._draft_tokens = 1 if spec.cache_dtype else _MAX_QUERIES // group  # To a query tile.
        shape = 2 * self._blocks, self._draft_tokens * group, spec.head_dim + 4
        self._partials = torch.empty(shape, device=device)
        self._max_requests = max(spec.max_num_seqs, *VERIFYING_SIZES)
        self._merges = torch.zeros(
            self._max_requests * spec.num_kv_heads, dtype=torch.int32, device=device
        )
        self._jobs = torch.zeros(1, dtype=torch.int32, device=device)

    @cached_property
    def _verify_kernel(self) -> Kernel:
        return self._decode_kernel(decode_only=False, tokens=self._draft_tokens)

    def _decode_kernel(self, decode_only: bool, tokens: int = 1) -> Kernel:
        spec, stores = self.spec, decode_only and not self._invariant
        return self._kernel(
            "decode_fp8" if spec.cache_dtype else "decode",
            _PAGE,
            SHARED_BYTES=self._decode_bytes,
            BLOCKS=self._blocks,
            PER_SM=self._per_sm,
            TOKENS=tokens,
            DECODE_ONLY=int(decode_only),
            STORES=int(stores),
            ROTARY=stores * spec.rotary_dim,
            ROPE_ROWS=int(stores and spec.rope_rows),
            NORMED=int((stores or spec.value_norm) and spec.qk_norm_eps is not None),
            VALUE_NORM=int(spec.value_norm),
            EPS=f"{spec.qk_norm_eps or 0.0!r}f",
        )

    def _kernel(self, name: str, keys: int, **constants: object) -> Kernel:
        spec = self.spec
        if spec.cache_dtype:
            constants["CACHED"] = f'"{_CACHED[spec.cache_dtype]}"'
        return kernel(
            name,
            spec.dtype,
            (keys, spec.head_dim, min(spec.head_dim, 128)),
            HEADS=spec.num_heads,
            KV_HEADS=spec.num_kv_heads,
            DIM=spec.head_dim,
            WINDOW=spec.retention.window or 0,
            CHUNKED=int(spec.chunked),
            SINKS=int(spec.sinks),
            INVARIANT=int(self._invariant),
            SCALE=f"{spec.scale * math.log2(math.e)!r}f",
            **constants,
        )

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        most, dims = (16, (64, 128)) if spec.cache_dtype else (_MAX_QUERIES, (64, 128, 256))
        needs = {
            "compute capability 9.0": isinstance(platform, CudaPlatform) and platform.is_hopper,
            "a 16-bit type": spec.dtype in TYPES,
            f"heads of {' or '.join(map(str, dims))}": spec.head_dim in dims,
            "RoPE on a multiple of 16 features": spec.rotary_dim % 16 == 0,
            f"at most {most} query heads to a KV head": spec.num_heads <= most * spec.num_kv_heads,
            f"blocks of {_PAGE}": spec.block_size == _PAGE,
        }
        return next((f"it needs {need}" for need, met in needs.items() if not met), None)

    def staging_words(self, max_tokens: int) -> int:
        return 4 * sum(self._capacity(max_tokens)) + 2 * (self._blocks + 1) + 1

    def _capacity(self, tokens: int) -> tuple[int, int]:
        requests = min(tokens, self._max_requests)
        return requests, requests + tokens // _QUERIES

    def plan(self, layout: BatchLayout, staging: Staging) -> Plan:
        shape, rows, starts, counts = layout.shape, layout.rows, layout.starts, layout.counts
        tokens, heads = counts.cumsum() - counts, self.spec.num_kv_heads
        if shape.verifying:
            token, row, position, count = plan_q_tiles(
                tokens, rows, starts, counts, self._draft_tokens
            ).T
        else:
            single = slice(None) if shape.decode_only else counts == 1
            token, row, position = tokens[single], rows[single], starts[single]
        skipped = self.spec.first_visible(position) // _PAGE
        if shape.verifying and self._draft_tokens > 1:
            token, position = token + (count << 16), position + count
        elif self._invariant:
            position = position + 1
        pages = np.maximum(-(-position // _PAGE) - skipped, 1, dtype=np.int32)
        if self._invariant:  # The longest go first, since no other block can help with one.
            order = np.argsort(-pages)
            token, row, position, pages = token[order], row[order], position[order], pages[order]
        requests = token, row, position, (pages.cumsum() - pages) * heads
        max_requests, max_q_tiles = self._capacity(shape.tokens)
        waves = 1 + len(_LATER_PAGES) if shape.tokens >= 16 else 1  # Even an idle block takes time.
        wave, least = self._wave, _MIN_PAGES
        if shape.tokens == 1:  # A chain has the other half of each SM.
            wave, least = self.tuning.sms, _MIN_PAGES_ALONE
        bounds = _shared_pages(
            pages.tobytes(), heads, wave, waves, None if self._invariant else least
        )
        staged = staging.ints(np.stack(requests, 1), 4 * max_requests)
        plan = Plan(layout, staged, staging.ints(bounds))
        if shape.decode_only or shape.verifying:
            return plan
        many = counts > 1
        q_tiles = plan_q_tiles(tokens[many], rows[many], starts[many], counts[many], _QUERIES)
        return plan._replace(
            q_tiles=staging.ints(q_tiles, 4 * max_q_tiles),
            q_tile_count=staging.ints(np.array([len(q_tiles)])),
        )

    def _page_map(self, cache: Tensor) -> bytes:
        return tensor_map(cache.view(-1, _PAGE, self.spec.head_dim), _PAGE)

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan) -> Tensor:
        spec, layout, qkv = self.spec, plan.layout, qkv.contiguous()
        table, decode_only = layout.device_table, layout.shape.decode_only
        out = qkv.new_empty(len(qkv), spec.num_heads * spec.head_dim)
        pages = self._page_map(cache)
        if self._invariant or not decode_only:
            store_step(spec, self.tuning, qkv, weights, cache, layout)
        decode = (
            self._verify_kernel if layout.shape.verifying else self._decode_kernels[decode_only]
        )
        decode.launch(
            (len(plan.bounds) // 2 - 1, 1, 1),
            threads=160,
            shared=self._decode_bytes,
            maps=[pages],
            tensors=[
                qkv,
                cache,
                weights.rope,
                weights.q_norm,
                weights.k_norm,
                weights.cache_scales,
                weights.sinks,
                weights.rope_rows,
                layout.slots,
                table,
                plan.requests,
                plan.bounds,
                self._partials,
                self._merges,
                out,
            ],
            ints=[table.shape[1]],
        )
        if plan.q_tiles is not None:
            self._prefill_kernel.launch(
                (self.tuning.sms, 1, 1),
                threads=384,
                shared=prefill_bytes(spec.head_dim),
                maps=[tensor_map(qkv, _QUERIES), pages],
                tensors=[
                    weights.cache_scales,
                    weights.sinks,
                    table,
                    plan.q_tiles,
                    plan.q_tile_count,
                    self._jobs,
                    out,
                ],
                ints=[table.shape[1]],
            )
        return out


class InvariantAttention(HopperAttention):
    """The same bits in any step. With no split-KV, it is slow on a few long requests."""

    options = ("sinks", "chunked", "value_norm")
    _invariant = True

    def _page_map(self, cache: Tensor) -> bytes:
        row_bytes = self.spec.head_dim * cache.itemsize
        return sliding_map(cache.data_ptr(), cache.nbytes // row_bytes, row_bytes, _PAGE)
