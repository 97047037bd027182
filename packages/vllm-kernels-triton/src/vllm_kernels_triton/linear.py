"""Chooses, by the number of tokens, between our kernels and PyTorch's matmul."""

from typing import Any

from torch import Tensor

from vllm.api import ActivatedLinearOp, LinearOp
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.gemv import MAX_INPUTS, gemv
from vllm_kernels_triton.launch import TritonOp


class TritonLinear(TritonOp, LinearOp):
    def refusal(self) -> str | None:
        if self.dtype.itemsize != 2:
            return "it takes 16-bit types"
        return f"it takes at most {MAX_INPUTS} inputs" if self.in_features > MAX_INPUTS else None

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        out = self.fused(x, weights)
        return super().__call__(x, weights) if out is None else out

    def fused(
        self, x: Tensor, weights: Any, activation: str = "", gated: bool = False
    ) -> Tensor | None:
        """The matmul and its activation, or None where PyTorch's is faster."""
        if x.shape[:-1] != (1,) or not x.is_contiguous():
            return None
        weight, bias = weights
        return gemv(x, weight, bias, activation, gated, self.tuning)


class TritonActivatedLinear(TritonOp, ActivatedLinearOp):
    def refusal(self) -> str | None:
        if isinstance(self.linear, TritonLinear) and isinstance(self.activation, TritonActivation):
            return None
        return "its parts are other kernels"

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        assert isinstance(self.linear, TritonLinear)
        out = self.linear.fused(x, weights, self.activation.name, self.activation.gated)
        return self.activation(LinearOp.__call__(self.linear, x, weights)) if out is None else out
