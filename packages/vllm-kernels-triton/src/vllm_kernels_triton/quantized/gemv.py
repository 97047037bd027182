"""Quantized GEMV: on one token, or on each of a few pairs of a token and an expert."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.quantized.layout import Packed, WeightFormat
from vllm_kernels_triton.quantized.levels import look_up
from vllm_kernels_triton.quantized.tiles import STEP, load_stored, stored_values
from vllm_kernels_triton.tuning import Tuning

# A field, masked where it lies, reads as a float32 of 2 ** -149 times its integer. That needs no
# shift and no conversion. The inputs are made this much larger, to keep the products normal.
_BOOST = tl.constexpr(100)


@triton.jit
def _load_words(
    starts: tl.tensor,
    slots: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """A unit has four slots. With an axis for each, the compiler would deal the rows to threads."""
    units = slots // 4
    places = starts + (units * (SPAN * BITS) // 128 * 4 + slots % 4)
    words = tl.load(places, units * SPAN < INPUTS, other=0, eviction_policy="evict_first")
    if SPAN * BITS < 128:  # Threads share a chunk.
        words >>= units * (SPAN // 8 * BITS) % 16
    return words


@triton.jit
def _field_times(
    words: tl.tensor, x: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr, SHIFT: tl.constexpr
) -> tl.tensor:
    """The field at bit PLACE, times 2 ** SHIFT and `x`."""
    place: tl.constexpr = PLACE - 8 if PLACE + BITS > 24 else PLACE  # Clear of the exponent.
    field = (words >> (PLACE - place) & (2**BITS - 1 << place)).to(tl.float32, bitcast=True)
    return field * (x * 2.0 ** (_BOOST + SHIFT - place))


@triton.jit
def _sum_fields(
    low: tl.tensor,
    high: tl.tensor,
    x: tl.tensor,
    slots: tl.tensor,
    INPUTS: tl.constexpr,
    SPAN: tl.constexpr,
    FMT: tl.constexpr,
) -> tl.tuple:
    """For each unit of SPAN inputs, the sums of `value * x` and of `x`."""
    units = slots // 4
    pairs_of = x.to(tl.pointer_type(tl.int32)) + (units * (SPAN // 2) + slots % 4)
    products, total = tl.zeros(low.shape, tl.float32), tl.zeros(pairs_of.shape, tl.float32)
    if FMT.levels:  # Each half of a word becomes a word of bytes.
        low, high = look_up(low, FMT), look_up(low >> 16, FMT)
    for field in tl.static_range(SPAN // 8):
        pairs = tl.load(pairs_of + 4 * field, units * SPAN + 8 * field < INPUTS, other=0)
        for half in tl.static_range(2):
            inputs = (pairs >> 16 * half).to(tl.int16).to(x.dtype.element_ty, bitcast=True)
            inputs = inputs.to(tl.float32)
            total += inputs
            if FMT.levels:
                products += _field_times(high if half else low, inputs, 8 * field, 8, 0)
            else:
                products += _field_times(low, inputs, 16 * half + field * FMT.low, FMT.low, 0)
            if FMT.high:
                products += _field_times(
                    high, inputs, 16 * half + field * FMT.high, FMT.high, FMT.low
                )
    total = tl.sum(total.reshape(1, slots.shape[1] // 4, 4), 2)
    products = tl.sum(products.reshape(low.shape[0], slots.shape[1] // 4, 4), 2)
    products *= 2.0 ** (149 - _BOOST)
    return products - 2 ** (FMT.bits - 1) * total, total


@triton.jit
def _quantized_gemv(
    x: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FMT: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A thread takes a unit of SPAN inputs in each of ROWS rows. If GATED, they come by turns."""
    pdl_launch_dependents(PDL)
    own = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS * (1 + GATED) - 1)
    if GATED:
        own = own // 2 + own % 2 * OUTPUTS
    rows = own.to(tl.int64)[:, None]
    if ids is not None:
        pdl_wait(PDL)
        pair = tl.program_id(1)
        rows += tl.maximum(tl.load(ids + pair), 0).to(tl.int64) * (OUTPUTS * (1 + GATED))
        x, out = x + pair // SHARING * INPUTS, out + pair * OUTPUTS

    # The weights stream in while the kernels before this one finish.
    padded: tl.constexpr = (INPUTS + STEP - 1) // STEP * STEP
    if FMT.element == "fields":
        slots = tl.arange(0, WIDTH // SPAN * 4)[None, :]
        starts = w[0] + rows * (padded // 32 * (FMT.low + FMT.high))
        low = _load_words(starts, slots, INPUTS, FMT.low, SPAN)
        high = low
        if FMT.high:
            high = _load_words(starts + padded // 32 * FMT.low, slots, INPUTS, FMT.high, SPAN)
    else:
        stored = load_stored(w, rows, 0, padded, FMT, WIDTH)
    places = rows
    if FMT.group:
        groups: tl.constexpr = (padded + FMT.group - 1) // FMT.group
        units = tl.arange(0, WIDTH // SPAN)[None, :]
        places = rows * groups + tl.minimum(units * SPAN // FMT.group, groups - 1)
    scales = tl.load(w[1] + places)
    if FMT.offsets:
        offsets = tl.load(w[2] + places)

    pdl_wait(PDL)
    if FMT.element == "fields":
        sums, total = _sum_fields(low, high, x, slots, INPUTS, SPAN, FMT)
        values = tl.sum(sums * scales + total * offsets if FMT.offsets else sums * scales, 1)
    else:
        columns = tl.arange(0, WIDTH)[None, :]
        vector = tl.load(x + columns, columns < INPUTS, other=0).to(tl.float32)
        sums = stored_values(w, rows, stored, FMT) * vector
        if FMT.group:
            values = tl.sum(tl.sum(sums.reshape(ROWS, WIDTH // SPAN, SPAN), 2) * scales, 1)
        else:
            values = tl.sum(sums, 1) * scales.reshape(ROWS)
    if bias is not None:
        values += tl.load(bias + (own if ids is None else rows.reshape(ROWS)))
    if GATED:
        gate, up = values.reshape(ROWS // 2, 2).split()
        values = activate(gate, ACTIVATION) * multiplier(up, ACTIVATION)
    else:
        values = activate(values, ACTIVATION)
    outputs = tl.program_id(0) * values.shape[0] + tl.arange(0, values.shape[0])
    tl.store(out + outputs, values, outputs < OUTPUTS)


def quantized_gemv(
    x: Tensor,
    fmt: WeightFormat,
    packed: Packed,
    bias: Tensor | None,
    ids: Tensor | None,
    out: Tensor,
    activation: str,
    gated: bool,
    tuning: Tuning,
) -> Tensor:
    """Given `ids`, each row of `out` is for one of them, and `x`'s rows are shared evenly."""
    (pairs, outputs), inputs = out.shape, x.shape[1]
    width = max(STEP.value, triton.next_power_of_2(inputs))
    widest = {"fields": min(32, 128 // max(fmt.low, 1)), "codes": 8}.get(fmt.element, 16)
    span = min(widest, fmt.group or widest)
    warps = min(tuning.quantized_gemv_warps, max(1, width // (32 * span)))
    # A unit of a row takes four registers, and a thread needs many rows to pay for its inputs.
    each_row = (
        max(1, width // (32 * warps * span))
        * (1 + bool(fmt.high or fmt.levels))
        * max(1, fmt.books)
    )
    rows = max(2, tuning.quantized_gemv_units // each_row)
    _quantized_gemv[triton.cdiv(outputs * (1 + gated), rows), pairs](
        x,
        tuple(packed),
        bias,
        ids,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        FMT=fmt,
        ROWS=rows,
        WIDTH=width,
        SPAN=span,
        SHARING=pairs // len(x),
        ACTIVATION=activation,
        GATED=gated,
        num_warps=warps,
        **tuning.launch,
    )
    return out
