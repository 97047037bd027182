"""Grouped GEMM, for many tokens: pairs are listed by expert, and a tile reads its weights once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.tuning import Tuning

_LISTED_TOKENS = tl.constexpr(512)
_NEIGHBOURS = tl.constexpr(8)  # Tiles of pairs that run side by side, to share weights in cache.
_COMBINED_FEATURES = tl.constexpr(1024)


@triton.jit(do_not_specialize=["tokens"])
def _list_pairs(
    ids: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program fills one expert's row of `lists`, [experts, tokens], and its count."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    expert, places, count = tl.program_id(0), tl.arange(0, PLACES)[None, :], 0
    for first in range(0, tokens, _LISTED_TOKENS):
        run = first + tl.arange(0, _LISTED_TOKENS)[:, None]
        pairs = run * TOP_K + places
        chosen = tl.load(ids + pairs, (run < tokens) & (places < TOP_K), other=-1) == expert
        pair = tl.max(tl.where(chosen, pairs, -1), 1)
        found = (pair >= 0).to(tl.int32)
        tl.store(lists + expert * tokens + count + tl.cumsum(found, 0) - 1, pair, pair >= 0)
        count += tl.sum(found)
    tl.store(counts + expert, count)


def list_pairs(ids: Tensor, experts: int, tuning: Tuning) -> tuple[Tensor, Tensor]:
    """Each expert's pairs, [experts, tokens], and how many they are."""
    tokens, top_k = ids.shape
    lists, counts = ids.new_empty(experts, tokens), ids.new_empty(experts)
    places = triton.next_power_of_2(top_k)
    _list_pairs[(experts,)](ids, lists, counts, tokens, top_k, places, **tuning.launch)
    return lists, counts


@triton.jit(do_not_specialize=["tokens"])
def _place_pairs(
    lists: tl.tensor,
    counts: tl.tensor,
    sources: tl.tensor,
    places: tl.tensor,
    tokens: tl.int32,
    TOP_K: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    expert, others = tl.program_id(0), tl.arange(0, EXPERTS_WIDTH)
    earlier = tl.load(counts + others, others < expert, other=0)
    start, count = tl.sum(tl.cdiv(earlier, ALIGNMENT)) * ALIGNMENT, tl.load(counts + expert)
    for first in range(0, count, _LISTED_TOKENS):
        run = first + tl.arange(0, _LISTED_TOKENS)
        pairs = tl.load(lists + expert * tokens + run, run < count)
        tl.store(sources + start + run, pairs // TOP_K, run < count)
        tl.store(places + pairs, start + run, run < count)


def sort_pairs(
    ids: Tensor, experts: int, alignment: int, tuning: Tuning
) -> tuple[Tensor, Tensor, Tensor]:
    """Puts pairs in lines by expert, each expert's from a multiple of `alignment`.

    Returns each expert's count, each line's token, and each pair's line.
    """
    (tokens, top_k), width = ids.shape, triton.next_power_of_2(experts)
    lists, counts = list_pairs(ids, experts, tuning)
    sources, places = ids.new_empty(ids.numel() + experts * alignment), torch.empty_like(ids)
    _place_pairs[(experts,)](
        lists, counts, sources, places, tokens, top_k, width, alignment, **tuning.launch
    )
    return counts, sources, places


@triton.jit(do_not_specialize=["tokens"])
def grouped_gemm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    EXPERTS: tl.constexpr,
    EXPERTS_WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PAIRS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`out` has a row for each pair, and `x` one for each `SHARING` pairs.

    A program takes `PAIRS` pairs of one expert, and `ROWS` rows of its weights. The grid is for
    the most tiles that any routing could need.
    """
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    height: tl.constexpr = OUTPUTS * (1 + GATED)
    row_tiles: tl.constexpr = (height + ROWS - 1) // ROWS
    experts = tl.arange(0, EXPERTS_WIDTH)
    needed = tl.cdiv(tl.load(counts + experts, experts < EXPERTS, other=0), PAIRS) * row_tiles
    earlier = tl.cumsum(needed, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    own, count = tl.program_id(0) - tl.sum(tl.where(earlier, needed, 0)), tl.load(counts + expert)
    pair_tile, row_tile = tl.swizzle2d(
        own // row_tiles, own % row_tiles, tl.cdiv(count, PAIRS), row_tiles, _NEIGHBOURS
    )
    listed = pair_tile * PAIRS + tl.arange(0, PAIRS)
    present = (listed < count)[:, None]
    pairs = tl.load(lists + expert * tokens + listed, listed < count, other=0)[:, None]

    # If gated, a tile's rows are by turns the gate projection's and the up projection's.
    rows, k = row_tile * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_K)[None, :]
    rows = tl.minimum(rows, height - 1)
    if GATED:
        rows = rows // 2 + rows % 2 * OUTPUTS
    left = x + (pairs // SHARING).to(tl.int64) * INPUTS + k
    right = weight + (expert.to(tl.int64) * height + rows[:, None]) * INPUTS + k
    # Tensor cores want at least 64 rows on the left, so few pairs go on the right.
    swap: tl.constexpr = PAIRS < 64
    total = tl.zeros((ROWS, PAIRS) if swap else (PAIRS, ROWS), tl.float32)
    for done in range(0, INPUTS, BLOCK_K):
        if INPUTS % BLOCK_K == 0:
            inputs, weights = tl.load(left + done, present, other=0), tl.load(right + done)
        else:
            inputs = tl.load(left + done, present & (k + done < INPUTS), other=0)
            weights = tl.load(right + done, k + done < INPUTS, other=0)
        if swap:
            total = tl.dot(weights, inputs.T, total, input_precision="ieee")
        else:
            total = tl.dot(inputs, weights.T, total, input_precision="ieee")
    if swap:
        total = total.T
    if bias is not None:
        total += tl.load(bias + expert * height + rows)[None, :]
    if GATED:
        gate, up = total.reshape(PAIRS, ROWS // 2, 2).split()
        total = activate(gate, ACTIVATION) * multiplier(up, ACTIVATION)
    else:
        total = activate(total, ACTIVATION)
    columns = row_tile * total.shape[1] + tl.arange(0, total.shape[1])[None, :]
    tl.store(out + pairs.to(tl.int64) * OUTPUTS + columns, total, present & (columns < OUTPUTS))


@triton.jit
def _combine_pairs(
    results: tl.tensor,
    places: tl.tensor,
    ids: tl.tensor,
    topk_weights: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COMBINED_FEATURES + tl.arange(0, _COMBINED_FEATURES)
    total = tl.zeros([_COMBINED_FEATURES], tl.float32)
    if addend is not None:
        total += tl.load(addend + token * SIZE + columns, columns < SIZE)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        chosen = tl.load(ids + pair) >= 0
        line = pair if places is None else tl.load(places + pair, chosen, other=0).to(tl.int64)
        result = tl.load(results + line * SIZE + columns, columns < SIZE)
        total += tl.where(chosen, result * tl.load(topk_weights + pair), 0)
    tl.store(out + token * SIZE + columns, total, columns < SIZE)


def combine(
    results: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    addend: Tensor | None,
    tuning: Tuning,
    places: Tensor | None = None,
) -> Tensor:
    """Each token's weighted sum. `results` is in the pairs' order, unless they have `places`."""
    (tokens, top_k), size = ids.shape, results.shape[1]
    out, addend = results.new_empty(tokens, size), None if addend is None else addend.contiguous()
    _combine_pairs[tokens, triton.cdiv(size, _COMBINED_FEATURES.value)](
        results, places, ids, topk_weights.contiguous(), addend, out, size, top_k, **tuning.launch
    )
    return out
