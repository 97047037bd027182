"""What GPUs have in common: asynchronous copies, memory sizing and CUDA graphs."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from vllm.api import (
    CacheConfig,
    Card,
    EngineConfig,
    Group,
    NotEnoughMemoryError,
    Platform,
    PlatformDefaults,
    StepShape,
)
from vllm_kernels_triton.sleep import Released
from vllm_kernels_triton.tuning import Tuning

_GIB = 2**30
_RESERVE = _GIB  # For graphs, and libraries' workspaces.
_CONTEXT = _GIB * 6 // 10  # What the driver takes for a process.
_DECODE_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))
VERIFYING_SIZES = (2, 4, 8, 16, 32, 48, 64)
_MIXED_SIZES = (32, 64, *range(128, 512, 64), *range(512, 1025, 128))


def _defaults(memory: float, serving: bool) -> PlatformDefaults:
    large = memory >= 70 * _GIB
    offline_tokens, serving_tokens = (16384, 8192) if large else (8192, 2048)
    return PlatformDefaults(
        block_size=64,
        max_num_seqs=1024 if large else 256,
        max_num_batched_tokens=serving_tokens if serving else offline_tokens,
        streaming_step_tokens=384,  # Whole GEMM tiles, and about two decode steps long.
        async_scheduling=True,
    )


def gpu_card(name: str, gib: float, tb_per_second: float, tflops: float, fp8: bool = True) -> Card:
    """From the memory that the driver reports, and the maker's peak speeds."""
    return Card(
        name=name,
        memory=int(gib * _GIB) - _CONTEXT - _RESERVE,
        defaults=_defaults(gib * _GIB, serving=True),
        bandwidth=tb_per_second * 1e12,
        flops=tflops * 1e12,
        float32_as=torch.bfloat16,
        lacks=() if fp8 else (torch.float8_e4m3fn,),
    )


class _Replay:
    def __init__(self, graph: torch.cuda.CUDAGraph, result: Tensor) -> None:
        self._graph, self._result = graph, result

    def __call__(self) -> Tensor:
        self._graph.replay()
        return self._result

    def drop(self) -> None:
        del self._graph, self._result


class GpuPlatform(Platform):
    """A device that PyTorch drives as "cuda". A hardware package subclasses it."""

    priority = 10
    collectives: ClassVar[str] = "nccl"
    ray_devices: ClassVar = "GPU", "CUDA_VISIBLE_DEVICES"
    attention_backends: Sequence[str] = ("triton", "triton_mla", "triton_dual_chunk")
    can_release = True
    _step_bytes = 0  # What the largest step takes, if the cache was sized by that.

    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self._graph_pool = torch.cuda.graph_pool_handle()
        self._capture_stream = torch.cuda.Stream()
        self._replays: WeakSet[_Replay] = WeakSet()
        torch.cuda.empty_cache()
        self._allocated_before = torch.cuda.memory_allocated()

    @cached_property
    def tuning(self) -> Tuning:
        return Tuning(sms=torch.cuda.get_device_properties().multi_processor_count)

    @cached_property
    def act_quants(self) -> dict[int, Any]:
        """By their number of inputs, how the model's 8-bit matmuls want activations."""
        return {}

    @cached_property
    def workspace(self) -> tuple[Tensor, Tensor]:
        """For split-K matmuls: partial sums, and counters at zero."""
        sms = self.tuning.sms
        counters = torch.zeros(4 * sms, dtype=torch.int32, device=self.device)
        return torch.empty(sms * 2**15, device=self.device), counters

    @classmethod
    def defaults(cls, serving: bool) -> PlatformDefaults:
        return _defaults(torch.cuda.get_device_properties().total_memory, serving)

    @classmethod
    def auto_dtype(cls, checkpoint_dtype: torch.dtype) -> torch.dtype:
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            return torch.float16
        return torch.bfloat16 if checkpoint_dtype == torch.float32 else checkpoint_dtype

    @classmethod
    def describe(cls) -> dict[str, str]:
        card = torch.cuda.get_device_properties()
        return {"GPU": f"{card.name}, {card.total_memory / _GIB:.0f} GiB"}

    @classmethod
    def device_count(cls) -> int:
        return torch.cuda.device_count()

    @classmethod
    def for_rank(cls, index: int, count: int) -> Self:
        torch.cuda.set_device(index)
        return cls()

    def group(self, handle: Any, config: EngineConfig) -> Group:
        return Group(handle, capturable=True)

    def lacks(self, dtype: torch.dtype) -> bool:
        return dtype == torch.float8_e4m3fn and not self.tuning.fp8

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def card(self) -> Card:
        return replace(super().card(), memory=self.free_memory() - _RESERVE)

    def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_reserved()
        run_largest_step()
        if config.kv_cache_memory_bytes:
            return config.kv_cache_memory_bytes
        # Steps of other sizes leave gaps in the allocator's pool.
        step = self._step_bytes = int(1.25 * (torch.cuda.max_memory_reserved() - before))
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        if config.gpu_memory_utilization is not None:
            held = torch.cuda.memory_allocated() - self._allocated_before
            free = min(free, int(total * config.gpu_memory_utilization) - held)
        return free - step - _RESERVE

    def upload(self, array: np.ndarray, out: Tensor | None = None) -> Tensor:
        # PyTorch's pool doesn't reuse pinned memory until the copy from it is done.
        pinned = torch.empty(array.shape, dtype=torch.from_numpy(array).dtype, pin_memory=True)
        pinned.numpy()[...] = array  # PyTorch's own copy would wake its threads, which then spin.
        if out is None:
            return pinned.to(self.device, non_blocking=True)
        return out.copy_(pinned, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], np.ndarray]:
        pinned, done = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        done.record(torch.cuda.current_stream(self.device))

        def wait() -> np.ndarray:
            done.synchronize()
            return pinned.numpy()

        return wait

    def graph_shapes(self) -> Sequence[StepShape]:
        decode = [StepShape(tokens, True) for tokens in _DECODE_SIZES]
        verifying = [StepShape(tokens, False, True) for tokens in VERIFYING_SIZES]
        return decode + verifying + [StepShape(tokens, False) for tokens in _MIXED_SIZES]

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), self._capture_stream
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # Kernels compile and load on first use, which can't be captured.
            # `torch.cuda.graph` would also collect garbage and empty the allocator, each time.
            graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
            try:
                result = step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        self._replays.add(replay := _Replay(graph, result))
        return replay

    def drop_graphs(self) -> bool:
        torch.cuda.synchronize(self.device)
        while self._replays:
            self._replays.pop().drop()
        self._graph_pool = torch.cuda.graph_pool_handle()  # A pool ends with its last graph.
        return True

    def release(self, tensors: Sequence[Tensor], keep: bool) -> Callable[[], None]:
        released = Released(tensors, keep)
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        return partial(self._restore, released)

    def _restore(self, released: Released) -> None:
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info(self.device)[0]
        with suppress(torch.OutOfMemoryError):
            released.allocate()
            if torch.cuda.mem_get_info(self.device)[0] >= self._step_bytes:
                return released.fill()
        released.free()
        torch.cuda.empty_cache()
        raise NotEnoughMemoryError(
            f"Waking takes {(released.bytes + self._step_bytes) / _GIB:.1f} GiB, and the device "
            f"has {free / _GIB:.1f} GiB free. Free some memory and try again, or start with a "
            "lower gpu_memory_utilization."
        )

    def close(self) -> None:
        vars(self).pop("workspace", None)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
