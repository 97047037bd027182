"""A model's header: its values, and where its tensors lie in its file or files."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vllm.api import CheckpointError

_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.\w+$)")


class Entry(NamedTuple):
    type: str
    shape: list[int]  # Experts first, then outputs.
    start: int
    size: int  # In bytes.
    part: int


def list_parts(file: Path) -> list[Path]:
    """All of a model's files, by the names that llama-gguf-split gives them."""
    if not (numbered := _PART.search(file.name)):
        return [file]
    count = numbered[1]
    names = (_PART.sub(f"-{i + 1:05}-of-{count}", file.name) for i in range(int(count)))
    return [file.with_name(name) for name in names] or [file]


@dataclass
class Header:
    parts: list[Path]
    values: dict[str, Any]
    tensors: dict[str, Entry]

    @property
    def path(self) -> Path:
        return self.parts[0]

    @classmethod
    def read(cls, parts: list[Path]) -> "Header":
        header = cls(parts, {}, {})
        for number, path in enumerate(parts):
            values, tensors = _read_part(path, number)
            stated = values.get("split.no", 0), values.get("split.count") or 1
            if stated != (number, len(parts)):
                raise CheckpointError(
                    f"{path} says that it is part {stated[0] + 1} of {stated[1]}. All parts must "
                    f"be in one folder, under names that end like -00001-of-{stated[1]:05}.gguf."
                )
            header.values = header.values or values
            header.tensors |= tensors
        if (count := header.values.get("split.tensors.count")) not in (None, len(header.tensors)):
            raise CheckpointError(
                f"{header.path} and its other parts hold {len(header.tensors)} tensors, and should "
                f"hold {count}. They may be of different downloads: download them again."
            )
        return header

    def to_json(self) -> str:
        """Without the tokenizer."""
        values = {key: x for key, x in self.values.items() if not key.startswith("tokenizer.")}
        return json.dumps([values, self.tensors], default=int)

    @classmethod
    def from_json(cls, parts: list[Path], text: bytes) -> "Header":
        values, tensors = json.loads(text)
        return cls(parts, values, {name: Entry(*fields) for name, fields in tensors.items()})

    def need(self, key: str) -> Any:
        if key not in self.values:
            raise CheckpointError(f"{self.path} lacks the value {key}. Convert the model again.")
        return self.values[key]


def _read_part(path: Path, number: int) -> tuple[dict[str, Any], dict[str, Entry]]:
    from gguf import GGUFReader

    try:
        reader = GGUFReader(path)
        values = {key: field.contents() for key, field in reader.fields.items()}
    except (OSError, ValueError, LookupError, OverflowError) as error:
        raise CheckpointError(
            f"{path} can't be read as GGUF. It may be cut short or damaged: download it again. "
            f"The cause: {error}"
        ) from error
    if reader.byte_order != "I":
        raise CheckpointError(f"{path} is big-endian. Convert it with gguf-convert-endian.")
    return values, {
        x.name: Entry(x.tensor_type.name, x.shape[::-1].tolist(), x.data_offset, x.n_bytes, number)
        for x in reader.tensors
    }
