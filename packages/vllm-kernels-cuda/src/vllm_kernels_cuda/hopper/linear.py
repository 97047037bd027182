"""Linear layers on up to a few hundred tokens, and on many if an activation follows."""

from typing import Any

from torch import Tensor
from triton import cdiv

from vllm.api import Platform
from vllm_kernels_cuda.hopper.chain_links import UNIT, Matrix
from vllm_kernels_cuda.hopper.gemm import Gemm, Operand
from vllm_kernels_cuda.hopper.matmul import MatmulSpec
from vllm_kernels_cuda.hopper.table import Tilings
from vllm_kernels_cuda.hopper.tiling import TOKEN_STEP, Shape
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.linear import TritonActivatedLinear, TritonLinear


class HopperLinear(TritonLinear):
    priority = 20

    def refusal(self) -> str | None:
        if self.in_features % 8 or self.out_features % 8:
            return "it takes sizes that are multiples of 8"
        return super().refusal()

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, CudaPlatform)
        self._matmuls, self._chains = platform.matmuls, platform.chains
        self._chained = False
        self._tilings: Tilings = {}

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        self.choose_tilings()
        return super().prepare(tensors)

    def choose_tilings(self, activation: str = "", gated: bool = False) -> None:
        """The first call settles how this op is used, and starts compiling its kernels."""
        if not self._tilings:
            shape = Shape(self.in_features, self.out_features, gated)
            self._matmul = MatmulSpec(shape, activation, self.dtype)
            self._tilings = self._matmuls.tilings(self._matmul)
            self._matmuls.compile(self._matmul)
            self._gemm = Gemm(
                dtype=self.dtype,
                sms=self.tuning.sms,
                activation=activation,
                gated=gated,
                bias=self.bias,
            )
            sizes = self.in_features, self.out_features
            self._chained = self._chains.admit(*sizes, activation, gated, 16, self.dtype)
            if activation:
                self._gemm.kernel()

    def fused(
        self, x: Tensor, weights: Any, activation: str = "", gated: bool = False
    ) -> Tensor | None:
        if self._chained and self._chains.takes(x):
            return self._chains.linear(x, Matrix(*weights), activation, gated)
        tiling = None
        if x.ndim == 2 and len(x) > 1 and x.is_contiguous() and x.data_ptr() % 16 == 0:
            tiling = self._tilings.get(cdiv(len(x), TOKEN_STEP) * TOKEN_STEP)
            if not tiling and activation and self._gemm.beats_cublas(len(x), self.out_features):
                return self._gemm.linear(Operand(x), Operand(weights[0]), weights[1])
        if tiling is None:
            return super().fused(x, weights, activation, gated)
        return self._matmuls.multiply(self._matmul, tiling, x, *weights)


class HopperScalarLinear(TritonLinear):
    """One output, as a shared expert's gate has. All that this adds is to be a link of a chain."""

    priority = 20

    def refusal(self) -> str | None:
        if self.out_features != 1 or self.bias:
            return "it takes one output, with no bias"
        return super().refusal()

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, CudaPlatform)
        self._chains = platform.chains
        self._chained = self._chains.admit(self.in_features, UNIT, "", False, 16, self.dtype)

    def fused(
        self, x: Tensor, weights: Any, activation: str = "", gated: bool = False
    ) -> Tensor | None:
        if self._chained and not activation and self._chains.takes(x):
            return self._chains.linear(x, Matrix(*weights), "", False)
        return super().fused(x, weights, activation, gated)


class HopperActivatedLinear(TritonActivatedLinear):
    priority = 20

    def refusal(self) -> str | None:
        return (
            super().refusal()
            if isinstance(self.linear, HopperLinear)
            else "its matmul is another kernel"
        )

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        assert isinstance(self.linear, HopperLinear)
        self.linear.choose_tilings(self.activation.name, self.activation.gated)
        return super().prepare(tensors)
