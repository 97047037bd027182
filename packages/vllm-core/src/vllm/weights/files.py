"""Checkpoints in Transformers' layout: one file or indexed shards, in a folder or on the hub."""

import pickle
import posixpath
import re
from abc import abstractmethod
from collections.abc import Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import ClassVar

import safetensors.torch
import torch
from torch import Tensor

from vllm import checks
from vllm.config import ModelConfig
from vllm.config.formats import detect_format
from vllm.exceptions import CheckpointError
from vllm.plugins.kinds import WEIGHT_LOADERS
from vllm.weights.loader import WeightLoader
from vllm.weights.slots import Slots

_THREADS = 8  # Reads and copies overlap.
_BATCH_BYTES = 32 << 20
_INDEX = ".index.json"
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+(?=\.\w+$)")


class FileLoader(WeightLoader):
    filename: ClassVar[str]
    other_names: ClassVar[str]  # A pattern for what other tools call it.

    def __init__(self, config: ModelConfig, folder: str = "") -> None:
        super().__init__(config)
        self._folder, self._name = folder, posixpath.join(folder, self.filename)
        stated = None if folder else getattr(config.hf_config, "transformers_weights", None)
        self._stated = stated is not None
        if self._stated:
            if not re.fullmatch(r"(\w[\w.-]*/)*\w[\w.-]*", str(stated)):
                checks.refuse("transformers_weights", stated, "a file in the model's folder")
            self._name = str(stated).removesuffix(_INDEX)

    @abstractmethod
    def map_file(self, path: Path) -> dict[str, Tensor]:
        """A file's tensors, whose contents are read only when touched."""

    def catalog(self) -> dict[str, Tensor]:
        files = self._map_files().values()
        return {self.rename(name): x.to("meta") for file in files for name, x in file.items()}

    def rename(self, name: str) -> str:
        """A stored tensor's name in Transformers' layout, which is the one that models expect."""
        return name

    def read(self, path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Some of a mapped file's tensors, about to be copied."""
        return tensors

    def _map_files(self) -> dict[Path, dict[str, Tensor]]:
        if not (paths := self.find_files() or self.find_renamed()):
            raise CheckpointError(
                f"{self.config.model!r} has no {self._name} and no index of shards. Check the "
                "model's name and load_format; load_format='dummy' runs on random weights."
            )
        return {path: self.map_file(path) for path in paths}

    def fill(self, slots: Slots) -> None:
        files = self._map_files()
        names = {name: self.rename(name) for file in files.values() for name in file}
        shapes = ((names[name], x.shape) for file in files.values() for name, x in file.items())
        matched = slots.match(shapes)
        targets = {name: matched[new] for name, new in names.items() if new in matched}

        def copy(path: Path, batch: dict[str, Tensor]) -> None:
            for name, tensor in self.read(path, batch).items():
                targets[name].copy_(tensor)

        with ThreadPoolExecutor(_THREADS) as pool:
            for path in list(files):  # A file's pages leave this process once it is copied.
                list(pool.map(partial(copy, path), _batches(files.pop(path), targets)))

    def find_files(self) -> list[Path]:
        return self._find(self._name) if self._name.endswith(Path(self.filename).suffix) else []

    def list_renamed(self) -> dict[str, list[str]]:
        """The checkpoints that a model has under other names, each with its files."""
        shards: dict[str, list[str]] = {}
        for name in () if self._stated else self.config.files.names(self._folder):
            whole = _SHARD_NUMBER.sub("", name).removesuffix(_INDEX)
            base = posixpath.basename(whole)
            if fnmatch(base, self.other_names) and not base.startswith(("adapter_", ".")):
                shards.setdefault(whole, []).append(name)
        # Beside a file such as gptq_model-4bit.safetensors, others hold something else.
        return {name: shards[name] for name in shards if "model" in Path(name).name} or shards

    def find_renamed(self) -> list[Path]:
        """The one checkpoint that a model has under another name, whole or in shards."""
        model, shards = self.config.files, self.list_renamed()
        if len(shards) > 1:
            raise CheckpointError(
                f"{model.name!r} has several checkpoints: {', '.join(shards)}. Name one as "
                "transformers_weights, in hf_overrides."
            )
        for whole, names in shards.items():
            return self._find(whole) or [path for path in map(model.find, names) if path]
        return []

    def _find(self, whole: str) -> list[Path]:
        """That file, or the shards that its index lists."""
        model = self.config.files
        if path := model.find(whole):
            return [path]
        index_name = whole + _INDEX
        if (index := model.read_json(index_name)) is None:
            return []
        shards = index.get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(s, str) for s in shards.values()):
            raise CheckpointError(f"{index_name} must have a weight_map from tensors to files.")
        names = sorted({posixpath.join(self._folder, name) for name in shards.values()})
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
    other_names = "*.safetensors"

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
    other_names = "gptq_model*.bin"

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

    def catalog(self) -> dict[str, Tensor] | None:
        return self._choose().catalog()

    def fill(self, slots: Slots) -> None:
        self._choose().fill(slots)

    def _choose(self) -> WeightLoader:
        loaders = [kind(self.config, self._folder) for kind in (SafetensorsLoader, PickleLoader)]
        if usual := next((loader for loader in loaders if loader.find_files()), None):
            return usual
        if found := detect_format(loaders[0].list_renamed(), "weight_files"):
            return WEIGHT_LOADERS.load(found)(self.config)
        return next((loader for loader in loaders if loader.find_renamed()), loaders[0])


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
