"""Runs the native kernels on tensors."""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vllm.api import Op, Platform
from vllm_cpu import _native, threads
from vllm_cpu.memory import WeightArena

if TYPE_CHECKING:
    from vllm_cpu.graphs import Capture

Kernel = Callable[..., _native.Call]


class Runtime:
    """One engine's threads and packed weights."""

    def __init__(self, instruction_set: str) -> None:
        cpus = threads.bound_cpus()
        self.machine = _native.Machine(instruction_set, len(cpus) or threads.thread_count(), cpus)
        self._weights: WeightArena | None = WeightArena()
        self.capture: Capture | None = None
        self.pause_openmp = threads.openmp_pause()
        self._affinity = None
        if cpus and hasattr(os, "sched_setaffinity"):
            # Threads that the caller starts later inherit this, so it keeps the whole list.
            self._affinity = os.sched_getaffinity(0)
            os.sched_setaffinity(0, cpus)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Room for a kernel's output."""
        if self.capture:
            return self.capture.empty(shape, dtype)
        return torch.empty(shape, dtype=dtype, device="cpu")

    def run(self, kernel: Kernel, *arguments: Any) -> None:
        if self.capture:
            self.capture.add(kernel, arguments)
        else:
            self.machine.run(prepare_call(kernel, arguments))

    def pack(self, weights: Tensor, gated: bool) -> Tensor:
        """A stack of [outputs, inputs] weights, as the matmuls read them."""
        _native.trim_heap()  # The layer before has dropped its first copy by now.
        shape = self.machine.packed_shape(to_dlpack(weights[0].contiguous()), gated)
        allocate = self._weights.allocate if self._weights else self.empty
        packed = allocate((len(weights), *shape), weights.dtype)
        for panels, weight in zip(packed, weights, strict=True):
            self.run(_native.pack, panels, weight.contiguous(), gated)
        return packed

    def unpack(self, packed: Tensor, outputs: int, inputs: int, gated: bool) -> Tensor:
        """The stack that `pack` was given."""
        one = torch.empty(1, 1, dtype=torch.float32, device="cpu")
        halves, panel_rows = 1 + gated, self.machine.packed_shape(to_dlpack(one), False)[2]
        # [matrices, panels, steps, halves, rows, inputs in a step]
        units = packed.unflatten(3, (halves, panel_rows // halves, -1))
        padded = units.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return padded[:, :, : outputs // halves, :inputs].flatten(1, 2).contiguous()

    def end_loading(self) -> None:
        """What is packed from now on is copied over older weights, and must then be freed."""
        self._weights = None

    def close(self) -> None:
        self.machine.stop()
        self._weights = None
        if self._affinity:
            os.sched_setaffinity(0, self._affinity)
        _native.trim_heap()


def prepare_call(kernel: Kernel, arguments: Sequence[Any]) -> _native.Call:
    return kernel(*map(_exported, arguments))


def _exported(value: Any) -> Any:
    if isinstance(value, Tensor):
        return to_dlpack(value)
    return tuple(map(_exported, value)) if isinstance(value, tuple) else value


def runtime_of(platform: Platform) -> Runtime:
    runtime = getattr(platform, "runtime", None)
    assert isinstance(runtime, Runtime)
    return runtime


def dtype_refusal(dtype: torch.dtype) -> str | None:
    supported = dtype in (torch.bfloat16, torch.float16, torch.float32)
    return None if supported else "it takes bfloat16, float16 and float32"


class NativeOp(Op):
    priority = 1

    def refusal(self) -> str | None:
        return dtype_refusal(getattr(self, "dtype", torch.float32))

    def setup(self, platform: Platform) -> None:
        self.runtime = runtime_of(platform)
