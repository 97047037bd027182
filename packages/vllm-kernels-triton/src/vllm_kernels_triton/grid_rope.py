"""RoPE over several axes."""

from itertools import accumulate

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import GridRopeOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_HEADS = tl.constexpr(16)  # For each program.


@triton.jit(do_not_specialize=["token_stride", "axis_stride"])
def _grid_rope(
    x: tl.tensor,
    table: tl.tensor,
    coordinates: tl.tensor,
    token_stride: int,
    axis_stride: int,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    AXES: tl.constexpr,
    STARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    positions = tl.zeros([1, WIDTH], tl.int32)
    for axis in tl.static_range(AXES):
        position = tl.load(coordinates + token * token_stride + axis * axis_stride)
        positions = tl.where(pairs >= STARTS[axis], position, positions)
    angles = table + positions.to(tl.int64) * (2 * HALF) + pairs
    cos, sin = tl.load(angles, pairs < HALF), tl.load(angles + HALF, pairs < HALF)
    heads = tl.program_id(1) * _HEADS + tl.arange(0, _HEADS)[:, None]
    places, mask = x + token * STRIDE + heads * (2 * HALF) + pairs, (heads < HEADS) & (pairs < HALF)
    low, high = tl.load(places, mask).to(tl.float32), tl.load(places + HALF, mask).to(tl.float32)
    tl.debug_barrier()  # In a small tile, several threads hold the same feature.
    tl.store(places, low * cos - high * sin, mask)
    tl.store(places + HALF, high * cos + low * sin, mask)


class TritonGridRope(TritonOp, GridRopeOp):
    def __call__(self, x: Tensor, table: Tensor, coordinates: Tensor) -> Tensor:
        half, starts = self.head_dim // 2, tuple(accumulate(self.sections[:-1], initial=0))
        _grid_rope[len(x), triton.cdiv(self.heads, _HEADS.value)](
            x,
            table,
            coordinates,
            *coordinates.stride(),
            STRIDE=x.stride(0),
            HEADS=self.heads,
            HALF=half,
            WIDTH=triton.next_power_of_2(half),
            AXES=len(starts),
            STARTS=starts,
            **self.tuning.launch,
        )
        return x
