"""What runs the engine's steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from vllm import checks
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.exceptions import PluginError
from vllm.plugins.kinds import PLATFORMS
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks
from vllm.types.adapters import AdapterTargets

if TYPE_CHECKING:
    from vllm.engine.control import RankControl


class Executor(ABC):
    """Runs steps strictly in order, so a block or a row that one step frees is safe in the next."""

    cache_layout: CacheLayout
    kernels: Sequence[str] = ()  # Which implementation each op got, a line each.
    adapter_targets: AdapterTargets | None = None  # With `enable_lora`, if it runs adapters.
    supports_logits_processors: bool = True  # Whether it can run a request's `logits_processors`.
    failure_fd: int | None = None  # A file descriptor that is readable once `check` would raise.
    has_controls: bool = False  # Whether it has `on_ranks`, which trainers need.
    control: "RankControl | None" = None  # If its one rank is in this process.
    lockstep: bool = False  # Other engines must plan the same steps, so no clock may have a say.

    @classmethod
    def check_parallel(cls, config: EngineConfig) -> None:
        """Refuse sizes that can't work. Called before loading, if they need several devices."""
        parallel, device = config.parallel_config, config.device_config
        if parallel.world_size > 1:
            expected = f"one that runs {parallel.world_size} ranks, such as mp or ray"
            checks.refuse("distributed_executor_backend", device.executor, expected)
        if parallel.devices > (maximum := PLATFORMS.load(device.platform).device_count()):
            expected = f"at most {maximum}, the number of devices here"
            checks.refuse("data_parallel_size", parallel.devices, expected)

    @abstractmethod
    def __init__(self, config: EngineConfig) -> None:
        """Load the model and set the cache aside."""

    @abstractmethod
    def forward(self, plan: StepPlan) -> None:
        """Start running the model. `sample` is called once before the next `forward`."""

    def draft_tokens(self) -> dict[int, list[int]]:
        """Between `forward` and `sample`: wait for what `StepResult.draft_tokens` will hold."""
        return {}

    @abstractmethod
    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        """Start sampling the latest step's tokens. The function returned waits for them.

        Those are called in order, and before the next `sample` unless there are over two stages.
        """

    def on_ranks(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """Between steps: call a method of each rank's `RankControl`. An error harms no rank."""
        if self.control is None:
            raise PluginError(f"{type(self).__name__} can't update weights or call into workers.")
        return [getattr(self.control, method)(*args)]

    def check(self) -> None:  # noqa: B027
        """Raise if it has failed between steps."""

    @abstractmethod
    def close(self) -> None:
        """Give back memory and processes."""
