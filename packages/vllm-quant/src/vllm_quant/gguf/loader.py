"""Loads a model from a GGUF file, or from the parts of one.

Its header takes seconds to parse, so what that says is kept in the cache, as a model's folder.
"""

import json
import os
import uuid
from collections.abc import Callable
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import torch
from torch import Tensor

from vllm.api import CheckpointError, Slots, WeightLoader
from vllm_quant.gguf.architectures import architecture_of
from vllm_quant.gguf.blocks import RUNS
from vllm_quant.gguf.config import generation_config, model_config
from vllm_quant.gguf.header import Header, list_parts
from vllm_quant.gguf.tensors import Computed, Stored, Unread
from vllm_quant.gguf.tokenizer import tokenizer_files

_INDEX = "header.json"
_EDITION = 3  # Goes up when a header is read in a new way, so that kept folders are made again.


class GgufLoader(WeightLoader):
    # Matches the names of files that are published beside a model's, and aren't one.
    companions = r"mmproj|^mtp-|imatrix[a-z_]*\.gguf$"

    @classmethod
    def unpack(cls, file: Path, tokenizer: bool) -> Path:
        parts = list_parts(file)
        stamps = [(x.resolve(), x.stat().st_size, x.stat().st_mtime_ns) for x in parts]
        identity = stamps, metadata.version("vllm-quant"), _EDITION
        root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
        folder = root / "gguf" / sha256(repr(identity).encode()).hexdigest()[:32]
        if (folder / ("tokenizer.json" if tokenizer else _INDEX)).exists():
            return folder
        header = Header.read(parts)
        texts = {"config.json": json.dumps(model_config(header))}
        texts["generation_config.json"] = json.dumps(generation_config(header))
        texts[_INDEX] = header.to_json()
        if tokenizer:
            text, settings = tokenizer_files(header)
            texts |= {"tokenizer_config.json": json.dumps(settings), "tokenizer.json": text}
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for name, text in texts.items():  # In order, and each at once: others may be reading.
                draft = folder / uuid.uuid4().hex
                draft.write_text(text, encoding="utf-8")
                draft.replace(folder / name)
        except OSError as error:
            raise CheckpointError(
                f"The config of {file} can't be kept in {root}: {error}. Set VLLM_CACHE_ROOT to a "
                "folder that can be written."
            ) from error
        return folder

    def catalog(self) -> dict[str, Tensor]:
        tensors = self._tensors(lambda name: True)
        return {name: torch.empty(each.shape, device="meta") for name, each in tensors.items()}

    def fill(self, slots: Slots) -> None:
        tensors = self._tensors(lambda name: slots.renamed(name) in slots.by_name)
        targets = slots.match((name, each.shape) for name, each in tensors.items())
        for name, target in targets.items():
            target.copy_(tensors[name].read())

    def _tensors(self, wanted: Callable[[str], bool]) -> dict[str, Unread]:
        """A matrix stays packed if its name as such is `wanted`."""
        file = Path(self.config.model)
        if not file.is_file():
            raise CheckpointError(f"load_format='gguf' takes a .gguf file, and {file} is not one.")
        index = (self.unpack(file, tokenizer=False) / _INDEX).read_bytes()
        with architecture_of(Header.from_json(list_parts(file), index)) as architecture:
            plain = architecture.tensors()
        tensors: dict[str, Unread] = {}
        for name, tensor in plain.items():
            module = name.removesuffix(".weight")
            packed = _packed(module, tensor) if isinstance(tensor, Stored) else {}
            tensors |= packed if packed and all(map(wanted, packed)) else {name: tensor}
        return tensors


def _packed(module: str, matrix: Stored) -> dict[str, Computed]:
    """As `Gguf` takes it, if it can."""
    if (shape := matrix.packed_shape) is None:
        return {}
    tensors = {f"{module}.{matrix.entry.type}": Computed(shape, matrix.read_packed)}
    if matrix.runs is not None:
        tensors[f"{module}.{RUNS}"] = Computed(matrix.runs.shape, matrix.runs.clone)
    return tensors
