"""Whichever accelerator PyTorch drives, or else the CPU, with one kernel of its own.

Every other op runs as its reference, which is plain PyTorch.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, accelerator

from vllm.api import CacheConfig, LinearOp, Op, Platform, PlatformDefaults, hookimpl

_CACHE_SHARE = 0.5  # Of the memory that a step leaves free.


class TorchPlatform(Platform):
    priority = -1  # Behind every other, so it runs only for `device="example"`.

    def __init__(self) -> None:
        self.device = accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    @classmethod
    def defaults(cls, serving: bool) -> PlatformDefaults:
        """The reference attention takes a request at a time, so large batches gain little."""
        return PlatformDefaults(max_num_seqs=32, max_num_batched_tokens=512 if serving else 2048)

    @classmethod
    def describe(cls) -> dict[str, str]:
        return {"Device": cls().device.type}

    def free_memory(self) -> int:
        if self.device.type == "cpu":
            return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        return accelerator.get_memory_info()[0]

    def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
        if config.kv_cache_memory_bytes:
            return config.kv_cache_memory_bytes
        run_largest_step()  # An accelerator's allocator keeps what the step took.
        return int(self.free_memory() * (config.gpu_memory_utilization or 1) * _CACHE_SHARE)

    def close(self) -> None:
        if self.device.type != "cpu":
            accelerator.empty_cache()


class TransposedLinear(LinearOp):
    """Lays the weight out once, as the device's product wants it."""

    def refusal(self) -> str | None:
        return "it has no bias" if self.bias else None  # The reference then serves the layer.

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        return tensors["weight"].T.contiguous()

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        return x @ weights

    def row_reader(self, weights: Any) -> Callable[[Tensor], Tensor]:
        """So that a tied embedding needs no copy of its own."""
        return lambda index: weights.index_select(1, index).T.contiguous()


@hookimpl
def vllm_kernels(platform: Platform) -> list[type[Op]]:
    return [TransposedLinear] if isinstance(platform, TorchPlatform) else []
