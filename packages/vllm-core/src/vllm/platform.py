"""What the engine needs from a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from vllm.config import CacheConfig, EngineConfig
from vllm.exceptions import PluginError
from vllm.sharding.group import Group


@dataclass(frozen=True, kw_only=True)
class PlatformDefaults:
    """Values for the engine arguments that the user left unset."""

    block_size: int = 16
    max_num_seqs: int = 256
    max_num_batched_tokens: int = 2048
    streaming_step_tokens: int = 0
    async_scheduling: bool = False


@dataclass(frozen=True, kw_only=True)
class Card:
    """What `vllm plan` needs to know of a device, which may not be here."""

    name: str
    memory: int  # Bytes for the weights, the cache and a step.
    defaults: PlatformDefaults  # When serving.
    bandwidth: float = 0  # Bytes a second.
    flops: float = 0  # A second, in dense 16-bit matmuls.
    cache_share: float = 1  # Of the memory that is left.
    float32_as: torch.dtype = torch.float32  # As `Platform.auto_dtype`.
    lacks: tuple[torch.dtype, ...] = ()


class StepShape(NamedTuple):
    """All that a captured graph may depend on. Smaller batches are padded to fit it."""

    tokens: int
    decode_only: bool  # Each request brings exactly one token.
    verifying: bool = False  # Requests bring a few each, too few for a prefill kernel.


class Platform(ABC):
    """A kind of device. With only `device` and `cache_budget`, it runs every model.

    Each engine makes an instance of its own.
    """

    priority: ClassVar[int] = 0  # The highest that is available is the default.
    attention_backends: Sequence[str] = ()  # Tried in order, before the reference.
    executor: ClassVar[str] = "uni"  # The default, for one device.
    collectives: ClassVar[str] = "gloo"  # The backend of torch.distributed.
    # If Ray counts its devices: under what name, and the variable by which it assigns them.
    ray_devices: ClassVar[tuple[str, str] | None] = None
    cards: ClassVar[Sequence[Card]] = ()  # That `vllm plan` knows by name.
    # Whether its kernels give a request the same bits in any batch. See `batch_variance` too.
    batch_invariant: ClassVar[bool] = False
    # Whether it has `release`. If not, an engine sleeps by closing, and wakes by starting again.
    can_release: ClassVar[bool] = False
    device: torch.device

    @classmethod
    def unavailable(cls) -> str | None:
        """Why this machine can't use the platform, if it can't."""
        return None

    @classmethod
    def defaults(cls, serving: bool) -> PlatformDefaults:
        """`serving` says that requests arrive over time, so latency counts too."""
        return PlatformDefaults()

    @classmethod
    def auto_dtype(cls, checkpoint_dtype: torch.dtype) -> torch.dtype:
        """What `dtype="auto"` means for a checkpoint."""
        return checkpoint_dtype

    @classmethod
    def describe(cls) -> dict[str, str]:
        """The hardware, for reports."""
        return {}

    @classmethod
    def device_count(cls) -> int:
        """The most ranks on this machine."""
        return 1

    @classmethod
    def for_rank(cls, index: int, count: int) -> Self:
        """An instance on the device `index`, in one of this machine's `count` ranks' processes."""
        return cls()

    def group(self, handle: Any, config: EngineConfig) -> Group:
        """Called together by the ranks of the process group `handle`."""
        return Group(handle)

    def lacks(self, dtype: torch.dtype) -> bool:
        """Whether the device has no use of an 8-bit float type."""
        return False

    def free_memory(self) -> int | None:
        """Bytes that the weights may take, if that is known."""
        return None

    def card(self) -> Card:
        """This device as it is now. `vllm plan` measures the speeds."""
        if (memory := self.free_memory()) is None:
            raise PluginError("This platform doesn't know its memory. Name a card.")
        return Card(
            name=next(iter(self.describe().values()), "this device"),
            memory=memory,
            defaults=self.defaults(serving=True),
            float32_as=self.auto_dtype(torch.float32),
            lacks=tuple(filter(self.lacks, (torch.float8_e4m3fn, torch.float8_e5m2))),
        )

    @abstractmethod
    def cache_budget(self, config: CacheConfig, run_largest_step: Callable[[], None]) -> int:
        """Bytes that the cache may take, now that the weights are loaded.

        `config.kv_cache_memory_bytes`, if set, is the user's answer. `run_largest_step` shows the
        peak memory of a step, and makes kernels that compile on first use do so.
        """

    def upload(self, array: np.ndarray, out: torch.Tensor | None = None) -> torch.Tensor:
        """Copy to the device, in order with its other work. The caller may then reuse `array`."""
        source = torch.from_numpy(array)
        return source.to(self.device, copy=True) if out is None else out.copy_(source)

    def download(self, tensor: torch.Tensor) -> Callable[[], np.ndarray]:
        """Start a copy to the host. The result waits for that copy, but for no later work."""
        array = tensor.cpu().numpy()
        return lambda: array

    def graph_shapes(self) -> Sequence[StepShape]:
        """The shapes worth a graph from `capture`."""
        return ()

    def capture(self, step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor] | None:
        """Capture `step` as a graph, and return a function that replays it, or else None.

        The step reads its inputs from fixed addresses. Its result must last until the next replay
        of any graph.
        """
        return None

    def batch_variance(self, step: Callable[[], torch.Tensor]) -> str | None:
        """If `batch_invariant`: what in `step` isn't the work of such kernels, if anything."""
        return None

    def release(self, tensors: Sequence[torch.Tensor], keep: bool) -> Callable[[], None]:
        """Give back their memory, until the function returned is called.

        Their values come back too if `keep`. That function raises `NotEnoughMemoryError`, and can
        be called again, if they no longer fit.
        """
        raise NotImplementedError

    def drop_graphs(self) -> bool:
        """Before `release`, if that moves tensors: free all graphs, and return True."""
        return False

    def tune(self) -> str:
        """Time the settings of the kernels bound so far, save the best, and say what was done."""
        return "This platform has nothing to tune."

    def close(self) -> None:  # noqa: B027
        """Give back memory and threads. The engine has dropped its tensors by now."""
