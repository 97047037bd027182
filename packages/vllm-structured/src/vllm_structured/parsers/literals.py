"""Values as Python or JSON writes them. They are read as data, and never evaluated."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from vllm.api import Cursor, Reading

MAX_DEPTH = 32

WORD = re.compile(r"[\w.+-]*")
_IN_STRING = re.compile(r"""[^'"\\]*""")
_ESCAPE = re.compile(r"""\\(?:[\\'"abfnrtv\n]|[0-3]?[0-7]{1,2}|x\w{2}|u\w{4}|U\w{8})""", re.ASCII)
_CONSTANTS = {
    "True": True,
    "False": False,
    "None": None,
    "true": True,
    "false": False,
    "null": None,
}


def parse_literal(source: str) -> Any:
    """Raises a ValueError if it is no single value."""
    with suppress(ValueError, RecursionError):
        json.dumps(value := json.loads(source, strict=False), allow_nan=False)
        return value
    values = []

    def read() -> Reading[None]:
        values.append((yield from _value(text, 0)))
        yield from text.space()
        if (yield from text.peek()):
            raise ValueError("More follows the value.")

    (text := Cursor()).push(source, last=True)
    next(read(), None)
    return values[0]


def read_symbol(text: Cursor, symbol: str) -> Reading[bool]:
    yield from text.space()
    return (yield from text.accept(symbol))


def read_items(
    text: Cursor, closing: str, item: Callable[[Cursor, int], Reading[Any]], depth: int
) -> Reading[list[Any]]:
    if depth > MAX_DEPTH:
        raise ValueError("Nested too deeply.")
    items = []
    while not (yield from read_symbol(text, closing)):
        items.append((yield from item(text, depth + 1)))
        if not (yield from read_symbol(text, ",")) and (yield from text.peek()) != closing:
            raise ValueError("Expected a comma.")
    return items


def read_keyword(text: Cursor, depth: int) -> Reading[tuple[str, Any]]:
    key = yield from text.span(WORD)
    if not key or not (yield from read_symbol(text, "=")):
        raise ValueError("Expected a keyword.")
    return key, (yield from _value(text, depth))


def _entry(text: Cursor, depth: int) -> Reading[tuple[Any, Any]]:
    key = yield from _value(text, depth)
    if isinstance(key, list | dict) or not (yield from read_symbol(text, ":")):
        raise ValueError("Expected a key.")
    return key, (yield from _value(text, depth))


def _value(text: Cursor, depth: int) -> Reading[Any]:
    for opening, closing in "[]", "()":
        if (yield from read_symbol(text, opening)):
            return (yield from read_items(text, closing, _value, depth))
    if (yield from text.accept("{")):
        return dict((yield from read_items(text, "}", _entry, depth)))
    for quote in '"""', "'''", '"', "'":
        if (yield from text.accept(quote)):
            return (yield from _string(text, quote))
    word = yield from text.span(WORD)
    if word in _CONSTANTS:
        return _CONSTANTS[word]
    if word.lstrip("+-").isdigit():
        return int(word)
    if not math.isfinite(number := float(word)):
        raise ValueError("JSON has no such number.")
    return number


def _string(text: Cursor, quote: str) -> Reading[str]:
    pieces = []
    while True:
        pieces.append((yield from text.span(_IN_STRING)))
        if (yield from text.accept(quote)):
            return _ESCAPE.sub(lambda m: m[0].encode().decode("unicode_escape"), "".join(pieces))
        pieces.append(mark := (yield from text.take()))
        if not mark:
            raise ValueError("The string never ends.")
        if mark == "\\":
            pieces.append((yield from text.take()))
