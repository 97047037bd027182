"""FP4 GEMV: on one token, or on each of a few pairs of a token and an expert.

Decoded for tensor cores, FP4 takes half the instructions that it would in float32. So a program
makes one short matmul, whose weights it holds in registers. Its tile has a *line* for each output,
pair and split of the inputs, and the other operand a column for each pair and split. A line's own
column has its sum.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.quantized.e2m1 import STEP, decode_step, load_step_scales
from vllm_kernels_triton.quantized.layout import Packed, WeightFormat
from vllm_kernels_triton.tuning import Tuning

_LINES = tl.constexpr(64)
_MOST_STEPS = 8  # Of a line. Each takes ten or twelve registers.
_MOST_COLUMNS = 16  # With more, the inputs are more to read than the weights.


@triton.jit
def _experts_at(ids: tl.tensor, places: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """`ids[places]`, or -1. It is made of scalars, which cost nothing in any layout."""
    experts = tl.full(places.shape, -1, tl.int32)
    for place in tl.static_range(TOP_K):
        experts = tl.where(places == place, 0 if ids is None else tl.load(ids + place), experts)
    return experts


@triton.jit
def _locate(
    lines: tl.tensor,
    ids: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tuple:
    """Each line's row of all experts' weights, and whether it has an expert."""
    height: tl.constexpr = OUTPUTS * (1 + GATED)
    rows = tl.minimum((tl.program_id(0) * _LINES + lines) // (PLACES * SPLITS), height - 1)
    if GATED:
        rows = rows // 2 + rows % 2 * OUTPUTS
    experts = _experts_at(ids, lines // SPLITS % PLACES, TOP_K)
    return (tl.maximum(experts, 0) * height + rows).to(tl.int64), experts >= 0


@triton.jit
def _e2m1_gemv(
    x: tl.tensor,
    w: tl.tuple,
    bias: tl.tensor,
    ids: tl.tensor,
    topk_weights: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FMT: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    SPLITS: tl.constexpr,
    SHARING: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program adds up TOP_K pairs. Splits take steps by turns, as gates and ups take rows."""
    if ids is not None and topk_weights is None:
        pdl_wait(PDL)  # First, so that the kernel which combines may read `ids` as it starts.
    pdl_launch_dependents(PDL)
    steps: tl.constexpr = (INPUTS + STEP - 1) // STEP
    first, lines = tl.program_id(1) * TOP_K, tl.arange(0, _LINES)[:, None]
    if ids is not None:
        ids += first
    rows, chosen = _locate(lines, ids, OUTPUTS, GATED, TOP_K, PLACES, SPLITS)

    # Warps load eight lines by turns, and multiply sixteen in a row. In this order none is moved.
    dealt = lines % 32 // 8 * 16 + lines // 32 * 8 + lines % 8
    starts, wanted = _locate(dealt, ids, OUTPUTS, GATED, TOP_K, PLACES, SPLITS)
    starts = w[0] + (starts * steps + dealt % SPLITS) * 16 + tl.arange(0, 16)[None, :]

    # The weights stream in while the kernels before this one finish.
    words: tl.tuple = ()
    scales: tl.tuple = ()
    for done in tl.static_range(0, steps, SPLITS):
        present = wanted & (dealt % SPLITS < steps - done)
        loaded = tl.load(starts + done * 16, present, other=0, eviction_policy="evict_first")
        words += (loaded.reshape(2, 4, 8, 16).permute(1, 0, 2, 3).reshape(_LINES, 16),)
        own = tl.minimum(done + lines % SPLITS, steps - 1)
        scales += (load_step_scales(w, rows * steps + own, FMT.group),)
    factors = tl.load(w[5] + rows)
    shifts = 0.0 if bias is None else tl.load(bias + rows, lines % SPLITS == 0, other=0)
    if topk_weights is not None:
        weights = tl.load(topk_weights + first + lines // SPLITS % PLACES, chosen, other=0)

    pdl_wait(PDL)
    width: tl.constexpr = PLACES * SPLITS
    columns = tl.arange(0, max(8, width))[:, None]
    features = columns % SPLITS * STEP + tl.arange(0, STEP)[None, :]
    inputs = x + (first + columns // SPLITS) // SHARING * INPUTS + features
    left = tl.where(_experts_at(ids, columns // SPLITS, TOP_K) >= 0, INPUTS, 0)
    total = tl.zeros((_LINES, columns.shape[0]), tl.float32)
    later = tl.load(inputs, features < left, other=0)
    for i in tl.static_range(len(words)):
        vectors = later
        if i + 1 < len(words):
            ahead = (i + 1) * SPLITS * STEP
            later = tl.load(inputs + ahead, features < left - ahead, other=0)
        total = tl.dot(decode_step(words[i], scales[i], FMT, x.dtype.element_ty), vectors.T, total)

    sums = tl.sum(tl.where(lines % width == columns.T, total, 0), 1, keep_dims=True)
    sums = sums * factors + shifts
    if topk_weights is not None:
        sums *= weights
    values = tl.sum(sums.reshape(_LINES // width, width), 1)
    if GATED:
        gate, up = values.reshape(values.shape[0] // 2, 2).split()
        values = activate(gate, ACTIVATION) * multiplier(up, ACTIVATION)
    else:
        values = activate(values, ACTIVATION)
    outputs = tl.program_id(0) * values.shape[0] + tl.arange(0, values.shape[0])
    cells = tl.program_id(1) * OUTPUTS + outputs
    if addend is not None:
        values += tl.load(addend + cells, outputs < OUTPUTS)
    tl.store(out + cells, values, outputs < OUTPUTS)


class Combination(NamedTuple):
    """How the results of each token's pairs are added up."""

    topk_weights: Tensor
    addend: Tensor | None


def can_combine(inputs: int, top_k: int) -> bool:
    """Whether one program has room for all of a token's pairs."""
    return triton.next_power_of_2(top_k) * _splits(inputs) <= _MOST_COLUMNS


def _splits(inputs: int) -> int:
    return triton.next_power_of_2(triton.cdiv(inputs, STEP.value * _MOST_STEPS))


def e2m1_gemv(
    x: Tensor,
    fmt: WeightFormat,
    packed: Packed,
    bias: Tensor | None,
    ids: Tensor | None,
    out: Tensor,
    activation: str,
    gated: bool,
    tuning: Tuning,
    combination: Combination | None = None,
) -> Tensor:
    """As `quantized_gemv`. With a `combination`, `out` has a row for each token.

    The kernel just before it must then be this one too, with the same `ids`.
    """
    (count, outputs), inputs = out.shape, x.shape[1]
    top_k = combination.topk_weights.shape[1] if combination else 1
    places, splits = triton.next_power_of_2(top_k), _splits(inputs)
    _e2m1_gemv[triton.cdiv(outputs * (1 + gated) * places * splits, _LINES.value), count](
        x,
        tuple(packed),
        bias,
        ids,
        *(combination or (None, None)),
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        FMT=fmt,
        TOP_K=top_k,
        PLACES=places,
        SPLITS=splits,
        SHARING=count * top_k // len(x),
        ACTIVATION=activation,
        GATED=gated,
        num_warps=4,
        **tuning.launch,
    )
    return out
