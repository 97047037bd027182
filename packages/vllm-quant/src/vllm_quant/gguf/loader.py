"""Loads a model from one GGUF file.

Its header takes seconds to parse, so what that says is kept in the cache, as a model's folder.
"""

import json
import os
import uuid
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from importlib import metadata
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vllm.api import CheckpointError, Slots, WeightLoader
from vllm_quant.gguf.blocks import PACKED
from vllm_quant.gguf.config import ROPE_FACTORS, generation_config, model_config, tensor_name
from vllm_quant.gguf.header import Entry, Header
from vllm_quant.gguf.tokenizer import tokenizer_files

_INDEX = "tensors.json"
_EDITION = 2  # Goes up when a header is read in a new way, so that kept folders are made again.


class GgufLoader(WeightLoader):
    @classmethod
    def unpack(cls, file: Path, tokenizer: bool) -> Path:
        status = file.stat()
        identity = (
            file.resolve(),
            status.st_size,
            status.st_mtime_ns,
            metadata.version("vllm-quant"),
            _EDITION,
        )
        root = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm")).expanduser()
        folder = root / "gguf" / sha256(repr(identity).encode()).hexdigest()[:32]
        if (folder / ("tokenizer.json" if tokenizer else _INDEX)).exists():
            return folder
        header = Header(file)
        texts = {"config.json": json.dumps(model_config(header))}
        texts["generation_config.json"] = json.dumps(generation_config(header))
        texts[_INDEX] = json.dumps(header.tensors, default=int)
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
        return {name: torch.empty(shape, device="meta") for name, (shape, _) in tensors.items()}

    def fill(self, slots: Slots) -> None:
        tensors = self._tensors(slots.by_name.__contains__)
        targets = slots.match((name, shape) for name, (shape, _) in tensors.items())
        for name, target in targets.items():
            target.copy_(tensors[name][1]())

    def _tensors(
        self, wanted: Callable[[str], bool]
    ) -> dict[str, tuple[list[int], Callable[[], Tensor]]]:
        """Each one's shape, and a way to read it. It stays packed if that name is `wanted`."""
        file, config = Path(self.config.model), self.config.hf_config
        if not file.is_file():
            raise CheckpointError(f"load_format='gguf' takes a .gguf file, and {file} is not one.")
        index = json.loads((self.unpack(file, tokenizer=False) / _INDEX).read_bytes())
        index.pop(ROPE_FACTORS, None)
        tensors: dict[str, tuple[list[int], Callable[[], Tensor]]] = {}
        for stored, values in index.items():
            entry, name = Entry(*values), tensor_name(stored, config.model_type)
            packed_name = f"{name.removesuffix('.weight')}.{entry.type}"
            packed = entry.type in PACKED and len(entry.shape) == 2 and wanted(packed_name)
            paired = config.model_type == "llama" and stored.split(".")[-2] in ("attn_q", "attn_k")
            flipped = config.model_type == "gpt2" and stored.startswith("blk.") and not packed
            shape = [entry.shape[0], entry.size // entry.shape[0]] if packed else entry.shape
            read = partial(_read, file, entry, packed, config.head_dim if paired else 0, flipped)
            tensors[packed_name if packed else name] = shape[::-1] if flipped else shape, read
        return tensors


def _read(file: Path, entry: Entry, packed: bool, paired_head: int, flipped: bool) -> Tensor:
    data = np.fromfile(file, np.uint8, entry.size, offset=entry.start).reshape(
        *entry.shape[:-1], -1
    )
    tensor = torch.from_numpy(data if packed else _dequantize(file, data, entry.type))
    if paired_head:  # The file has the rows that RoPE turns together side by side.
        tensor = tensor.unflatten(0, (-1, paired_head // 2, 2)).transpose(1, 2).flatten(0, 2)
    return tensor.t() if flipped else tensor


def _dequantize(file: Path, data: np.ndarray, kind: str) -> np.ndarray:
    from gguf import GGMLQuantizationType, dequantize

    try:
        return dequantize(data, GGMLQuantizationType[kind])
    except NotImplementedError:
        raise CheckpointError(
            f"{file} has tensors of the type {kind}, which the gguf package can't read. Use a file "
            f"of one of {', '.join(PACKED)}."
        ) from None
