"""Finding, writing and pooling the entries of `Pages`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import Pages, PoolOp, StoreOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for

_POOLED = 4096  # Numbers that one program pools.


@triton.jit
def seen_tokens(positions: tl.tensor, slots: tl.tensor, token: tl.tensor) -> tl.tensor:
    """As `Pages.lengths`."""
    return tl.where(tl.load(slots + token) >= 0, tl.load(positions + token) + 1, 0)


@triton.jit
def entry_numbers(
    blocks: tl.tensor, entries: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr, RATIO: tl.constexpr
) -> tl.tensor:
    """Where a request's `entries` are, among all of the cache's. `blocks` is its table."""
    last = entries * RATIO + (RATIO - 1)
    block = tl.load(blocks + last // BLOCK, live, other=0).to(tl.int64)
    return block * ((BLOCK + RATIO - 1) // RATIO) + last % BLOCK // RATIO


@triton.jit
def _copy(
    source: tl.tensor,
    target: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    features = tl.arange(0, WIDTH)
    x = tl.load(source + features, features < SIZE)
    if LIMIT > 0:
        x = tl.clamp(x.to(tl.float32), -LIMIT, LIMIT)
    tl.store(target + features, x.to(target.dtype.element_ty), features < SIZE)


@triton.jit
def _store_entries(
    x: tl.tensor,
    more: tl.tensor,
    cache: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    X_STRIDE: tl.constexpr,
    MORE_STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    LIMIT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if (slot >= 0) & ((tl.load(positions + token) + 1) % RATIO == 0):
        number = slot // BLOCK * ((BLOCK + RATIO - 1) // RATIO) + slot % BLOCK // RATIO
        entry = cache + number * SIZE
        _copy(x + token * X_STRIDE, entry, FIRST, WIDTH, LIMIT)
        if more is not None:
            _copy(more + token * MORE_STRIDE, entry + FIRST, SIZE - FIRST, WIDTH, LIMIT)


class TritonStore(TritonOp, StoreOp):
    capturable = True

    def __call__(self, pages: Pages, x: Tensor, more: Tensor | None = None) -> None:
        cache, first = pages.cache, x.shape[1]
        width = triton.next_power_of_2(max(first, cache.shape[2] - first))
        _store_entries[(len(x),)](
            x,
            more,
            cache,
            pages.positions,
            pages.slots,
            X_STRIDE=x.stride(0),
            MORE_STRIDE=0 if more is None else more.stride(0),
            FIRST=first,
            SIZE=cache.shape[2],
            WIDTH=width,
            BLOCK=pages.block_size,
            RATIO=pages.ratio,
            LIMIT=torch.finfo(cache.dtype).max if cache.itemsize == 1 else 0,
            num_warps=warps_for(width, per_thread=16),
            **self.tuning.launch,
        )


@triton.jit
def _pool_entries(
    cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    DIM: tl.constexpr,
    RATIO: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is tokens, `WIDTH` features."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    length, result = seen_tokens(positions, slots, token), tl.zeros([WIDTH], tl.float32)
    if (length > 0) & (length % RATIO == 0):
        members = tl.arange(0, MEMBERS)[:, None]
        times = length - GROUPS * RATIO + members
        live = (times >= 0) & (times < length)
        blocks = table + tl.load(rows + token).to(tl.int64) * TABLE_WIDTH
        columns, mask = members // RATIO * DIM + features[None, :], live & (features < DIM)[None, :]
        places = cache + entry_numbers(blocks, times, live, BLOCK, 1) * SIZE + columns
        values = tl.load(places, mask, other=0).to(tl.float32)
        if bias is None:
            result = tl.sum(values, 0) / RATIO
        else:
            logits = tl.load(places + GROUPS * DIM, mask, other=0).to(tl.float32)
            logits += tl.load(bias + members % RATIO * (GROUPS * DIM) + columns, mask, other=0)
            logits = tl.where(live, logits, float("-inf"))
            weights = tl.exp(logits - tl.max(logits, 0)[None, :])
            result = tl.sum(values * weights, 0) / tl.sum(weights, 0)
    tl.store(out + token * DIM + features, result, features < DIM)


class TritonPool(TritonOp, PoolOp):
    capturable = True

    def __call__(self, pages: Pages, bias: Tensor | None) -> Tensor:
        out = pages.cache.new_empty(len(pages.rows), self.dim, dtype=self.dtype)
        members = triton.next_power_of_2(self.ratio * (1 + self.overlap))
        width = min(triton.next_power_of_2(self.dim), max(8, _POOLED // members))
        _pool_entries[len(out), triton.cdiv(self.dim, width)](
            *pages[:5],
            bias,
            out,
            TABLE_WIDTH=pages.table.shape[1],
            BLOCK=pages.block_size,
            SIZE=pages.cache.shape[2],
            DIM=self.dim,
            RATIO=self.ratio,
            GROUPS=1 + self.overlap,
            MEMBERS=members,
            WIDTH=width,
            **self.tuning.launch,
        )
        return out
