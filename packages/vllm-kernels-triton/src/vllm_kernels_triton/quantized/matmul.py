"""Quantized matmuls on many tokens. Weights are the left operand, unpacked in registers."""

import triton
import triton.language as tl

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import arrives_last, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.quantized.tiles import STEP, load_scales, load_stored, load_tile


@triton.jit
def _tile_rows(
    tile: tl.tensor, outputs: tl.tensor, ROWS: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """If GATED, they are by turns the gate projection's and the up projection's."""
    rows = tl.minimum(tile * ROWS + tl.arange(0, ROWS), outputs * (1 + GATED) - 1)
    if GATED:
        rows = rows // 2 + rows % 2 * outputs
    return rows.to(tl.int64)[:, None]


@triton.jit
def _mainloop(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale_pitch: tl.int32,
    w: tl.tuple,
    rows: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    inputs: tl.tensor,
    FMT: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, tokens], over the steps from `first` to `end`."""
    steps, columns = tl.cdiv(inputs, STEP), tl.arange(0, STEP)[None, :]
    lines = x + tokens.to(tl.int64)[:, None] * inputs + columns
    sum_type: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((rows.shape[0], tokens.shape[0]), tl.float32 if FMT.group else sum_type)
    # Loads this narrow aren't fetched ahead by the compiler, so the loop does that itself.
    scales, offsets = load_scales(w, rows, first, steps, FMT)
    for step in range(first, end):
        later_scales, later_offsets = load_scales(
            w, rows, tl.minimum(step + 1, steps - 1), steps, FMT
        )
        right = tl.load(lines + step * STEP, columns < inputs - step * STEP, other=0.0).T
        if not FMT.w8a8:
            left = load_tile(w, rows, step, steps, scales, offsets, FMT, x.dtype.element_ty)
            total = tl.dot(left, right, total)
        elif FMT.group:
            left = load_stored(w, rows, step * STEP, steps * STEP, FMT, STEP)
            factors = tl.load(x_scales + step * scale_pitch + tokens)[None, :]
            total += tl.dot(left, right, out_dtype=sum_type) * (scales * factors)
        else:
            left = load_stored(w, rows, step * STEP, steps * STEP, FMT, STEP)
            total = tl.dot(left, right, total, out_dtype=sum_type)
        scales, offsets = later_scales, later_offsets
    if FMT.w8a8 and not FMT.group:
        total = total * scales * tl.load(x_scales + tokens)[None, :]
    if FMT.element == "e2m1":
        total *= tl.load(w[5] + rows)
    return total


@triton.jit
def _epilogue(
    total: tl.tensor,
    out: tl.tensor,
    lines: tl.tensor,
    present: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    if GATED:
        gate, up = total.T.reshape(total.shape[1], total.shape[0] // 2, 2).split()
        result = activate(gate, ACTIVATION) * multiplier(up, ACTIVATION)
    else:
        result = activate(total.T, ACTIVATION)
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    places = out + lines.to(tl.int64)[:, None] * outputs + columns
    tl.store(places, result, present[:, None] & (columns < outputs))


@triton.jit(do_not_specialize=["scale_pitch", "count"])
def quantized_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale_pitch: tl.int32,
    w: tl.tuple,
    bias: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    count: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    FMT: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is (tiles, split-K). A tile's last split adds up all, in order."""
    pdl_launch_dependents(PDL)
    token_tiles, split, splits = tl.cdiv(count, TOKENS), tl.program_id(1), tl.num_programs(1)
    row_tiles, steps = tl.cdiv(outputs * (1 + GATED), ROWS), tl.cdiv(inputs, STEP)
    token_tile, tile = tl.swizzle2d(
        tl.program_id(0) // row_tiles, tl.program_id(0) % row_tiles, token_tiles, row_tiles, 8
    )
    rows, tokens = (
        _tile_rows(tile, outputs, ROWS, GATED),
        token_tile * TOKENS + tl.arange(0, TOKENS),
    )
    first, end = steps * split // splits, steps * (split + 1) // splits
    pdl_wait(PDL)
    total = _mainloop(
        x, x_scales, scale_pitch, w, rows, tl.minimum(tokens, count - 1), first, end, inputs, FMT
    )
    if splits > 1:
        cells = tl.arange(0, ROWS)[:, None] * TOKENS + tl.arange(0, TOKENS)[None, :]
        parts = partials + tl.program_id(0) * splits * (ROWS * TOKENS)
        tl.store(parts + split * (ROWS * TOKENS) + cells, total)
        if not arrives_last(counters + tl.program_id(0), splits):
            return
        total = tl.zeros_like(total)
        for other in tl.range(splits, num_stages=1):
            total += tl.load(parts + other * (ROWS * TOKENS) + cells, cache_modifier=".cg")
    if bias is not None:
        total += tl.load(bias + rows)
    _epilogue(total, out, tokens, tokens < count, tile, outputs, ACTIVATION, GATED)


@triton.jit(do_not_specialize=["scale_pitch", "count"])
def quantized_grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    scale_pitch: tl.int32,
    w: tl.tuple,
    bias: tl.tensor,
    lists: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    inputs: tl.int32,
    outputs: tl.int32,
    FMT: tl.constexpr,
    ROWS: tl.constexpr,
    PAIRS: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    SPREAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes ROWS of one expert, for the pairs that `list_pairs` gave it.

    The grid is (tiles, experts). If SPREAD, an axis between them shares out each expert's pairs.
    """
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    tile, expert, first, stride = tl.program_id(0), tl.program_id(1), 0, PAIRS
    if SPREAD:
        expert, first = tl.program_id(2), tl.program_id(1) * PAIRS
        stride = tl.num_programs(1) * PAIRS
    rows = _tile_rows(tile, outputs, ROWS, GATED) + expert.to(tl.int64) * outputs * (1 + GATED)
    own = tl.load(counts + expert)
    for done in range(first, own, stride):
        listed = done + tl.arange(0, PAIRS)
        pairs = tl.load(lists + expert * count + tl.minimum(listed, own - 1))
        steps = tl.cdiv(inputs, STEP)
        total = _mainloop(
            x, x_scales, scale_pitch, w, rows, pairs // SHARING, 0, steps, inputs, FMT
        )
        if bias is not None:
            total += tl.load(bias + rows)
        _epilogue(total, out, pairs, listed < own, tile, outputs, ACTIVATION, GATED)
