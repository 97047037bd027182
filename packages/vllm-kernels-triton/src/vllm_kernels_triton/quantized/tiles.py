"""From packed weights to tiles of numbers. `w` is a `Packed`, and `rows` is int64 [n, 1]."""

import triton
import triton.language as tl

from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.quantized import layout
from vllm_kernels_triton.quantized.e2m1 import decode_step, load_step_scales
from vllm_kernels_triton.quantized.levels import look_up

STEP = tl.constexpr(layout.STEP)


@triton.jit
def load_scales(
    w: tl.tuple, rows: tl.tensor, step: tl.tensor, steps: tl.tensor, FMT: tl.constexpr
) -> tl.tuple:
    """A step's scales and offsets, [n, its groups]. FP4's are left to `load_tile`."""
    places = rows
    if FMT.group and FMT.element != "e2m1":
        groups = step * STEP // FMT.group + tl.arange(0, max(1, STEP // FMT.group))[None, :]
        places = rows * tl.cdiv(steps * STEP, FMT.group) + groups
    scales = tl.load(w[1] + places)
    return scales, tl.load(w[2] + places) if FMT.offsets else scales


@triton.jit
def load_tile(
    w: tl.tuple,
    rows: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    FMT: tl.constexpr,
    TYPE: tl.constexpr,
) -> tl.tensor:
    """The weights, [n, STEP]. FP4's lack their global scales."""
    paired: tl.constexpr = FMT.ptx and (TYPE.is_fp16() or FMT.bits < 8)
    if FMT.element == "e2m1":
        own = rows * steps + step
        words = tl.load(w[0] + own * 16 + tl.arange(0, 16)[None, :])
        tile = decode_step(words, load_step_scales(w, own, FMT.group), FMT, TYPE)
    elif FMT.element == "fields" and paired:
        # A small integer, put in the last bits of a large power of two, is added to it.
        power: tl.constexpr = 0x6400 if TYPE.is_fp16() else 0x4300
        tile = _load_fields(w[0], rows, step, steps, FMT, power).to(TYPE, bitcast=True)
        zero = tl.full(tile.shape, power + 2 ** (FMT.bits - 1), tl.int16).to(TYPE, bitcast=True)
        shift = _expand_groups(offsets.to(TYPE)) if FMT.offsets else tl.zeros_like(tile)
        tile = tl.inline_asm_elementwise(
            "{ .reg .b32 v; sub.f16x2 v, $1, $2; fma.rn.f16x2 $0, v, $3, $4; }"
            if TYPE.is_fp16()
            else "{ .reg .b32 v, m; mov.b32 m, 0xBF80BF80; fma.rn.bf16x2 v, $2, m, $1; "
            "fma.rn.bf16x2 $0, v, $3, $4; }",
            "=r,r,r,r,r",
            [tile, zero, _expand_groups(scales.to(TYPE)), shift],
            tile.dtype,
            is_pure=True,
            pack=2,
        )
    else:
        if FMT.element == "fields":
            raised = _load_fields(w[0], rows, step, steps, FMT, 0x6400)
            values = raised.to(tl.float16, bitcast=True) - (1024 + 2 ** (FMT.bits - 1))
        elif FMT.element == "codes":
            values = _sum_books(w, rows, step, steps, FMT)
        else:
            stored = load_stored(w, rows, step * STEP, steps * STEP, FMT, STEP)
            values = stored_values(w, rows, stored, FMT)
        values = values.to(tl.float32) * _expand_groups(scales.to(tl.float32))
        if FMT.offsets:
            values += _expand_groups(offsets.to(tl.float32))
        tile = values.to(TYPE)
    return tile


@triton.jit
def _sum_books(
    w: tl.tuple, rows: tl.tensor, step: tl.tensor, steps: tl.tensor, FMT: tl.constexpr
) -> tl.tensor:
    """A book at a time, since all of a tile's entries at once would fill the shared memory."""
    vectors = (rows * steps + step) * (STEP // 8) + tl.arange(0, STEP // 8)[None, :]
    total = tl.zeros((rows.shape[0], STEP // 8, 8), tl.float32)
    books: tl.constexpr = FMT.books
    for book in tl.static_range(books):
        codes = tl.load(w[0] + vectors * books + book)
        total += _entries(w, rows, book, codes, FMT)
    return total.reshape(rows.shape[0], STEP)


@triton.jit
def _entries(
    w: tl.tuple, rows: tl.tensor, books: tl.tensor, codes: tl.tensor, FMT: tl.constexpr
) -> tl.tensor:
    tables = tl.load(w[4] + rows) * FMT.books + books
    lines = (tables << FMT.bits) + (codes.to(tl.int32) & 2**FMT.bits - 1)
    return tl.load(w[3] + lines[:, :, None] * 8 + tl.arange(0, 8)).to(tl.float32)


@triton.jit
def _expand_groups(each_group: tl.tensor) -> tl.tensor:
    count: tl.constexpr = each_group.shape[0]
    groups: tl.constexpr = each_group.shape[1]
    return each_group[:, :, None].broadcast_to(count, groups, STEP // groups).reshape(count, STEP)


@triton.jit
def _load_fields(
    weight: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    steps: tl.tensor,
    FMT: tl.constexpr,
    POWER: tl.constexpr,
) -> tl.tensor:
    """int16 [n, STEP], each plus POWER."""
    starts = weight + rows * (steps * (4 * (FMT.low + FMT.high)))
    if FMT.levels:
        pairs = _load_level_pairs(starts, step, FMT)
    else:
        pairs = _load_pairs(starts, step, FMT.low)
    if FMT.high:
        pairs |= _load_pairs(starts + steps * (4 * FMT.low), step, FMT.high) << FMT.low
    pairs |= POWER * 0x10001
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).reshape(rows.shape[0], STEP)


@triton.jit
def _load_pairs(starts: tl.tensor, step: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    words = tl.load(starts + step * (4 * BITS) + tl.arange(0, 4 * BITS)[None, :])
    shifts = (tl.arange(0, 16 // BITS) * BITS)[None, None, :, None]
    pairs = words.reshape(starts.shape[0], BITS, 1, 4) >> shifts & (2**BITS - 1) * 0x10001
    return pairs.reshape(starts.shape[0], STEP // 2)


@triton.jit
def _load_level_pairs(starts: tl.tensor, step: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    words = tl.load(starts + step * 16 + tl.arange(0, 16)[None, :])
    words = words.reshape(starts.shape[0], 4, 1, 4)
    shifts = (tl.arange(0, 4) * 8)[None, None, :, None]
    pairs = look_up(words, FMT) >> shifts & 255 | (look_up(words >> 16, FMT) >> shifts & 255) << 16
    return pairs.reshape(starts.shape[0], STEP // 2)


@triton.jit
def load_stored(
    w: tl.tuple,
    rows: tl.tensor,
    start: tl.tensor,
    inputs: tl.tensor,
    FMT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """What any form but fields stores for WIDTH inputs, of rows padded to `inputs`."""
    if FMT.element == "codes":
        start, inputs = start // 8 * FMT.books, inputs // 8 * FMT.books
    count: tl.constexpr = WIDTH // 8 * FMT.books if FMT.element == "codes" else WIDTH
    columns = start + tl.arange(0, count)[None, :]
    if WIDTH == STEP:
        stored = tl.load(w[0] + rows * inputs + columns)
    else:
        places = w[0] + rows * inputs + columns
        stored = tl.load(places, columns < inputs, other=0.0, eviction_policy="evict_first")
    return stored


@triton.jit
def stored_values(w: tl.tuple, rows: tl.tensor, stored: tl.tensor, FMT: tl.constexpr) -> tl.tensor:
    """float32, before scaling."""
    if FMT.element == "codes":
        count: tl.constexpr = stored.shape[0]
        vectors: tl.constexpr = stored.shape[1] // FMT.books
        entries = _entries(w, rows, tl.arange(0, stored.shape[1]) % FMT.books, stored, FMT)
        values = tl.sum(entries.reshape(count, vectors, FMT.books, 8), 2)
        values = values.reshape(count, vectors * 8)
    elif FMT.element == "e4m3 bits":  # As float16, they are 256 times too small.
        halves = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        values = halves.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        values = stored.to(tl.float32)
    return values


@triton.jit(do_not_specialize=["count"])
def dequantize(
    w: tl.tuple,
    index: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    inputs: tl.int32,
    FMT: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The weight's first `count` rows, or those that `index` lists."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    steps = tl.cdiv(inputs, STEP)
    step = tl.program_id(0) % steps
    places = (tl.program_id(0) // steps * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    rows = tl.minimum(places, count - 1)
    if index is not None:
        rows = tl.load(index + rows).to(tl.int64)
    scales, offsets = load_scales(w, rows, step, steps, FMT)
    tile = load_tile(w, rows, step, steps, scales, offsets, FMT, out.dtype.element_ty)
    if FMT.element == "e2m1":
        tile *= tl.load(w[5] + rows)
    columns = step * STEP + tl.arange(0, STEP)[None, :]
    tl.store(out + places * inputs + columns, tile, (places < count) & (columns < inputs))
