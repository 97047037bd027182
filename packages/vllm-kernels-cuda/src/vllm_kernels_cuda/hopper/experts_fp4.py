"""Experts with FP4 weights on one token, and on enough that some share an expert."""

from typing import Any, cast

from torch import Tensor

from vllm.api import ActivationOp, Platform
from vllm_kernels_cuda.hopper.chain_links import Matrix
from vllm_kernels_cuda.hopper.chained import ChainedExperts
from vllm_kernels_cuda.hopper.kernel import BLOCK_BYTES, Kernel, kernel, tensor_map
from vllm_kernels_triton.experts import grouped
from vllm_kernels_triton.quantized import TritonQuantizedExperts
from vllm_kernels_triton.quantized.layout import STEP
from vllm_kernels_triton.quantized.linear import TritonQuantizedLinear, Weights, activation_args

# By the most tokens that the mean expert gets: a tile's pairs. Wider ones are no faster.
_PAIRS = {8: 16, 18: 32, 42: 64, float("inf"): 128}
_HALF_ROWS = 128


def _matrix(weights: Weights) -> Matrix:
    packed = weights.packed
    return Matrix(packed.weight, weights.bias, packed.scales, row_scales=packed.global_scales)


class HopperFP4Experts(TritonQuantizedExperts):
    priority = 15

    def refusal(self) -> str | None:
        if reason := super().refusal():
            return reason
        linears = cast(list[TritonQuantizedLinear], [self.gate_up.linear, self.down])
        if any(op.scheme.element != "fp4" or op.scheme.reordered for op in linears):
            return "it takes FP4"
        whole = all(op.in_features % 64 == 0 for op in linears)
        return None if whole else "it takes sizes that are multiples of 64"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._matmuls = (self._gate_up_op, self.gate_up.activation), (self._down_op, None)
        self._tiles = {most: (2 * _HALF_ROWS, pairs) for most, pairs in _PAIRS.items()}
        for pairs in _PAIRS.values():  # They compile in the background.
            for op, activation in self._matmuls:
                self._kernel(op, activation, pairs)
        chains = all(op.scheme.group == 32 for op, _ in self._matmuls)
        self._chained = ChainedExperts(self, platform, 4, _matrix) if chains else None

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        out = self._chained(x, ids, topk_weights, weights, addend) if self._chained else None
        return super().__call__(x, ids, topk_weights, weights, addend) if out is None else out

    def _each_pair(
        self, x: Tensor, ids: Tensor, weights: Any, tile: tuple[int, int] | None
    ) -> Tensor:
        if tile is None:
            return super()._each_pair(x, ids, weights, tile)
        listing = grouped.list_pairs(ids, self.experts, self.tuning)
        x = x if x.data_ptr() % 16 == 0 else x.clone()
        for (op, activation), own in zip(self._matmuls, weights, strict=True):
            out = x.new_empty(ids.numel(), op.out_features // (1 + activation_args(activation)[1]))
            self._launch(self._kernel(op, activation, tile[1]), x, own, *listing, out)
            x = out
        return x

    def _kernel(
        self, op: TritonQuantizedLinear, activation: ActivationOp | None, pairs: int
    ) -> Kernel:
        name, gated = activation_args(activation)
        return kernel(
            "experts_fp4",
            op.dtype,
            (pairs,),
            TOKENS=pairs,
            GROUP=op.scheme.group,
            ACTIVATION=name or "none",
            GATED=int(gated),
            SHARED_BYTES=BLOCK_BYTES,
        )

    def _launch(
        self, gemm: Kernel, x: Tensor, weights: Weights, lists: Tensor, counts: Tensor, out: Tensor
    ) -> None:
        packed = weights.packed
        gemm.launch(
            (self.tuning.sms, 1, 1),
            threads=384,
            shared=BLOCK_BYTES,
            maps=[tensor_map(packed.weight, _HALF_ROWS, STEP // 2)],
            tensors=[x, lists, counts, packed.scales, packed.global_scales, weights.bias, out],
            ints=[lists.shape[1], len(out) // len(x), self.experts, x.shape[1], out.shape[1]],
        )
