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
from vllm_kernels_triton.activation_quant import ActivationQuant
from vllm_kernels_triton.gemv import MAX_INPUTS
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.platform import GpuPlatform
from vllm_kernels_triton.quantized import tiling
from vllm_kernels_triton.quantized.e2m1_gemv import e2m1_gemv
from vllm_kernels_triton.quantized.gemv import quantized_gemv
from vllm_kernels_triton.quantized.layout import PARTS, STEP, Packed, WeightFormat, repack
from vllm_kernels_triton.quantized.matmul import quantized_matmul
from vllm_kernels_triton.quantized.tiles import dequantize

_SCALED_MM_TOKENS = 256  # Past this, `torch._scaled_mm` is used if it can be.
_BLOCK = tl.constexpr(1024)


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    SHARING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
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
    """8-bit activations are scaled per token, even if static, and one token isn't quantized at all.

    Activations are never rounded to FP4.
    """

    _split_k = True

    def refusal(self) -> str | None:
        scheme = self.scheme
        if self.dtype.itemsize != 2:
            return "it takes 16-bit types"
        if scheme.element == "fp4":
            return None if scheme.group in (16, 32) else f"it lacks groups of {scheme.group}"
        if scheme.element == "int" and scheme.bits not in PARTS:
            return f"it lacks {scheme.bits} bits"
        odd = scheme.group % STEP and STEP % scheme.group
        return f"it lacks groups of {scheme.group}" if odd or scheme.group % 8 else None

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, GpuPlatform)
        self.fmt, self.act_quant = WeightFormat.from_scheme(self.scheme, self.tuning), None
        self._act_quants, self._workspace = platform.act_quants, platform.workspace
        self.gemv: Callable[..., Tensor] = quantized_gemv
        if self.scheme.element == "fp4":
            self.gemv = e2m1_gemv
        if self.fmt.w8a8:
            dtype = torch.float8_e4m3fn if self.scheme.element == "fp8" else torch.int8
            self.act_quant = ActivationQuant(dtype, self.scheme.group)
        self._has_scaled_mm = (
            self.act_quant == (torch.float8_e4m3fn, 0)
            and (self.dtype, self.device.type) == (torch.bfloat16, "cuda")
            and self.in_features % STEP == self.out_features % 16 == 0
        )

    def pack(self, stacks: dict[str, Tensor]) -> Weights:
        """From tensors that are stacked [experts, ...]."""
        packed = repack(self.fmt, stacks, self.in_features)
        return Weights(packed, stacks.get("order"), stacks["bias"].flatten() if self.bias else None)

    def prepare(self, tensors: dict[str, Tensor], activation: ActivationOp | None = None) -> Any:
        """Also compiles each tiling that a step can reach."""
        weights = self.pack({kind: each[None] for kind, each in tensors.items()})
        if self.act_quant and not self.scheme.reordered:
            self._act_quants[self.in_features] = self.act_quant
        x = torch.zeros(1, self.in_features, dtype=self.dtype, device=self.device)
        self(x, weights, activation)
        self.warm_up(x[:0], weights, activation)
        return weights

    def warm_up(self, no_tokens: Tensor, weights: Weights, activation: ActivationOp | None) -> None:
        for size in tiling.SIZES:
            if not self._has_scaled_mm or size <= _SCALED_MM_TOKENS:
                self._tiled(no_tokens, weights, activation, size)

    def __call__(self, x: Tensor, weights: Any, activation: ActivationOp | None = None) -> Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1]), weights, activation).view(*x.shape[:-1], -1)
        return self.multiply(self.reordered(x.contiguous(), weights.order), weights, activation)

    def multiply(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        if len(x) == 1 and self.in_features <= MAX_INPUTS:
            (name, gated), packed, bias = activation_args(activation), weights.packed, weights.bias
            out = x.new_empty(1, self.out_features // (1 + gated))
            return self.gemv(x, self.fmt, packed, bias, None, out, name, gated, self.tuning)
        if len(x) > (_SCALED_MM_TOKENS if self._has_scaled_mm else tiling.SIZES[-1]):
            return self.multiply_many(x, weights, activation)
        size = next(size for size in tiling.SIZES if size >= len(x))
        return self._tiled(x, weights, activation, size)

    def multiply_many(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        """For so many that the arithmetic takes most of the time."""
        packed, bias = weights.packed, weights.bias
        if self.act_quant and self._has_scaled_mm:
            values, scales = self.act_quant.quantize(x, self.tuning)
            out = torch._scaled_mm(
                values,
                packed.weight.t(),
                scale_a=scales,
                scale_b=packed.scales.view(1, -1),
                bias=bias,
                out_dtype=self.dtype,
                use_fast_accum=True,
            )
        elif self.act_quant:
            return self._tiled(x, weights, activation, tiling.SIZES[-1])
        else:  # Dequantizing this one layer for cuBLAS now costs little.
            out = F.linear(x, self.dequantize_rows(packed), bias)
        if activation is None:
            return out
        if after := self._act_quants.get(out.shape[1] // (1 + activation.gated)):
            return after.activate(out, activation.name, activation.gated, self.tuning)
        return activation(out)

    def _tiled(
        self, x: Tensor, weights: Weights, activation: ActivationOp | None, size: int
    ) -> Tensor:
        tuning, (name, gated) = self.tuning, activation_args(activation)
        rows, tokens, splits, warps, stages = tiling.choose(
            self.fmt, self.in_features, self.out_features, size, tuning.sms, tuning.shared_bytes
        )
        out = x.new_empty(len(x), self.out_features // (1 + gated))
        tiles = triton.cdiv(self.out_features, rows) * triton.cdiv(len(x), tokens)
        quantized_matmul[tiles, splits if self._split_k and len(x) <= size else 1](
            *self.input_arguments(x),
            tuple(weights.packed),
            weights.bias,
            out,
            *self._workspace,
            count=x.shape[0],
            inputs=x.shape[1],
            outputs=out.shape[1],
            FMT=self.fmt,
            ROWS=rows,
            TOKENS=tokens,
            ACTIVATION=name,
            GATED=gated,
            num_warps=warps,
            num_stages=stages,
            **tuning.launch,
        )
        return out

    def inputs(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """`x` as a matmul on many tokens takes it, and its scales."""
        return self.act_quant.quantize(x, self.tuning) if self.act_quant else (x, None)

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
        read = partial(self.dequantize_rows, weights.packed)
        if weights.order is None:
            return read
        inverse = weights.order.argsort().int()
        return lambda index: self.reordered(read(index), inverse)

    def dequantize_rows(self, packed: Packed, index: Tensor | None = None) -> Tensor:
        """Those that `index` lists, or else all, of all experts."""
        count, rows = (len(packed.weight), 64) if index is None else (len(index), 16)
        out = torch.empty(count, self.in_features, dtype=self.dtype, device=self.device)
        dequantize[(triton.cdiv(count, rows) * triton.cdiv(self.in_features, STEP),)](
            tuple(packed),
            index,
            out,
            count,
            self.in_features,
            self.fmt,
            rows,
            **self.tuning.launch,
        )
        return out


def activation_args(activation: ActivationOp | None) -> tuple[str, bool]:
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
