"""Experts on one token, and on so many that each fills tiles of `gemm.cu`. Triton has the rest."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from vllm.api import ExpertsOp, Platform
from vllm_kernels_cuda.hopper.chain_links import Matrix
from vllm_kernels_cuda.hopper.chained import ChainedExperts
from vllm_kernels_cuda.hopper.gemm import EXPERT_ALIGNMENT, Gemm, Operand
from vllm_kernels_cuda.hopper.kernel import TYPES
from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear, operand
from vllm_kernels_cuda.hopper.tiling import Packing
from vllm_kernels_triton.experts import TritonExperts, grouped
from vllm_kernels_triton.quantized import TritonQuantizedExperts
from vllm_kernels_triton.tuning import Tuning

_MIN_LOAD = 64  # Tokens that the mean expert gets.


class GroupedGemms:
    """Both matmuls of all experts. `inputs` turns activations into an operand."""

    def __init__(
        self, op: ExpertsOp, tuning: Tuning, packing: Packing, inputs: Callable[[Tensor], Operand]
    ) -> None:
        self._op, self._tuning, self._inputs = op, tuning, inputs
        activation = op.gate_up.activation
        quantizes = activation.gated and bool(packing.group)
        self.down = Gemm(
            dtype=op.down.dtype, sms=tuning.sms, packing=packing, expert_biases=op.down.bias
        )
        self.gate_up = replace(
            self.down,
            activation=activation.name,
            gated=activation.gated,
            expert_biases=op.gate_up.linear.bias,
            gathers=True,
            quantizes=quantizes,
            stores=not quantizes,
        )
        if self.suits(op.max_tokens):  # They compile in the background.
            self.gate_up.kernel()
            self.down.kernel()

    def suits(self, tokens: int) -> bool:
        return tokens * self._op.top_k > _MIN_LOAD * self._op.experts

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Iterator[tuple[Operand, Tensor | None]],
        addend: Tensor | None,
    ) -> Tensor:
        """`weights` has each matmul's weight and bias, and is asked as late as can be."""
        op, x, ids = self._op, x.contiguous(), ids.contiguous()
        counts, sources, places = grouped.sort_pairs(
            ids, op.experts, EXPERT_ALIGNMENT, self._tuning
        )
        inner = x.new_empty(len(sources), op.down.in_features)
        self._multiply(self.gate_up, x, *next(weights), inner, counts, sources)
        results = x.new_empty(len(sources), op.down.out_features)
        self._multiply(self.down, inner, *next(weights), results, counts)
        return grouped.combine(results, ids, topk_weights, addend, self._tuning, places)

    def _multiply(
        self,
        gemm: Gemm,
        x: Tensor,
        weight: Operand,
        bias: Tensor | None,
        out: Tensor,
        counts: Tensor,
        sources: Tensor | None = None,
    ) -> None:
        gemm.multiply(self._inputs(x), weight, out, bias=bias, counts=counts, sources=sources)


def _size_refusal(op: ExpertsOp, packing: Packing) -> str | None:
    if op.down.in_features % packing.block_k or op.down.out_features % packing.block_k:
        return f"it takes sizes that are multiples of {packing.block_k}"
    return None


class HopperExperts(TritonExperts):
    priority = 20

    def refusal(self) -> str | None:
        if self.down.dtype not in TYPES:
            return "it takes 16-bit types"
        return super().refusal() or _size_refusal(self, Packing())

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._gemms = GroupedGemms(self, self.tuning, Packing(), Operand)
        self._chained = ChainedExperts(
            self, platform, 16, lambda each: Matrix(each.weight.flatten(0, 1), each.bias)
        )

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        if (out := self._chained(x, ids, topk_weights, weights, addend)) is not None:
            return out
        if not self._gemms.suits(len(x)):
            return super().__call__(x, ids, topk_weights, weights, addend)
        operands = ((Operand(stack.flatten(0, 1)), bias) for stack, bias in weights)
        return self._gemms(x, ids, topk_weights, operands, addend)


class HopperQuantizedExperts(TritonQuantizedExperts):
    priority = 15

    def refusal(self) -> str | None:
        down, gate_up = self.down, self.gate_up.linear
        if not (isinstance(down, HopperQuantizedLinear) and isinstance(gate_up, type(down))):
            return "its parts are other kernels"
        if down.scheme.element != "fp8" or down.scheme != gate_up.scheme:
            return "it takes FP8, scaled alike in both matmuls"
        return super().refusal() or _size_refusal(self, down.packing)

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        down = cast(HopperQuantizedLinear, self.down)
        self._gemms = GroupedGemms(
            self, self.tuning, down.packing, lambda x: Operand(*down.inputs(x))
        )
        self._chained = ChainedExperts(self, platform, 8, down.matrix)

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        if (out := self._chained(x, ids, topk_weights, weights, addend)) is not None:
            return out
        gate_up, down = map(operand, weights)
        if not (self._gemms.suits(len(x)) and gate_up and down):
            return super().__call__(x, ids, topk_weights, weights, addend)
        operands = zip((gate_up, down), (each.bias for each in weights), strict=True)
        return self._gemms(x, ids, topk_weights, operands, addend)
