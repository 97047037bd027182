"""Checkpoints in Transformers' layout: one file or indexed shards, in a folder or on the hub."""

import pickle
import posixpath
from abc import abstractmethod
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar

import safetensors.torch
import torch
from torch import Tensor

from vllm.config import ModelConfig
from vllm.exceptions import CheckpointError
from vllm.weights.loader import WeightLoader
from vllm.weights.slots import Slots

_THREADS = 8  # Reads and copies overlap.
_BATCH_BYTES = 32 << 20


class FileLoader(WeightLoader):
    filename: ClassVar[str]

    def __init__(self, config: ModelConfig, folder: str = "") -> None:
        super().__init__(config)
        self._name = posixpath.join(folder, self.filename)

    @abstractmethod
    def map_file(self, path: Path) -> dict[str, Tensor]:
        """A file's tensors, whose contents are read only when touched."""

    def catalog(self) -> dict[str, Tensor]:
        files = self._map_files().values()
        return {name: each.to("meta") for file in files for name, each in file.items()}

    def read(self, path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of a mapped file's tensors, about to be copied."""
        return tensors

    def _map_files(self) -> dict[Path, dict[str, Tensor]]:
        if not (paths := self.find_files()):
            raise CheckpointError(
                f"{self.config.model!r} has no {self._name} and no index of shards. Check the "
                "model's name and load_format; load_format='dummy' runs on random weights."
            )
        return {path: self.map_file(path) for path in paths}

    def fill(self, slots: Slots) -> None:
        files = self._map_files()
        shapes = ((name, each.shape) for file in files.values() for name, each in file.items())
        targets = slots.match(shapes)

        def copy(path: Path, batch: dict[str, Tensor]) -> None:
            for name, tensor in self.read(path, batch).items():
                targets[name].copy_(tensor)

        with ThreadPoolExecutor(_THREADS) as pool:
            for path in list(files):  # A file's pages leave this process once it is copied.
                list(pool.map(partial(copy, path), _batches(files.pop(path), targets)))

    def find_files(self) -> list[Path]:
        model = self.config.files
        if path := model.find(self._name):
            return [path]
        index_name = f"{self._name}.index.json"
        if (index := model.read_json(index_name)) is None:
            return []
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise CheckpointError(f"{index_name} must have a weight_map from tensors to files.")
        names = sorted(set(shards.values()))
        with ThreadPoolExecutor(_THREADS) as pool:
            paths = list(pool.map(model.find, names))
        if missing := [name for name, path in zip(names, paths, strict=True) if path is None]:
            raise CheckpointError(
                f"{model.name!r} lacks {', '.join(missing)}, which {index_name} lists. "
                "Download the model again."
            )
        return [path for path in paths if path]


class SafetensorsLoader(FileLoader):
    filename = "model.safetensors"

    def map_file(self, path: Path) -> dict[str, Tensor]:
        with _reading(path, safetensors.SafetensorError):
            return safetensors.torch.load_file(path)

    def read(self, path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Mapped anew, so that their pages leave this process sooner than the whole file's."""
        with _reading(path, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in tensors}


class PickleLoader(FileLoader):
    """Loads tensors only, so a file can run no code."""

    filename = "pytorch_model.bin"

    def map_file(self, path: Path) -> dict[str, Tensor]:
        with _reading(path, pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
            with path.open("rb") as file:
                zipped = file.read(2) == b"PK"  # The format before PyTorch 1.6 can't be mapped.
            tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)
        if not isinstance(tensors, dict) or not all(map(torch.is_tensor, tensors.values())):
            raise CheckpointError(f"{path} must hold a dict of tensors, as `state_dict` gives.")
        return {name: tensor.detach() for name, tensor in tensors.items()}


class AutoLoader(WeightLoader):
    """Safetensors if the model has them. `folder` is one inside the model's."""

    def __init__(self, config: ModelConfig, folder: str = "") -> None:
        super().__init__(config)
        self._folder = folder

    def catalog(self) -> dict[str, Tensor]:
        return self._choose().catalog()

    def fill(self, slots: Slots) -> None:
        self._choose().fill(slots)

    def _choose(self) -> FileLoader:
        loaders = [kind(self.config, self._folder) for kind in (SafetensorsLoader, PickleLoader)]
        return next((loader for loader in loaders if loader.find_files()), loaders[0])


def _batches(file: dict[str, Tensor], wanted: Container[str]) -> Iterator[dict[str, Tensor]]:
    batch, size = {}, 0
    for name in filter(wanted.__contains__, file):
        batch[name], size = file[name], size + file[name].nbytes
        if size >= _BATCH_BYTES:
            yield batch
            batch, size = {}, 0
    yield batch


@contextmanager
def _reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    expected: tuple[type[Exception], ...] = OSError, *errors
    try:
        yield
    except expected as error:
        cause = str(error).partition("\n")[0]
        raise CheckpointError(
            f"{path} can't be read as weights. It may be cut short or damaged: download it again. "
            f"The cause: {cause}"
        ) from error
