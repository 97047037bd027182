"""Tensors that are yet to be read, and what undoes the converter's changes to them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vllm.api import CheckpointError
from vllm_quant.gguf.blocks import PACKED
from vllm_quant.gguf.header import Entry, Header

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Computed:
    shape: Sequence[int]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Stored:
    """A file's tensor, or some of it. Only rows and runs of columns move, so it can stay packed."""

    name: str
    file: Path
    entry: Entry
    rows: Tensor | None = None  # Those that it keeps, in order.
    runs: Tensor | None = None  # For each equal run of its columns, the place of that in the file.

    @classmethod
    def find(cls, header: Header, name: str) -> "Stored":
        if (entry := header.tensors.get(name)) is None:
            raise CheckpointError(f"{header.path} has no {name}, so it isn't a whole model.")
        return cls(name, header.parts[entry.part], entry)

    @property
    def shape(self) -> list[int]:
        return self.entry.shape if self.rows is None else [len(self.rows), *self.entry.shape[1:]]

    @property
    def packed_shape(self) -> list[int] | None:
        """In bytes, if it can stay packed."""
        if (kind := PACKED.get(self.entry.type)) is None or len(self.shape) != 2:
            return None
        if self.runs is not None and self.shape[1] % (len(self.runs) * kind.scheme.group):
            return None
        return [self.shape[0], self.entry.size // self.entry.shape[0]]

    def unstack(self) -> list["Stored"]:
        count, *shape = self.entry.shape
        size = self.entry.size // count
        starts = (self.entry.start + index * size for index in range(count))
        entries = (self.entry._replace(shape=shape, start=start, size=size) for start in starts)
        return [Stored(self.name, self.file, entry) for entry in entries]

    def split(self, parts: Mapping[str, Tensor]) -> dict[str, "Stored"]:
        """Each part gets the rows that it lists. Between them they list all."""
        self._check("rows", self.shape[0], sum(map(len, parts.values())))
        return {
            name: replace(self, rows=rows if self.rows is None else self.rows[rows])
            for name, rows in parts.items()
        }

    def cut(self, sizes: Mapping[str, int]) -> dict[str, "Stored"]:
        rows = torch.arange(sum(sizes.values())).split(list(sizes.values()))
        return self.split(dict(zip(sizes, rows, strict=True)))

    def reorder(self, rows: Tensor) -> "Stored":
        return self.split({"": rows})[""]

    def reorder_runs(self, runs: Tensor, length: int) -> "Stored":
        self._check("columns", self.shape[-1], len(runs) * length)
        return replace(self, runs=runs)

    def changed(self, change: Callable[[Tensor], Tensor]) -> Computed:
        return Computed(self.shape, lambda: change(self.read().float()))

    def reshaped(self, *shape: int) -> Computed:
        self._check("values", math.prod(self.shape), math.prod(shape))
        return Computed(shape, lambda: self.read().reshape(shape))

    def read(self) -> Tensor:
        tensor = self._dequantize(self._bytes())
        if self.rows is not None:
            tensor = tensor[self.rows]
        if self.runs is not None:
            tensor = tensor.unflatten(1, (len(self.runs), -1))[:, self.runs].flatten(1)
        return tensor

    def read_packed(self) -> Tensor:
        """Its runs of columns are still as in the file."""
        data = torch.from_numpy(self._bytes())
        return data if self.rows is None else data[self.rows]

    def _bytes(self) -> np.ndarray:
        data = np.fromfile(self.file, np.uint8, self.entry.size, offset=self.entry.start)
        return data.reshape(*self.entry.shape[:-1], -1)

    def _dequantize(self, data: np.ndarray) -> Tensor:
        if (kind := self.entry.type) in _FLOATS:
            return torch.from_numpy(data).view(_FLOATS[kind])
        from gguf import GGMLQuantizationType, dequantize

        try:
            return torch.from_numpy(dequantize(data, GGMLQuantizationType[kind]))
        except NotImplementedError:
            raise CheckpointError(
                f"{self.file} has tensors of the type {kind}, which the gguf package can't read. "
                f"Use a file of one of {', '.join(PACKED)}."
            ) from None

    def _check(self, what: str, found: int, expected: int) -> None:
        if found != expected:
            raise CheckpointError(
                f"{self.name} in {self.file} has {found} {what}, but the header implies "
                f"{expected}. Convert the model again."
            )


Unread = Stored | Computed
