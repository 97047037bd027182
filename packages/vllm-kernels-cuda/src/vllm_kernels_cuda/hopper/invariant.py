"""Hopper's matmuls for batch invariance. With no split-K, `matmul.cu` has the bits of `gemm.cu`."""

import weakref
from bisect import bisect_left
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from vllm.api import ActivatedLinearOp, ActivationOp, LinearOp, Platform
from vllm_kernels_cuda.hopper.experts_fp4 import HopperFP4Experts
from vllm_kernels_cuda.hopper.gemm import Gemm, Operand
from vllm_kernels_cuda.hopper.kernel import TYPES
from vllm_kernels_cuda.hopper.matmul import Matmuls, MatmulSpec, Scales
from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear
from vllm_kernels_cuda.hopper.tiling import SIZES, Shape, Tiling, candidates, cost
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.invariant import InvariantQuantizedExperts, InvariantQuantizedLinear
from vllm_kernels_triton.launch import TritonOp
from vllm_kernels_triton.quantized.linear import Weights

# In a model, tiles of 16 tokens are slower than those of 32.
_SIZES = *SIZES[1:], 320, 384, 448, 512, 640, 768, 896, 1024
_FULL_ENOUGH = 0.8  # From this utilization on, the persistent GEMM is the faster.


class UnsplitMatmul:
    """For any number of tokens. Layers of one shape share it."""

    def __init__(self, matmuls: Matmuls, spec: MatmulSpec, gemm: Gemm) -> None:
        self._matmuls, self._spec, self._gemm = matmuls, spec, gemm
        tuned = matmuls.table.tilings(spec.shape)
        self._tilings = [self._tiling(size, tuned.get(size)) for size in _SIZES]
        gemm.kernel()  # They compile in the background.
        for tiling in filter(None, self._tilings):
            spec.kernel(tiling)

    @classmethod
    def shared(cls, matmuls: Matmuls, spec: MatmulSpec, gemm: Gemm) -> "UnsplitMatmul":
        if (spec, gemm) not in matmuls.unsplit:
            matmuls.unsplit[spec, gemm] = cls(weakref.proxy(matmuls), spec, gemm)
        return matmuls.unsplit[spec, gemm]

    def _tiling(self, size: int, tuned: Tiling | None) -> Tiling | None:
        shape, sms = self._spec.shape, self._matmuls.sms
        if tuned and tuned.splits == 1:
            return tuned
        if self._gemm.utilization(size, shape.rows) >= _FULL_ENOUGH:
            return None
        unsplit = [each for each in candidates(shape, size, sms) if each.splits == 1]
        return min(unsplit, key=partial(cost, shape, size, sms))

    def __call__(self, x: Operand, weight: Operand, bias: Tensor | None) -> Tensor:
        index = bisect_left(_SIZES, len(x.values))
        if index == len(_SIZES) or (tiling := self._tilings[index]) is None:
            return self._gemm.linear(x, weight, bias)
        scales = Scales(weights=weight.scales, tokens=x.scales)
        return self._matmuls.multiply(self._spec, tiling, x.values, weight.values, bias, scales)


class HopperInvariantLinear(TritonOp, LinearOp):
    priority = 20

    def refusal(self) -> str | None:
        if self.in_features % 8 or self.out_features % 8:
            return "it takes sizes that are multiples of 8"
        return None if self.dtype in TYPES else "it takes 16-bit types"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, CudaPlatform)
        self._matmuls = platform.matmuls
        self._unsplit: dict[tuple[str, bool], UnsplitMatmul] = {}

    def matmul(self, activation: str = "", gated: bool = False) -> UnsplitMatmul:
        if (activation, gated) not in self._unsplit:
            shape = Shape(self.in_features, self.out_features, gated)
            spec = MatmulSpec(shape, activation, self.dtype)
            gemm = Gemm(dtype=self.dtype, sms=self.tuning.sms, bias=self.bias)
            gemm = replace(gemm, activation=activation, gated=gated)
            self._unsplit[activation, gated] = UnsplitMatmul.shared(self._matmuls, spec, gemm)
        return self._unsplit[activation, gated]

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        self.matmul()
        return super().prepare(tensors)

    def __call__(
        self, x: Tensor, weights: Any, activation: str = "", gated: bool = False
    ) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        if not len(rows):
            return x.new_empty(*x.shape[:-1], self.out_features // (1 + gated))
        rows = rows if rows.data_ptr() % 16 == 0 else rows.clone()
        out = self.matmul(activation, gated)(Operand(rows), Operand(weights[0]), weights[1])
        return out.view(*x.shape[:-1], -1)


class HopperInvariantActivatedLinear(TritonOp, ActivatedLinearOp):
    priority = 20

    def refusal(self) -> str | None:
        ours = isinstance(self.linear, HopperInvariantLinear)
        if not (ours and isinstance(self.activation, TritonActivation)):
            return "its parts are other kernels"
        ragged = self.activation.gated and self.linear.out_features % 16
        return "it takes sizes that are multiples of 8" if ragged else None

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        assert isinstance(self.linear, HopperInvariantLinear)
        self.linear.matmul(self.activation.name, self.activation.gated)
        return LinearOp.prepare(self.linear, tensors)

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        assert isinstance(self.linear, HopperInvariantLinear)
        return self.linear(x, weights, self.activation.name, self.activation.gated)


class HopperInvariantFP8Linear(InvariantQuantizedLinear, HopperQuantizedLinear):
    priority = 20

    def refusal(self) -> str | None:
        # One kernel would add a bias in the instruction that scales, and the other after rounding.
        if self.scheme.element != "fp8" or self.bias:
            return "it takes FP8, with no bias"
        return super().refusal()

    def warm_up(self, no_tokens: Tensor, weights: Weights, activation: ActivationOp | None) -> None:
        if not self._takes(weights, activation):
            super().warm_up(no_tokens, weights, activation)

    def multiply(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        if not (len(x) and self._takes(weights, activation)):
            return super().multiply(x, weights, activation)
        matmul = UnsplitMatmul.shared(
            self._matmuls, self.matmul(activation), self._gemm(activation)
        )
        weight = Operand(weights.packed.weight, weights.kernel_scales)
        return matmul(Operand(*self.inputs(x)), weight, None)


class HopperInvariantFP4Experts(InvariantQuantizedExperts, HopperFP4Experts):
    priority = 15

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._chained = None
