"""A batch's input and output files.

A result's id comes from the model's name and its request's line. So the output alone says what is
left to do, even if lines have since been added or moved.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import msgspec

from vllm.exceptions import VLLMValidationError


class Line(NamedTuple):
    id: str
    number: int
    data: bytes


def read_lines(path: Path, model: str, most_bytes: int) -> Iterator[Line]:
    """Those that aren't blank. Bytes that aren't UTF-8 are kept, to fail their line alone.

    Of a line over `most_bytes`, only enough is kept to show that it is.
    """
    seen: Counter[bytes] = Counter()
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(_stripped(file, most_bytes), 1):
            if number == 1 and text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
                raise VLLMValidationError(f"{path} is in UTF-16. Save it as UTF-8.")
            if data := text.encode(errors="surrogateescape"):
                digest = hashlib.sha256(os.fsencode(model) + b"\n" + data).digest()[:12]
                yield Line(f"batch_req_{digest.hex()}_{seen[digest]}", number, data)
                seen[digest] += 1


def _stripped(file: TextIO, most: int) -> Iterator[str]:
    size = min(most + 2, sys.maxsize)  # With a BOM and the line's end.
    while text := file.readline(size):
        if len(text) < size or text.endswith("\n"):
            yield text.removeprefix("\ufeff").strip()
            continue
        yield text
        while (rest := file.readline(2**20)) and not rest.endswith("\n"):
            pass


class Results:
    """Each result is appended when it is ready. `finish` puts them in the input's order."""

    def __init__(self, path: Path, ids: list[str], overwrite: bool) -> None:
        self._path, self._ids = path.resolve(), ids
        self._offsets: dict[str, int] = {}
        self.failed = 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._file.truncate(0 if overwrite else self._read_earlier())
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                raise VLLMValidationError(f"Another run is writing {path}.") from None
            raise

    def __contains__(self, id: str) -> bool:
        return id in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, result: dict[str, Any]) -> None:
        self._offsets[result["id"]] = self._file.seek(0, os.SEEK_END)
        self._file.write(msgspec.json.encode(result) + b"\n")
        self._file.flush()
        self.failed += result["error"] is not None

    def finish(self) -> None:
        folder, name = self._path.parent, self._path.name
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f".{name}.", delete=False) as ordered:
            try:
                for id in self._ids:
                    self._file.seek(self._offsets[id])
                    ordered.write(self._file.readline())
                ordered.flush()
                os.fsync(ordered.fileno())
                shutil.copymode(self._path, ordered.name)
                os.replace(ordered.name, self._path)
            finally:
                Path(ordered.name).unlink(missing_ok=True)

    def close(self) -> None:
        self._file.close()

    def _read_earlier(self) -> int:
        """Note the results of an earlier run, and return where the last whole one ends."""
        wanted, offset = set(self._ids), self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                break  # A kill cut it short.
            if line.strip():
                id, failed = _identify(line)
                if not (failed or id in wanted) or not line.endswith(b"\n"):
                    raise VLLMValidationError(
                        f"Line {number} of {self._path} is not a result for this input and model. "
                        "Choose another output file, or pass --overwrite."
                    )
                if not failed:  # An error is tried again: its line or a flag may have changed.
                    self._offsets[id] = offset
            offset += len(line)
        return offset


_START = b'{"id":"batch_req_'


def _identify(line: bytes) -> tuple[str, bool]:
    """A result's id, and whether it is an error."""
    try:
        result = json.loads(line)
        return str(result["id"]), result["error"] is not None and line.startswith(_START)
    except (ValueError, LookupError, TypeError, RecursionError):
        return "", False
