"""The elementwise product."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import MultiplyOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_BLOCK = tl.constexpr(1024)


@triton.jit
def _multiply(
    x: tl.tensor,
    factors: tl.tensor,
    index: tl.tensor,
    X_STRIDE: tl.constexpr,
    FACTOR_STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    ONE_FACTOR: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside, own = columns < SIZE, x + token * X_STRIDE + columns
    row = (
        factors + (token if index is None else tl.load(index + token).to(tl.int64)) * FACTOR_STRIDE
    )
    factor = tl.load(row) if ONE_FACTOR else tl.load(row + columns, inside)
    tl.store(own, tl.load(own, inside).to(tl.float32) * factor.to(tl.float32), inside)


class TritonMultiply(TritonOp, MultiplyOp):
    def __call__(self, x: Tensor, factors: Tensor, index: Tensor | None = None) -> Tensor:
        _multiply[len(x), triton.cdiv(self.size, _BLOCK.value)](
            x,
            factors,
            index,
            X_STRIDE=x.stride(0),
            FACTOR_STRIDE=factors.stride(0),
            SIZE=self.size,
            ONE_FACTOR=factors.shape[1] == 1,
            **self.tuning.launch,
        )
        return x
