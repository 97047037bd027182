"""Activations, plain and gated."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import ActivationOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_BLOCK = tl.constexpr(2048)
_SWIGLU_LIMIT = tl.constexpr(7.0)
_SILU_LIMIT = tl.constexpr(10.0)


@triton.jit
def activate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """On float32. No name is no activation."""
    if NAME == "silu":
        x *= tl.sigmoid(x)
    elif NAME == "relu":
        x = tl.maximum(x, 0)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    elif NAME == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "relu2":
        x = tl.maximum(x, 0, tl.PropagateNan.ALL)
        x *= x
    elif NAME == "clamped_swiglu":
        x = tl.minimum(x, _SWIGLU_LIMIT, tl.PropagateNan.ALL)
        x *= tl.sigmoid(1.702 * x)
    elif NAME == "limited_swiglu":
        x = tl.minimum(x, _SILU_LIMIT, tl.PropagateNan.ALL)
        x *= tl.sigmoid(x)
    return x


@triton.jit
def multiplier(up: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """What a gated activation multiplies `activate(gate)` by."""
    if NAME == "clamped_swiglu":
        up = tl.clamp(up.to(tl.float32), -_SWIGLU_LIMIT, _SWIGLU_LIMIT, tl.PropagateNan.ALL) + 1
    elif NAME == "limited_swiglu":
        up = tl.clamp(up.to(tl.float32), -_SILU_LIMIT, _SILU_LIMIT, tl.PropagateNan.ALL)
    return up


@triton.jit
def _activation(
    x: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    NAME: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    blocks: tl.constexpr = (SIZE + _BLOCK - 1) // _BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64)
    columns = tl.program_id(0) % blocks * _BLOCK + tl.arange(0, _BLOCK)
    source = x + row * (SIZE * (1 + GATED)) + columns
    values = activate(tl.load(source, columns < SIZE).to(tl.float32), NAME)
    if GATED:
        values *= multiplier(tl.load(source + SIZE, columns < SIZE), NAME)
    tl.store(out + row * SIZE + columns, values, columns < SIZE)


class TritonActivation(TritonOp, ActivationOp):
    def refusal(self) -> str | None:
        known = "silu", "relu", "gelu", "gelu_tanh", "relu2", "clamped_swiglu", "limited_swiglu"
        return None if self.name in known else f"it has no {self.name}"

    def __call__(self, x: Tensor) -> Tensor:
        size = x.shape[1] // (1 + self.gated)
        out = x.new_empty(len(x), size)
        grid = (len(x) * triton.cdiv(size, _BLOCK.value),)
        _activation[grid](x.contiguous(), out, size, self.name, self.gated, **self.tuning.launch)
        return out
