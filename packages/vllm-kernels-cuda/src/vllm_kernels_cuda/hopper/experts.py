"""Experts on so many tokens that each fills tiles of `gemm.cu`. Triton's kernels serve the rest."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from vllm.api import ExpertsOp, Platform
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
        self.down = Gemm(dtype=op.down.dtype, sms=tuning.sms, packing=packing)
        self.gate_up = replace(
            self.down,
            activation=op.gate_up.activation.name,
            gated=True,
            gathers=True,
            quantizes=bool(packing.group),
            stores=not packing.group,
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
        weights: tuple[Operand, Operand],
        addend: Tensor | None,
    ) -> Tensor:
        op, x, ids = self._op, x.contiguous(), ids.contiguous()
        counts, sources, places = grouped.sort_pairs(
            ids, op.experts, EXPERT_ALIGNMENT, self._tuning
        )
        inner = x.new_empty(len(sources), op.down.in_features)
        self.gate_up.multiply(self._inputs(x), weights[0], inner, counts=counts, sources=sources)
        results = x.new_empty(len(sources), op.down.out_features)
        self.down.multiply(self._inputs(inner), weights[1], results, counts=counts)
        return grouped.combine(results, ids, topk_weights, addend, self._tuning, places)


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

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        if not self._gemms.suits(len(x)):
            return super().__call__(x, ids, topk_weights, weights, addend)
        gate_up, down = (Operand(stack.flatten(0, 1)) for stack in weights)
        return self._gemms(x, ids, topk_weights, (gate_up, down), addend)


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

    def __call__(
        self,
        x: Tensor,
        ids: Tensor,
        topk_weights: Tensor,
        weights: Any,
        addend: Tensor | None = None,
    ) -> Tensor:
        gate_up, down = map(operand, weights)
        if not (self._gemms.suits(len(x)) and gate_up and down):
            return super().__call__(x, ids, topk_weights, weights, addend)
        return self._gemms(x, ids, topk_weights, (gate_up, down), addend)
