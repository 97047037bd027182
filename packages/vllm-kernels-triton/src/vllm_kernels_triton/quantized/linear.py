"""Chooses a quantized layer's kernel by the number of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import ActivatedLinearOp, ActivationOp, Platform, QuantizedLinearOp
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.launch import TritonOp, await_inputs, start_next
from vllm_kernels_triton.matvec import MAX_INPUTS
from vllm_kernels_triton.platform import GpuPlatform
from vllm_kernels_triton.quantized import tiling
from vllm_kernels_triton.quantized.layout import PARTS, STEP, Form, Packed, repack
from vllm_kernels_triton.quantized.matmul import quantized_matmul
from vllm_kernels_triton.quantized.matvec import quantized_matvec
from vllm_kernels_triton.quantized.tiles import expand
from vllm_kernels_triton.rounding import Rounding

_LIBRARY_FP8_TOKENS = 256  # Past this, the library's FP8 product is used if it can be.
_BLOCK = tl.constexpr(1024)


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    SHARING: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start_next(EARLY)
    await_inputs(EARLY)
    line, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    if ids is not None:
        order += tl.maximum(tl.load(ids + line), 0) * SIZE
    sources = x + line // SHARING * SIZE + tl.load(order + columns, columns < SIZE, other=0)
    tl.store(out + line * SIZE + columns, tl.load(sources), columns < SIZE)


class Weights(NamedTuple):
    packed: Packed
    order: Tensor | None
    bias: Tensor | None
    kernel_scales: Tensor | None = None  # For a subclass whose kernels want them laid out apart.


class TritonQuantizedLinear(TritonOp, QuantizedLinearOp):
    """Activations are scaled token by token, even if static, and one token isn't rounded at all."""

    def refusal(self) -> str | None:
        scheme = self.scheme
        if self.dtype.itemsize != 2:
            return "it takes 16-bit types"
        if scheme.element == "int" and scheme.bits not in PARTS:
            return f"it lacks {scheme.bits} bits"
        odd = scheme.group % STEP and STEP % scheme.group
        return f"it lacks groups of {scheme.group}" if odd or scheme.group % 8 else None

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, GpuPlatform)
        self.form, self.rounding = Form.of(self.scheme, self.tuning), None
        self._roundings, self._workspace = platform.roundings, platform.workspace
        if self.form.rounds:
            dtype = torch.float8_e4m3fn if self.scheme.element == "fp8" else torch.int8
            self.rounding = Rounding(dtype, self.scheme.group)
        self._has_library = (
            self.rounding == (torch.float8_e4m3fn, 0)
            and (self.dtype, self.device.type) == (torch.bfloat16, "cuda")
            and self.in_features % STEP == self.out_features % 16 == 0
        )

    def pack(self, stacks: dict[str, Tensor]) -> Weights:
        """From tensors that are stacked [experts, ...]."""
        packed = repack(self.form, stacks, self.in_features)
        return Weights(packed, stacks.get("order"), stacks["bias"][0] if self.bias else None)

    def prepare(self, tensors: dict[str, Tensor], activation: ActivationOp | None = None) -> Any:
        """Also compiles each tiling that a step can reach."""
        weights = self.pack({kind: each[None] for kind, each in tensors.items()})
        if self.rounding and not self.scheme.reordered:
            self._roundings[self.in_features] = self.rounding
        x = torch.zeros(1, self.in_features, dtype=self.dtype, device=self.device)
        self(x, weights, activation)
        self.warm_up(x[:0], weights, activation)
        return weights

    def warm_up(self, nothing: Tensor, weights: Weights, activation: ActivationOp | None) -> None:
        for size in tiling.SIZES:
            if not self._has_library or size <= _LIBRARY_FP8_TOKENS:
                self._tiled(nothing, weights, activation, size)

    def __call__(self, x: Tensor, weights: Any, activation: ActivationOp | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1]), weights, activation).view(*x.shape[:-1], -1)
        return self.multiply(self.reordered(x.contiguous(), weights.order), weights, activation)

    def multiply(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        if len(x) == 1 and self.in_features <= MAX_INPUTS:
            (name, gated), packed, bias = described(activation), weights.packed, weights.bias
            out = x.new_empty(1, self.out_features // (1 + gated))
            return quantized_matvec(x, self.form, packed, bias, None, out, name, gated, self.tuning)
        if len(x) > (_LIBRARY_FP8_TOKENS if self._has_library else tiling.SIZES[-1]):
            return self.multiply_many(x, weights, activation)
        size = next(size for size in tiling.SIZES if size >= len(x))
        return self._tiled(x, weights, activation, size)

    def multiply_many(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        """For so many that the arithmetic takes most of the time."""
        packed, bias = weights.packed, weights.bias
        if self.rounding and self._has_library:
            values, scales = self.rounding.of(x, self.tuning)
            out = torch._scaled_mm(
                *(values, packed.weight.t(), scales, packed.scales.view(1, -1), bias),
                out_dtype=self.dtype,
                use_fast_accum=True,
            )
        elif self.rounding:
            return self._tiled(x, weights, activation, tiling.SIZES[-1])
        else:  # Expanding this one layer for the library now costs little.
            out = F.linear(x, self.expand(packed), bias)
        if activation is None:
            return out
        if after := self._roundings.get(out.shape[1] // (1 + activation.gated)):
            return after.activate(out, activation.name, activation.gated, self.tuning)
        return activation(out)

    def _tiled(
        self, x: Tensor, weights: Weights, activation: ActivationOp | None, size: int
    ) -> Tensor:
        tuning, (name, gated) = self.tuning, described(activation)
        rows, tokens, splits, warps, stages = tiling.choose(
            self.form, self.in_features, self.out_features, size, tuning.cores, tuning.shared_bytes
        )
        out = x.new_empty(len(x), self.out_features // (1 + gated))
        tiles = triton.cdiv(self.out_features, rows) * triton.cdiv(len(x), tokens)
        quantized_matmul[tiles, splits if len(x) <= size else 1](
            *(*self.input_arguments(x), tuple(weights.packed), weights.bias, out, *self._workspace),
            *(*x.shape, out.shape[1], self.form, rows, tokens, name, gated),
            num_warps=warps,
            num_stages=stages,
            **tuning.launch,
        )
        return out

    def inputs(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`x` as a product on many tokens takes it, and its scales."""
        return self.rounding.of(x, self.tuning) if self.rounding else (x, None)

    def input_arguments(self, x: Tensor) -> tuple[Tensor, Tensor | None, int]:
        """Those, and how far apart the groups' scales lie."""
        values, scales = self.inputs(x)
        return values, scales, 0 if scales is None else scales.stride(1)

    def reordered(self, x: Tensor, order: Tensor | None, ids: Tensor | None = None) -> Tensor:
        """In the order of the weight's columns. Given `ids`, with a row for each of them."""
        if order is None:
            return x
        out = x.new_empty(len(x) if ids is None else ids.numel(), self.in_features)
        grid = len(out), triton.cdiv(self.in_features, _BLOCK.value)
        sharing = len(out) // max(len(x), 1)
        _reorder[grid](x, order, ids, out, self.in_features, sharing, **self.tuning.launch)
        return out

    def row_reader(self, weights: Any) -> Callable[[Tensor], Tensor]:
        read = partial(self.expand, weights.packed)
        if weights.order is None:
            return read
        inverse = weights.order.argsort().int()
        return lambda index: self.reordered(read(index), inverse)

    def expand(self, packed: Packed, index: Tensor | None = None) -> Tensor:
        count, rows = (self.out_features, 64) if index is None else (len(index), 16)
        out = torch.empty(count, self.in_features, dtype=self.dtype, device=self.device)
        expand[(triton.cdiv(count, rows) * triton.cdiv(self.in_features, STEP),)](
            tuple(packed),
            index,
            out,
            count,
            self.in_features,
            self.form,
            rows,
            **self.tuning.launch,
        )
        return out


def described(activation: ActivationOp | None) -> tuple[str, bool]:
    return (activation.name, activation.gated) if activation else ("", False)


class TritonQuantizedActivatedLinear(TritonOp, ActivatedLinearOp):
    priority = 5  # Behind those for plain weights.

    def refusal(self) -> str | None:
        ours = isinstance(self.linear, TritonQuantizedLinear)
        return (
            None
            if ours and isinstance(self.activation, TritonActivation)
            else "its parts are other kernels"
        )

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        assert isinstance(self.linear, TritonQuantizedLinear)
        return self.linear.prepare(tensors, self.activation)

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        assert isinstance(self.linear, TritonQuantizedLinear)
        return self.linear(x, weights, self.activation)
