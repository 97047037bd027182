"""`json.loads` for a worker thread that shares its process with an event loop.

Python's parser holds the GIL from the first character to the last, which for a large text is up
to a second. This hands it only short slices.
"""

import json
import re
from json import JSONDecodeError
from typing import Any

SLICE = 2**18  # The characters that any parser gets through in a few milliseconds.

_scan: Any = json.JSONDecoder().scan_once  # type: ignore[attr-defined]
_SPACE = re.compile(r"[ \t\n\r]{1,65536}")
# Token ids, up to a comma that more digits follow.
_INTEGERS = re.compile(r"(?:(?:0|[1-9][0-9]{0,9}), ?){16,4096}(?=[0-9])")
# Some of a string. It ends neither within an escape nor between the two of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]{1,64}|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\u[^"\\]{4}|\\[^u]){1,4096}'
)


def loads(data: str | bytes) -> Any:
    if len(data) <= SLICE:
        return json.loads(data)
    text = (
        data.decode(json.detect_encoding(data), "surrogatepass")
        if isinstance(data, bytes)
        else data
    )
    value, at = _value(text, _skip_space(text, 0))
    if (at := _skip_space(text, at)) < len(text):
        raise JSONDecodeError("Extra data", text, at)
    return value


def _value(text: str, at: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    if read := _READERS.get(text[at : at + 1]):
        return read(text, at)
    try:
        return _scan(text, at)
    except StopIteration:
        raise JSONDecodeError("Expecting value", text, at) from None


def _string(text: str, start: int) -> tuple[str, int]:
    quote = text.find('"', start + 1, start + SLICE)
    if quote > 0 and text[quote - 1] != "\\":
        return _scan(text, start)
    parts, at = [], start + 1
    while run := _CHARACTERS.match(text, at):
        try:
            parts.append(_scan(f'"{run[0]}"', 0)[0])
        except JSONDecodeError as error:
            raise JSONDecodeError(error.msg, text, at + error.pos - 1) from None
        at = run.end()
    if not text.startswith('"', at):
        raise JSONDecodeError("Unterminated string, or invalid escape", text, at)
    return "".join(parts), at + 1


def _array(text: str, start: int) -> tuple[list[Any], int]:
    items: list[Any] = []
    at = _skip_space(text, start + 1)
    if text.startswith("]", at):
        return items, at + 1
    while run := _INTEGERS.match(text, at):
        items += json.loads(f"[{run[0].rstrip(', ')}]")
        at = run.end()
    while True:
        item, at = _value(text, at)
        items.append(item)
        if text.startswith("]", at := _skip_space(text, at)):
            return items, at + 1
        at = _pass(",", text, at)


def _object(text: str, start: int) -> tuple[dict[str, Any], int]:
    members: dict[str, Any] = {}
    at = _skip_space(text, start + 1)
    if text.startswith("}", at):
        return members, at + 1
    while True:
        if not text.startswith('"', at):
            raise JSONDecodeError("Expecting property name enclosed in double quotes", text, at)
        key, at = _string(text, at)
        members[key], at = _value(text, _pass(":", text, _skip_space(text, at)))
        if text.startswith("}", at := _skip_space(text, at)):
            return members, at + 1
        at = _pass(",", text, at)


def _pass(delimiter: str, text: str, at: int) -> int:
    if not text.startswith(delimiter, at):
        raise JSONDecodeError(f"Expecting '{delimiter}' delimiter", text, at)
    return _skip_space(text, at + 1)


def _skip_space(text: str, at: int) -> int:
    while run := _SPACE.match(text, at):
        at = run.end()
    return at


_READERS: dict[str, Any] = {'"': _string, "[": _array, "{": _object}
