"""Ops on a step's activations. These are [tokens, features] and contiguous."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op

_SWIGLU_LIMIT, _SILU_LIMIT = 7.0, 10.0


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid_()


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": _quick_gelu,
    "relu2": lambda x: F.relu(x).square_(),
    "clamped_swiglu": lambda x: _quick_gelu(x.clamp(max=_SWIGLU_LIMIT)),
    "limited_swiglu": lambda x: F.silu(x.clamp(max=_SILU_LIMIT)),
}


@dataclass(eq=False)
class PendingTokensOp(Op):
    """Fills in the tokens that the host hasn't seen: the id `-1 - row` means that row's latest."""

    def __call__(self, token_ids: Tensor, latest: Tensor) -> Tensor:
        return torch.where(token_ids < 0, latest[(-1 - token_ids).clamp(min=0)], token_ids)


@dataclass(eq=False)
class GatherOp(Op):
    """Rows of a table, by int32 index."""

    size: int
    dtype: torch.dtype

    def __call__(self, table: Tensor, index: Tensor) -> Tensor:
        return table.index_select(0, index)


@dataclass(eq=False)
class ScaleOp(Op):
    factor: float
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        return x * self.factor


@dataclass(eq=False)
class NormOp(Op):
    """Adds `x` to the residual stream and normalizes the sum. Returns (normalized, sum).

    A kernel may write the sum over `residual`.
    """

    size: int
    eps: float
    centered: bool  # LayerNorm if so, else RMSNorm.
    dtype: torch.dtype

    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        if self.centered:
            return F.layer_norm(total, (self.size,), weight, bias, self.eps), total
        return rms_norm(total, weight, self.eps), total


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=eps).to(x.dtype) * weight


@dataclass(eq=False)
class LinearOp(Op):
    """`x @ weight.T + bias`."""

    in_features: int
    out_features: int
    bias: bool
    dtype: torch.dtype

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        """The shape and type of what a checkpoint stores. Outputs lie along the first axis."""
        weight = {"weight": ((self.out_features, self.in_features), self.dtype)}
        return {**weight, "bias": ((self.out_features,), self.dtype)} if self.bias else {**weight}

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        """Turn the loaded tensors into what `__call__` takes, leaving them unchanged."""
        return tensors["weight"], tensors.get("bias")

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        return F.linear(x, *weights)

    def row_reader(self, weights: Any) -> Callable[[Tensor], Tensor] | None:
        """If `prepare` made a copy, a function from int32 indices to those rows of the weight.

        A tied embedding then reads through it, and drops its own table.
        """
        return None

    def unpacker(self, weights: Any) -> Callable[[], dict[str, Tensor]] | None:
        """If `prepare` made a copy that loses nothing, a function that gives its input back.

        One of a merged layer's modules can then be loaded again without the others.
        """
        return None


@dataclass(eq=False)
class ActivationOp(Op):
    """`f(x)`; or, if gated, `f` of the first half of each row times its second half.

    "clamped_swiglu" first clamps that second half to [-7, 7], and adds one to it.
    "limited_swiglu" clamps it to [-10, 10].
    """

    name: str  # A key of ACTIVATIONS.
    gated: bool
    dtype: torch.dtype

    def __call__(self, x: Tensor) -> Tensor:
        if not self.gated:
            return ACTIVATIONS[self.name](x)
        gate, up = x.chunk(2, dim=-1)
        if self.name == "clamped_swiglu":
            up = up.clamp(-_SWIGLU_LIMIT, _SWIGLU_LIMIT) + 1
        elif self.name == "limited_swiglu":
            up = up.clamp(-_SILU_LIMIT, _SILU_LIMIT)
        return ACTIVATIONS[self.name](gate) * up


@dataclass(eq=False)
class ActivatedLinearOp(Op):
    """A linear op and the activation after it. Both fields are already bound."""

    linear: LinearOp
    activation: ActivationOp

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        return self.linear.prepare(tensors)

    def unpacker(self, weights: Any) -> Callable[[], dict[str, Tensor]] | None:
        return self.linear.unpacker(weights)

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        return self.activation(self.linear(x, weights))
