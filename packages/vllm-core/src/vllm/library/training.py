"""What `LLM` and `LLMEngine` offer a trainer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, TypeVar

from vllm import checks

if TYPE_CHECKING:
    from vllm.engine.core import Engine
    from vllm.layers.model import CausalLM
    from vllm.weights.named import NamedTensors

T = TypeVar("T")


class TrainingMethods(ABC):
    _weight_version = "default"

    @abstractmethod
    def hold_engine(self) -> AbstractContextManager[Engine]:
        """For a call that neither another thread nor Ctrl-C may cut into."""

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """Replace any of the checkpoint's tensors in place, on every rank. Returns their names.

        A dict or a list is checked before any of it is written. An iterator is taken a tensor at
        a time, and if it fails part-way, the engine refuses requests until those are loaded again.
        """
        with self.hold_engine() as engine:
            return engine.load_weights(weights)

    def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of each rank's worker, or a function that takes the worker first."""
        with self.hold_engine() as engine:
            return engine.collective_rpc(method, timeout, args, kwargs)

    def apply_model(self, func: Callable[[CausalLM], T]) -> list[T]:
        """Call `func` on each rank's part of the model."""
        return self.collective_rpc("apply_model", args=(func,))

    def init_weight_transfer_engine(self, request: Any) -> None:
        """Join the process group of a trainer, which `request`'s `init_info` describes."""
        with self.hold_engine() as engine:
            engine.init_weight_transfer_engine(request)

    def shutdown_weight_transfer_engine(self) -> None:
        with self.hold_engine() as engine:
            engine.shutdown_weight_transfer_engine()

    def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Nothing is generated until `finish_weight_update`."""
        if not is_checkpoint_format:
            checks.unsupported("is_checkpoint_format", "update in a kernel's own layout")
        with self.hold_engine() as engine:
            engine.start_weight_update()

    def update_weights(self, request: Any) -> None:
        """Receive the tensors that `request`'s `update_info` lists, from the trainer's group."""
        with self.hold_engine() as engine:
            engine.update_weights(request)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        with self.hold_engine() as engine:
            engine.finish_weight_update()
        if weight_version is not None:
            self.update_weight_version(weight_version)

    def update_weight_version(self, new_version: str) -> None:
        self._weight_version = checks.text("new_version", new_version)

    def get_weight_version(self) -> str:
        """The trainer's own label for the weights."""
        return self._weight_version

    def reset_encoder_cache(self) -> None:
        with self.hold_engine() as engine:
            engine.reset_encoder_cache()

    reset_mm_cache = reset_encoder_cache
