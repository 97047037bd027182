"""What the engine asks of each rank between steps."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from vllm import checks
from vllm.config import EngineConfig
from vllm.engine.worker import Worker, worker_class
from vllm.exceptions import VLLMValidationError
from vllm.platform import Platform
from vllm.runner.runner import Runner
from vllm.runner.sleep import Sleeper
from vllm.weights.ledger import Refusal
from vllm.weights.named import NamedTensors
from vllm.weights.transfer import Rendezvous, TensorSpec, TransferGroup

_KEEP_THE_LEDGER = "load_weights", "reload_weights"  # Unless an extension overrides them.


class WeightStatus(NamedTuple):
    changed: bool  # Since the last was asked for.
    updating: bool
    refusal: Refusal | None


class RankControl:
    """An executor's `on_ranks` calls these methods."""

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        runner: Runner,
        rank: int = 0,
        local_rank: int = 0,
    ) -> None:
        self.worker = worker_class(config)(
            vllm_config=config,
            model=runner.model,
            device=platform.device,
            rank=rank,
            local_rank=local_rank,
        )
        self.reloader = runner.model.reloader
        self._runner, self._sleeper = runner, Sleeper(runner, platform)
        parallel = config.parallel_config
        self._place = (parallel.replica or 0) * parallel.world_size + rank  # Among all replicas'.
        self._device = platform.device
        self._group: TransferGroup | None = None
        self._framed = False

    def call(
        self, method: str | Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        """The caller's own code may write to any tensor, so it counts as an update."""
        if not isinstance(method, str):
            self.reloader.ledger.touch()
            return method(self.worker, *args, **kwargs)
        found = None if method.startswith("_") else getattr(type(self.worker), method, None)
        if not callable(found):
            checks.refuse("method", method, "a method of the worker or of worker_extension_cls")
        if method not in _KEEP_THE_LEDGER or not found.__module__.startswith("vllm."):
            self.reloader.ledger.touch()
        return getattr(self.worker, method)(*args, **kwargs)

    def settle(self) -> WeightStatus:
        ledger, refusal = self.reloader.ledger, self.reloader.settle()
        if changed := ledger.changed:
            self._runner.forget()
            ledger.changed = False
        return WeightStatus(changed, ledger.updating, refusal)

    def forget(self) -> None:
        self._runner.forget()

    def begin_update(self) -> None:
        self.reloader.break_off("another began before it was finished")
        self.reloader.ledger.begin()

    def end_update(self) -> None:
        self.reloader.ledger.end()

    def break_off(self, cause: str) -> None:
        self.reloader.break_off(cause)

    def check(self, shapes: Mapping[str, Sequence[int]]) -> None:
        self.reloader.check_shapes(shapes)

    def load(self, weights: NamedTensors) -> set[str]:
        return self.reloader.load_weights(weights)

    def connect(self, host: str, port: int, offset: int, world_size: int, framed: bool) -> None:
        self.disconnect()
        rendezvous = Rendezvous(host, port, offset + self._place, world_size)
        self._group, self._framed = TransferGroup(rendezvous, self._device), framed

    def disconnect(self) -> None:
        group, self._group = self._group, None
        if group is not None:
            group.destroy()

    def refuse_transfer(self, reason: str) -> None:
        if self._group and self._framed:
            self._group.refuse(reason)

    def receive(self, specs: Mapping[str, TensorSpec]) -> None:
        if self._group is None:
            raise VLLMValidationError("No trainer is connected. Call init_weight_transfer_engine.")
        self.reloader.announce({name: spec.shape for name, spec in specs.items()})
        try:
            self.reloader.load_weights(self._group.receive(specs, self._framed))
        except BaseException:
            self.disconnect()  # Its members no longer agree on what comes next.
            raise

    def sleep(self, level: int) -> None:
        self.reloader.break_off("the engine was put to sleep")
        self._sleeper.sleep(level)

    def wake_up(self, tags: Collection[str]) -> None:
        self._sleeper.wake_up(tags)
        ledger = self.reloader.ledger
        if ledger.invalid and ledger.from_files and not self.reloader.asleep:
            try:
                Worker.reload_weights(self.worker)
            finally:
                ledger.from_files = True

    def capture(self) -> None:
        self._sleeper.capture()
