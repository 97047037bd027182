"""Kernels for the ops that carry a state."""

from torch import Tensor

from vllm.api import (
    ConvolutionOp,
    DeltaRuleOp,
    DeltaRuleWeights,
    DeltaScanOp,
    SSDOp,
    SSDWeights,
    StateLayout,
)
from vllm_cpu import _native
from vllm_cpu.runtime import NativeOp

_ACTIVATIONS = _native.Activation.__members__
_MAX_WIDTH = 16


class CpuConvolution(NativeOp, ConvolutionOp):
    capturable = True

    def refusal(self) -> str | None:
        if not 2 <= self.width <= _MAX_WIDTH:
            return f"it takes widths of 2 to {_MAX_WIDTH}, not {self.width}"
        known = (self.activation or "none") in _ACTIVATIONS
        return super().refusal() if known else f"it lacks {self.activation}"

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layout: StateLayout
    ) -> Tensor:
        out = self.runtime.empty(x.shape, self.dtype)
        spans = layout.device_spans, layout.device_count
        activation = _ACTIVATIONS[self.activation or "none"]
        self.runtime.run(_native.convolve, out, x, weight, bias, state, *spans, activation)
        return out


class _Recurrence(NativeOp):
    capturable = True
    key_dim: int
    value_dim: int

    def refusal(self) -> str | None:
        if self.key_dim % 16 or self.value_dim % 4:
            return "it takes keys in multiples of 16, and values in multiples of 4"
        return super().refusal()


class CpuDeltaScan(_Recurrence, DeltaScanOp):
    def __call__(self, qkv: Tensor, rates: Tensor, state: Tensor, layout: StateLayout) -> Tensor:
        out = self.runtime.empty((len(qkv), self.value_heads * self.value_dim), self.dtype)
        spans = layout.device_spans, layout.device_count
        self.runtime.run(_native.delta_scan, out, qkv, rates, state, *spans, self.key_heads)
        return out


class CpuDeltaRule(_Recurrence, DeltaRuleOp):
    def __call__(
        self,
        qkv: Tensor,
        gate: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        out = self.runtime.empty(gate.shape, self.dtype)
        spans = layout.device_spans, layout.device_count
        self.runtime.run(
            _native.delta_rule,
            out,
            qkv,
            gate,
            ba,
            *weights,
            state,
            *spans,
            self.key_heads,
            self.eps,
        )
        return out


class CpuSSD(NativeOp, SSDOp):
    capturable = True

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        weights: SSDWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        out = self.runtime.empty(x.shape, self.dtype)
        spans = layout.device_spans, layout.device_count
        self.runtime.run(_native.ssd, out, x, dt, B, C, *weights, state, *spans, *self.dt_limit)
        return out
