"""The CPU as a device."""

from __future__ import annotations

import logging
import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Self

import torch

from vllm.api import CacheConfig, Card, Platform, PlatformDefaults, StepShape
from vllm_cpu import threads
from vllm_cpu.memory import available_bytes
from vllm_cpu.pages import discard

if TYPE_CHECKING:
    from vllm_cpu.graphs import Graphs, Step
    from vllm_cpu.runtime import Runtime

logger = logging.getLogger(__name__)

_CACHE_SHARE = 0.5  # Of free memory. Pages are taken only as blocks are written.
_DECODE_SIZES = (*range(1, 64), *range(64, 128, 2), *range(128, 513, 4))  # Padding costs here.
_NO_KERNELS = "torch"
_MIN_RANKS = 4  # So that a small machine can try out each kind of parallelism.


@cache
def _instruction_sets() -> list[str]:
    """Best first."""
    try:
        from vllm_cpu._native import instruction_sets
    except ImportError as error:
        logger.warning(
            "The native CPU kernels are missing (%s), so PyTorch's slower ops run instead. For the "
            "fast path, install a C++20 compiler and Python's headers, then install this package "
            "again with --no-cache-dir.",
            error,
        )
        return [_NO_KERNELS]
    return [*instruction_sets(), _NO_KERNELS]


def instruction_set() -> str:
    value = os.environ.get("VLLM_CPU_ISA", "")
    name = value.strip().lower() or "auto"
    if name == _NO_KERNELS:
        return name
    if name not in (choices := ["auto", *_instruction_sets()]):
        raise ValueError(f"VLLM_CPU_ISA must be one of {', '.join(choices)} here, got {value!r}.")
    return choices[1] if name == "auto" else name


class CpuPlatform(Platform):
    device = torch.device("cpu")
    batch_invariant = True
    can_release = True
    runtime: Runtime | None = None
    _graphs: Graphs | None = None
    _ranks = 1  # That share this machine's memory.

    def __init__(self) -> None:
        if (name := instruction_set()) != _NO_KERNELS:
            from vllm_cpu.graphs import Graphs
            from vllm_cpu.runtime import Runtime

            self.runtime = Runtime(name)
            self._graphs = Graphs(self.runtime)
            self.attention_backends = ("cpu",)

    @classmethod
    def defaults(cls, serving: bool) -> PlatformDefaults:
        if serving:
            return PlatformDefaults(max_num_seqs=128, max_num_batched_tokens=512)
        return PlatformDefaults()

    @classmethod
    def describe(cls) -> dict[str, str]:
        return {
            "CPU": f"{platform.machine()}, {instruction_set()} kernels",
            "Threads": str(len(threads.bound_cpus()) or threads.thread_count()),
        }

    @classmethod
    def device_count(cls) -> int:
        return max(len(threads.allowed_cpus()), _MIN_RANKS)

    @classmethod
    def for_rank(cls, index: int, count: int) -> Self:
        threads.share_among(index, count)
        own = cls()
        own._ranks = count
        return own

    def free_memory(self) -> int:
        return available_bytes() // self._ranks

    def card(self) -> Card:
        return replace(super().card(), cache_share=_CACHE_SHARE)

    def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
        if self.runtime:
            self.runtime.end_loading()
        if config.kv_cache_memory_bytes:
            return config.kv_cache_memory_bytes
        if gibibytes := os.environ.get("VLLM_CPU_KVCACHE_SPACE", "").strip():
            try:
                return int(float(gibibytes) * 2**30)
            except (ValueError, OverflowError):
                raise ValueError(
                    f"VLLM_CPU_KVCACHE_SPACE must be a number of GiB, got {gibibytes!r}."
                ) from None
        return int(self.free_memory() * (config.gpu_memory_utilization or 1) * _CACHE_SHARE)

    def graph_shapes(self) -> Sequence[StepShape]:
        decoding = [StepShape(tokens, True) for tokens in _DECODE_SIZES]
        verifying = [StepShape(tokens, False, True) for tokens in _DECODE_SIZES[1:]]
        return decoding + verifying if self.runtime else []

    def capture(self, step: Step) -> Step | None:
        return self._graphs.capture(step) if self._graphs else None

    def batch_variance(self, step: Step) -> str | None:
        return self._graphs.foreign_op(step) if self._graphs else "PyTorch's ops"

    def release(self, tensors: Sequence[torch.Tensor], keep: bool) -> Callable[[], None]:
        """What is to be kept is on the host already. Pages come back as they are written."""
        for tensor in () if keep else tensors:
            discard(tensor)
        return lambda: None

    def close(self) -> None:
        self._graphs = None
        if self.runtime:
            self.runtime.close()
