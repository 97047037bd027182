"""The exact top-k of each row of scores, with no sort.

A score and its place make one integer *rank*, so that no two are equal. One program takes a row,
in tiles of `LANES` scores:

1. Each lane keeps its highest rank. The k-th highest of those is a bound that at least k ranks
   reach, and seldom many more. If more than `LANES` do, bisection over the row raises it.
2. Those that reach it are packed into one tile.
3. Bisection in registers finds the bound that just k of that tile reach.
"""

import triton
import triton.language as tl

from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.sparse.pages import seen_tokens

_PLACE_BITS = tl.constexpr(30)
_LAST = tl.constexpr(2**30 - 1)
_STAGES = tl.constexpr(3)


@triton.jit
def _ranks(scores: tl.tensor, first: tl.tensor, count: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Of a tile. They are -1 past the row's end, which is padded to whole tiles."""
    places = first + tl.arange(0, LANES)
    bits = tl.load(scores + places).to(tl.int32, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits).to(tl.int64) + 0x7FFFFFFF
    return tl.where(places < count, ordered << _PLACE_BITS | (~places & _LAST), -1)


@triton.jit
def _bound(ranks: tl.tensor, least: tl.constexpr, most: tl.constexpr) -> tl.tensor:
    """One that from `least` to `most` of a tile reach. It must have that many."""
    high = tl.max(ranks) + 1
    low, reached = tl.zeros_like(high), tl.sum((ranks >= 0).to(tl.int32))
    while reached > most:
        middle = low + (high - low >> 1)
        above = tl.sum((ranks >= middle).to(tl.int32))
        enough = above >= least
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
        reached = tl.where(enough, above, reached)
    return low


@triton.jit
def _reaching(
    scores: tl.tensor, count: tl.tensor, bound: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    """How many of each lane's ranks do."""
    hits = tl.zeros([LANES], tl.int32)
    for first in tl.range(0, count, LANES, num_stages=_STAGES):
        hits += (_ranks(scores, first, count, LANES) >= bound).to(tl.int32)
    return hits


@triton.jit
def _candidates(
    scores: tl.tensor, count: tl.tensor, room: tl.tensor, TOP_K: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """A tile that has the best `TOP_K` ranks of a longer row."""
    peaks = tl.full([LANES], -1, tl.int64)
    for first in tl.range(0, count, LANES, num_stages=_STAGES):
        peaks = tl.maximum(peaks, _ranks(scores, first, count, LANES))
    low, high = _bound(peaks, TOP_K, TOP_K + TOP_K // 16), tl.max(peaks) + 1
    hits = _reaching(scores, count, low, LANES)
    total = tl.sum(hits)
    while total > LANES:
        middle = low + (high - low >> 1)
        fewer = _reaching(scores, count, middle, LANES)
        enough = tl.sum(fewer) >= TOP_K
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle)
        hits = tl.where(enough, fewer, hits)
        total = tl.sum(hits)
    places = tl.cumsum(hits) - hits
    for first in tl.range(0, count, LANES, num_stages=_STAGES):
        ranks = _ranks(scores, first, count, LANES)
        tl.store(room + places, ranks, ranks >= low)
        places += (ranks >= low).to(tl.int32)
    tl.debug_barrier()
    lanes = tl.arange(0, LANES)
    return tl.load(room + lanes, lanes < total, other=-1)


@triton.jit(do_not_specialize=["first_token"])
def choose_entries(
    scores: tl.tensor,
    room: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    out: tl.tensor,
    first_token: tl.int32,
    PITCH: tl.constexpr,
    RATIO: tl.constexpr,
    TOP_K: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`scores` and `room`, which is int64 [tokens, LANES], start at `first_token`."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    line, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    count = seen_tokens(positions, slots, first_token + line) // RATIO
    scores += line * PITCH
    out += (first_token + line) * TOP_K
    if count <= TOP_K:
        tl.store(out + lanes, tl.where(lanes < count, lanes, -1), lanes < TOP_K)
    else:
        if count <= LANES:
            ranks = _ranks(scores, 0, count, LANES)
        else:
            ranks = _candidates(scores, count, room + line * LANES, TOP_K, LANES)
        best = ranks >= _bound(ranks, TOP_K, TOP_K)
        tl.store(out + tl.cumsum(best.to(tl.int32)) - 1, ~ranks.to(tl.int32) & _LAST, best)
