"""Kernels for the ops that gate a mixer's result."""

from torch import Tensor

from vllm.api import GatedNormOp, MultiplyOp, SigmoidGateOp, SplitGatesOp
from vllm_cpu import _native
from vllm_cpu.runtime import NativeOp


class CpuSigmoidGate(NativeOp, SigmoidGateOp):
    def __call__(self, x: Tensor, gate: Tensor) -> Tensor:
        out = self.runtime.empty(x.shape, self.dtype)
        self.runtime.run(_native.sigmoid_gate, out, x, gate)
        return out


class CpuMultiply(NativeOp, MultiplyOp):
    def __call__(self, x: Tensor, factors: Tensor, index: Tensor | None = None) -> Tensor:
        self.runtime.run(_native.multiply, x, factors, index)
        return x


class CpuSplitGates(NativeOp, SplitGatesOp):
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (tokens, width), size = x.shape, self.heads * self.head_dim
        rest = self.runtime.empty((tokens, width - size), self.dtype)
        gates = self.runtime.empty((tokens, size), self.dtype)
        self.runtime.run(_native.split_gates, rest, gates, x, self.head_dim)
        return rest, gates


class CpuGatedNorm(NativeOp, GatedNormOp):
    def __call__(self, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
        out = self.runtime.empty(x.shape, self.dtype)
        self.runtime.run(
            _native.gated_norm, out, x, gate, weight, self.group_size, self.eps, self.gate_first
        )
        return out
