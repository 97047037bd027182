"""Where weights come from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from vllm.config import ModelConfig
from vllm.exceptions import CheckpointError
from vllm.weights.slots import Slots


class WeightLoader(ABC):
    """A `load_format`."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @classmethod
    def unpack(cls, file: Path, tokenizer: bool) -> Path:
        """For a model that is one file: a folder with its config, and its tokenizer if asked."""
        raise CheckpointError(f"{str(file)!r} is a file. Pass the folder that holds the model.")

    def catalog(self) -> dict[str, Tensor] | None:
        """The stored tensors, on the meta device, for quantization methods. None if dummy."""
        raise CheckpointError(
            f"load_format={self.config.load_format!r} can't load a quantized model."
        )

    def peek(self, wanted: Callable[[str], bool]) -> dict[str, Tensor]:
        """The stored tensors whose names are `wanted`. By default, from a new loader's `fill`."""
        collector = _Collector(wanted)
        type(self)(self.config).fill(collector)
        return collector.tensors

    @abstractmethod
    def fill(self, slots: Slots) -> None:
        """Write every slot, or raise a `CheckpointError`."""


class _Collector(Slots):
    """Expects nothing, and keeps the wanted tensors that a loader offers."""

    def __init__(self, wanted: Callable[[str], bool]) -> None:
        super().__init__({}, ())
        self._wanted = wanted
        self.tensors: dict[str, Tensor] = {}

    def match(self, stored: Iterable[tuple[str, Sequence[int]]]) -> dict[str, Any]:
        keep, host = self.tensors.__setitem__, torch.device("cpu")
        return {
            name: SimpleNamespace(shape=shape, device=host, copy_=partial(keep, name))
            for name, shape in stored
            if self._wanted(name)
        }
