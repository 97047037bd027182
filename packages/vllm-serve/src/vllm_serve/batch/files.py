"""A batch's input file.

A result's id comes from the model's name and its request's line. So the output alone says what is
left to do, even if lines have since been added or moved.
"""

import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from vllm.api import VLLMValidationError


class Line(NamedTuple):
    id: str
    number: int
    data: bytes


def read_lines(path: Path, model: str, max_bytes: int) -> Iterator[Line]:
    """Those that aren't blank. Bytes that aren't UTF-8 are kept, to fail their line alone.

    Of a line over `max_bytes`, only enough is kept to show that it is.
    """
    seen: Counter[bytes] = Counter()
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(_stripped(file, max_bytes), 1):
            if number == 1 and text.startswith(("\udcff\udcfe", "\udcfe\udcff")):
                raise VLLMValidationError(f"{path} is in UTF-16. Save it as UTF-8.")
            if data := text.encode(errors="surrogateescape"):
                digest = hashlib.sha256(os.fsencode(model) + b"\n" + data).digest()[:12]
                yield Line(f"batch_req_{digest.hex()}_{seen[digest]}", number, data)
                seen[digest] += 1


def _stripped(file: TextIO, limit: int) -> Iterator[str]:
    size = min(limit + 2, sys.maxsize)  # With a BOM and the line's end.
    while text := file.readline(size):
        if len(text) < size or text.endswith("\n"):
            yield text.removeprefix("\ufeff").strip()
            continue
        yield text
        while (rest := file.readline(2**20)) and not rest.endswith("\n"):
            pass
