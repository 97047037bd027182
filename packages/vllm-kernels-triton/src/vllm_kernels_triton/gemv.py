"""GEMV: a linear layer on one token, bound by memory bandwidth."""

import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.tuning import Tuning

MAX_INPUTS = 32768  # A program holds whole rows of weights in its registers.


@triton.jit
def _gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), OUTPUTS - 1)
    columns = tl.arange(0, WIDTH)[None, :]
    inside = columns < INPUTS
    # The weights stream in while the kernels before this one finish.
    tile = weight + rows[:, None].to(tl.int64) * INPUTS + columns
    first = tl.load(tile, inside, other=0, eviction_policy="evict_first")
    if GATED:
        second = tl.load(tile + OUTPUTS * INPUTS, inside, other=0, eviction_policy="evict_first")
    pdl_wait(PDL)
    vector = tl.load(x + columns, inside, other=0).to(tl.float32)
    values = tl.sum(first.to(tl.float32) * vector, 1)
    if bias is not None:
        values += tl.load(bias + rows)
    values = activate(values, ACTIVATION)
    if GATED:
        up = tl.sum(second.to(tl.float32) * vector, 1)
        if bias is not None:
            up += tl.load(bias + OUTPUTS + rows)
        values *= multiplier(up, ACTIVATION)
    tl.store(out + rows, values)


def gemv(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str, gated: bool, tuning: Tuning
) -> Tensor:
    outputs, inputs = len(weight) // (1 + gated), weight.shape[1]
    width = 1 << (inputs - 1).bit_length()  # Triton's helpers are slow to call.
    rows = max(1, tuning.gemv_elements // (width * (1 + gated)))
    out = x.new_empty(1, outputs)
    _gemv[(-(-outputs // rows),)](
        x,
        weight,
        bias,
        out,
        INPUTS=inputs,
        OUTPUTS=outputs,
        ROWS=rows,
        WIDTH=width,
        ACTIVATION=activation,
        GATED=gated,
        num_warps=warps_for(rows * width * (1 + gated), tuning.gemv_thread_elements),
        **tuning.launch,
    )
    return out
