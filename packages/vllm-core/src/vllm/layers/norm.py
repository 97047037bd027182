"""Norms. Each also adds its input to the residual stream."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.layers.base import BuildContext, Layer
from vllm.ops.dense import NormOp


class RMSNorm(Layer):
    """`plus_one` says that the checkpoint stores the gains less one."""

    centered: ClassVar[bool] = False
    # If LoRA is on: given both results, it redoes the first for tokens with gains of their own.
    adapter: Callable[[Tensor, Tensor], None] | None = None
    # Each [tokens, size]. The residual stream is copied to them, for a draft model to read.
    residual_taps: tuple[Tensor, ...] = ()

    def __init__(self, size: int, eps: float, *, plus_one: bool = False) -> None:
        super().__init__()
        self.size, self.eps, self.plus_one = size, eps, plus_one
        self.has_weight, self.has_bias = True, False

    def outline(self, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(NormOp(self.size, self.eps, self.centered, context.dtype))
        self.weight = context.allocate((self.size,)).fill_(1)
        if self.has_weight:
            adjust = (lambda gains: gains.add_(1)) if self.plus_one else None
            context.expect(f"{name}.weight", self.weight, is_gain=not self.plus_one, adjust=adjust)
        self.bias: Tensor | None = None
        if self.has_bias:
            self.bias = context.expect(f"{name}.bias", context.allocate((self.size,)))

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of `x + residual`, and that sum. `residual` may be overwritten."""
        results = self.op(x, residual, self.weight, self.bias)
        if self.adapter:
            self.adapter(*results)
        for tap in self.residual_taps:
            tap[: len(results[1])] = results[1]
        return results


class LayerNorm(RMSNorm):
    centered = True

    def __init__(self, size: int, eps: float, *, weight: bool = True, bias: bool = True) -> None:
        super().__init__(size, eps)
        self.has_weight, self.has_bias = weight, weight and bias
