"""Kernels for the ops on activations."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    GatherOp,
    LinearOp,
    NormOp,
    PendingTokensOp,
    ScaleOp,
)
from vllm_cpu import _native
from vllm_cpu.runtime import NativeOp

_ACTIVATIONS = _native.Activation.__members__


def _rows(x: Tensor) -> Tensor:
    """A model may also pass a slice, or more axes than two."""
    return (x if x.ndim == 2 else x.reshape(-1, x.shape[-1])).contiguous()


def _index(index: Tensor) -> Tensor:
    return index.to(torch.int32).contiguous()


def _shaped_like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.ndim == 2 else rows.view(*x.shape[:-1], rows.shape[-1])


class CpuPendingTokens(NativeOp, PendingTokensOp):
    def __call__(self, token_ids: Tensor, latest: Tensor) -> Tensor:
        out = self.runtime.empty(token_ids.shape, torch.int32)
        self.runtime.run(_native.fill_pending, out, token_ids, latest)
        return out


class CpuGather(NativeOp, GatherOp):
    def __call__(self, table: Tensor, index: Tensor) -> Tensor:
        out = self.runtime.empty((index.numel(), self.size), self.dtype)
        self.runtime.run(_native.gather, out, table, _index(index))
        return out


class CpuScale(NativeOp, ScaleOp):
    def __call__(self, x: Tensor) -> Tensor:
        rows = _rows(x)
        out = self.runtime.empty(rows.shape, self.dtype)
        self.runtime.run(_native.scale, out, rows, self.factor)
        return _shaped_like(x, out)


class CpuNorm(NativeOp, NormOp):
    def __call__(
        self, x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        rows, total = _rows(x), None if residual is None else _rows(residual)
        out = self.runtime.empty((rows.shape[0], self.size), self.dtype)
        self.runtime.run(_native.norm, out, rows, total, weight, bias, self.eps, self.centered)
        return _shaped_like(x, out), x if total is None else _shaped_like(x, total)


class CpuActivation(NativeOp, ActivationOp):
    def refusal(self) -> str | None:
        return super().refusal() if self.name in _ACTIVATIONS else f"it lacks {self.name}"

    def __call__(self, x: Tensor) -> Tensor:
        rows = _rows(x)
        out = self.runtime.empty((rows.shape[0], rows.shape[1] // (1 + self.gated)), self.dtype)
        self.runtime.run(_native.activate, out, rows, _ACTIVATIONS[self.name], self.gated)
        return _shaped_like(x, out)


class Stack(NamedTuple):
    """Matrices as the matmuls read them. Only quantized ones have more than `panels`."""

    panels: Tensor
    scales: Tensor | None = None
    order: Tensor | None = None
    factors: Tensor | None = None  # FP4 and codes have one for each output.
    levels: Tensor | None = None
    codebooks: Tensor | None = None
    tables: Tensor | None = None


class Packed(NamedTuple):
    stack: Stack
    bias: Tensor | None
    activation: _native.Activation
    gated: bool


class CpuLinear(NativeOp, LinearOp):
    def pack(self, stacks: dict[str, Tensor], gated: bool) -> Stack:
        """From tensors that are stacked [matrices, ...]."""
        return Stack(self.runtime.pack(stacks["weight"], gated))

    def prepare(
        self, tensors: dict[str, Tensor], activation: str = "none", gated: bool = False
    ) -> Packed:
        stack = self.pack({kind: each[None] for kind, each in tensors.items()}, gated)
        return Packed(stack, tensors.get("bias"), _ACTIVATIONS[activation], gated)

    def __call__(self, x: Tensor, weights: Packed) -> Tensor:
        stack, bias, activation, gated = weights
        rows = _rows(x)
        out = self.runtime.empty((rows.shape[0], self.out_features // (1 + gated)), self.dtype)
        self.runtime.run(
            _native.linear, out, rows, stack, bias, self.in_features, activation, gated
        )
        return _shaped_like(x, out)

    def row_reader(self, weights: Packed) -> Callable[[Tensor], Tensor]:
        return partial(self._unpack_rows, weights.stack)

    def unpacker(self, weights: Packed) -> Callable[[], dict[str, Tensor]] | None:
        return lambda: {"weight": self.unpack(weights.stack.panels, weights.gated)[0]}

    def unpack(self, panels: Tensor, gated: bool) -> Tensor:
        return self.runtime.unpack(panels, self.out_features, self.in_features, gated)

    def _unpack_rows(self, stack: Stack, index: Tensor) -> Tensor:
        out = self.runtime.empty((index.numel(), self.in_features), self.dtype)
        self.runtime.run(_native.unpack_rows, out, stack, _index(index), self.out_features)
        return out


class CpuActivatedLinear(NativeOp, ActivatedLinearOp):
    def refusal(self) -> str | None:
        ours = isinstance(self.linear, CpuLinear) and isinstance(self.activation, CpuActivation)
        return None if ours else "its parts are other kernels"

    def prepare(self, tensors: dict[str, Tensor]) -> Packed:
        assert isinstance(self.linear, CpuLinear)
        return self.linear.prepare(tensors, self.activation.name, self.activation.gated)

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        return self.linear(x, weights)
