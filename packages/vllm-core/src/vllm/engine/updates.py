"""The engine's methods for trainers: calls into its ranks, and new weights."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

from vllm import checks
from vllm.config import EngineConfig
from vllm.engine.executor import Executor
from vllm.exceptions import WeightsUnavailableError

if TYPE_CHECKING:
    from vllm.weights.ledger import Refusal
    from vllm.weights.named import NamedTensors

SLEEP_TAGS = "weights", "kv_cache"


class WeightUpdates(ABC):
    """An update is one call, or all between `start_weight_update` and `finish_weight_update`."""

    config: EngineConfig
    refusal: Refusal | None = None  # Why the weights can't be used now.
    _updating = False

    @abstractmethod
    def _between_steps(self) -> AbstractContextManager[Executor]:
        """No step is in flight inside, and what the ranks have changed is seen to afterwards."""

    def fault(self) -> str | None:
        """Why the weights can't be used, unless an update that is under way will mend that."""
        return self.refusal.reason if self.refusal and not self.refusal.temporary else None

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of each rank's worker, or a function that takes the worker first."""
        if not (isinstance(method, str) or callable(method)):
            checks.refuse("method", method, "a method's name or a function")
        if not isinstance(args, list | tuple):
            checks.refuse("args", args, "a list")
        if timeout is not None:
            checks.number("timeout", timeout, 0, 10**6, open_low=True)
        keywords = checks.mapping("kwargs", {} if kwargs is None else kwargs)
        with self._update() as executor:  # It may load weights, and then fail half-way.
            return executor.on_ranks("call", method, args, keywords, timeout=timeout)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """As `Reloader.load_weights`, on every rank."""
        from vllm.weights.named import batches

        names: set[str] = set()
        with self._update() as executor:
            if executor.control is not None:
                return executor.control.load(weights)
            for batch in batches(weights):
                executor.on_ranks("check", {name: tensor.shape for name, tensor in batch.items()})
                for name, tensor in batch.items():  # A view's pickle would hold all of its base.
                    executor.on_ranks("load", {name: tensor.to("cpu", copy=True)})
                names.update(batch)
        return names

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Join a trainer's process group, as `request`'s `init_info` describes it."""
        from vllm.engine.transfer_requests import read_init_info

        rendezvous = read_init_info(request, self.config.parallel_config.devices)
        with self._between_steps() as executor:
            executor.on_ranks("connect", *rendezvous)

    def shutdown_weight_transfer_engine(self) -> None:
        with self._between_steps() as executor:
            executor.on_ranks("break_off", "the trainer disconnected")
            executor.on_ranks("disconnect")

    def start_weight_update(self) -> None:
        with self._between_steps() as executor:
            executor.on_ranks("check", {})
            executor.on_ranks("begin_update")

    def update_weights(self, request: Any) -> None:
        """Receive from the trainer the tensors that `request`'s `update_info` lists."""
        from vllm.engine.transfer_requests import read_update_info

        with self._update() as executor:
            try:
                specs = read_update_info(request)
                executor.on_ranks("check", {name: spec.shape for name, spec in specs.items()})
            except ValueError as error:
                executor.on_ranks("refuse_transfer", str(error))
                raise
            executor.on_ranks("receive", specs)

    def finish_weight_update(self) -> None:
        """Raises if the engine can't generate with the weights that it now has."""
        with self._between_steps() as executor:
            executor.on_ranks("end_update")
        if self.refusal:
            raise WeightsUnavailableError(self.refusal.reason)

    @contextmanager
    def _update(self) -> Iterator[Executor]:
        """A failure on any rank breaks the update off on all."""
        with self._between_steps() as executor:
            if own := not self._updating:
                executor.on_ranks("begin_update")
            try:
                yield executor
            except BaseException as error:
                executor.on_ranks("break_off", f"{type(error).__name__}: {error}")
                raise
            if own:
                executor.on_ranks("end_update")
