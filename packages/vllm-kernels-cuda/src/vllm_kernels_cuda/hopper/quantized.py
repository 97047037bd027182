"""FP8 and 4-bit layers. Triton's kernels and cuBLAS serve the sizes at which they are faster."""

from bisect import bisect_left

from torch import Tensor

from vllm.api import ActivationOp, Platform
from vllm_kernels_cuda.hopper.chain_links import Matrix
from vllm_kernels_cuda.hopper.gemm import BLOCK_FP8_QUANT, Gemm, Operand
from vllm_kernels_cuda.hopper.matmul import MatmulSpec, Scales
from vllm_kernels_cuda.hopper.tiling import Packing, Shape, Tiling
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.quantized.linear import TritonQuantizedLinear, Weights, activation_args

_BLOCK = 128  # The rows and inputs that share a scale, in FP8 by blocks.


def operand(weights: Weights) -> Operand | None:
    """As the CUDA kernels take them, unless the rows of a block differ in their scales."""
    scales = weights.kernel_scales
    return None if scales is None else Operand(weights.packed.weight, scales)


class HopperQuantizedLinear(TritonQuantizedLinear):
    priority = 20

    def refusal(self) -> str | None:
        scheme = self.scheme
        if self.in_features % 16 or self.out_features % 8:
            return "it takes inputs in multiples of 16, and outputs in multiples of 8"
        fp8 = scheme.element == scheme.activations == "fp8" and scheme.group in (0, _BLOCK)
        int4 = (scheme.element, scheme.bits) == ("int", 4) and scheme.group >= 32
        if not ((fp8 and not scheme.offsets) or int4):
            return "it takes FP8 scaled by output or by block, or 4 bits in groups of 32 or more"
        return super().refusal()

    @property
    def packing(self) -> Packing:
        return Packing(self.scheme.bits, self.scheme.group, self.scheme.offsets)

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, CudaPlatform)
        self._matmuls, self._chains = platform.matmuls, platform.chains
        self._chained = False

    def pack(self, stacks: dict[str, Tensor]) -> Weights:
        weights = super().pack(stacks)
        if not self.packing.by_block:
            return weights._replace(kernel_scales=weights.packed.scales)
        scales = stacks["scales"]  # [experts, rows, groups]
        blocks = scales[:, ::_BLOCK].contiguous()
        alike = blocks.repeat_interleave(_BLOCK, dim=1)[:, : self.out_features].equal(scales)
        return weights._replace(kernel_scales=blocks if alike else None)

    def _takes(self, weights: Weights, activation: ActivationOp | None) -> bool:
        """Whether the CUDA kernels do. They need a gate's rows to end where a block does."""
        _, gated = activation_args(activation)
        ragged = self.packing.by_block and gated and self.out_features % (2 * _BLOCK)
        return weights.kernel_scales is not None and not ragged

    def warm_up(self, no_tokens: Tensor, weights: Weights, activation: ActivationOp | None) -> None:
        self._chained = self.scheme.group in (0, _BLOCK) and self._chains.admit(
            self.in_features,
            self.out_features,
            *activation_args(activation),
            self.scheme.bits,
            self.dtype,
        )
        if not self._takes(weights, activation):
            return super().warm_up(no_tokens, weights, activation)
        self._matmuls.compile(self.matmul(activation))
        if not self.packing.by_block:
            self.multiply_many(no_tokens.new_zeros(16, self.in_features), weights, activation)
        if self.packing.by_block or activation:
            self._gemm(activation).kernel()

    def matrix(self, weights: Weights) -> Matrix:
        by_block = self.packing.by_block and weights.kernel_scales is not None
        return Matrix(
            weights.packed.weight,
            weights.bias,
            weights.kernel_scales if by_block else weights.packed.scales,
            weights.packed.offsets if self.scheme.offsets else None,
            scale_shift=7 * by_block,
        )

    def multiply(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        if self._chained and self._chains.takes(x):
            return self._chains.linear(x, self.matrix(weights), *activation_args(activation))
        if not self._takes(weights, activation):
            return super().multiply(x, weights, activation)
        tiling, sizes = None, self.packing.sizes
        if 0 < len(x) <= sizes[-1]:
            size = sizes[bisect_left(sizes, len(x))]
            tiling = self._matmuls.tilings(self.matmul(activation))[size]
        return self.tiled(x, weights, activation, tiling)

    def tiled(
        self, x: Tensor, weights: Weights, activation: ActivationOp | None, tiling: Tiling | None
    ) -> Tensor:
        x = x if x.data_ptr() % 16 == 0 else x.clone()
        if tiling is None:
            others = super().multiply if len(x) == 1 else self.multiply_many
            return others(x, weights, activation)
        values, token_scales = self.inputs(x)
        matmul, packed = self.matmul(activation), weights.packed
        scales = Scales(weights.kernel_scales, packed.offsets, token_scales)
        return self._matmuls.multiply(matmul, tiling, values, packed.weight, weights.bias, scales)

    def multiply_many(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        gemm = self._gemm(activation)
        fuses = activation is not None and gemm.beats_cublas(len(x), self.out_features)
        if not (len(x) and self._takes(weights, activation) and (self.packing.by_block or fuses)):
            return super().multiply_many(x, weights, activation)
        if self.act_quant is None:
            return gemm.linear(
                Operand(x), Operand(self.dequantize_rows(weights.packed)), weights.bias
            )
        weight = Operand(weights.packed.weight, weights.kernel_scales)
        return gemm.linear(Operand(*self.inputs(x)), weight, weights.bias)

    def _gemm(self, activation: ActivationOp | None) -> Gemm:
        name, gated = activation_args(activation)
        return Gemm(
            dtype=self.dtype,
            sms=self.tuning.sms,
            packing=self.packing if self.act_quant else Packing(),
            activation=name,
            gated=gated,
            bias=self.bias,
            quantizes=gated and self.act_quant == BLOCK_FP8_QUANT,
        )

    def matmul(self, activation: ActivationOp | None) -> MatmulSpec:
        name, gated = activation_args(activation)
        shape = Shape(self.in_features, self.out_features, gated, self.packing)
        return MatmulSpec(shape, name, self.dtype)
