"""Attention whose queries grow with their position, so that it stays sharp over long contexts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm.api import Attention, Batch, BuildContext, MLAAttention, MultiplyOp


class QueryScale(NamedTuple):
    """`1 + beta * log(1 + (position + offset) // period)`."""

    beta: float
    period: int
    offset: int = 0

    def table(self, length: int) -> Tensor:
        periods = (torch.arange(length, device="cpu") + self.offset) // self.period
        return 1 + self.beta * periods.float().log1p()


class ScaledAttention(Attention):
    """The scale comes before RoPE, with which it commutes. A norm of the queries would undo it."""

    def __init__(self, *arguments: Any, query_scale: QueryScale | None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.query_scale = query_scale

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        scale, length = self.query_scale, context.config.model_config.max_model_len
        self._factors: Tensor | None = None
        if scale and scale.beta and length + scale.offset > scale.period:  # Or else all are one.
            self._factors = context.shared(
                (QueryScale, scale),
                lambda: scale.table(length)[:, None].to(context.platform.device, context.dtype),
            )
            size = self.num_heads * self.head_dim
            self._multiply = context.ops.bind(MultiplyOp(size, context.dtype))

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        if self._factors is not None:
            self._multiply(qkv[:, : self._multiply.size], self._factors, batch.positions)
        return super().forward(qkv, batch)


class ScaledMLAAttention(ScaledAttention, MLAAttention):
    pass
