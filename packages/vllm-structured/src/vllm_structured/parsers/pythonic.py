"""Calls written as a Python list. They are read as data, and never evaluated."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from vllm.api import Cursor, Reading, Reply, ToolParser

MAX_DEPTH = 32

_WORD = re.compile(r"[\w.+-]*")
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


class PythonicParser(ToolParser):
    """`[f(city="Oslo", days=3), g()]` at the reply's start. Each call is sent when it is whole."""

    markers = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<|python_start|>" in chat_template or "[func_name1(" in chat_template

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        opening, closing, tag = self.markers
        reply.content((yield from text.space()))
        if not (yield from text.accept(opening)):
            yield from text.accept(tag)
        text.taken()
        if (yield from _symbol(text, "[")):
            while (yield from self._call(text, reply)):
                text.taken()
                more = yield from _symbol(text, ",")
                if (yield from _symbol(text, "]")):
                    text.taken()
                    break
                if not more:
                    break
        reply.content(text.taken())
        while (yield from text.until(closing, reply.content)):
            pass

    def _call(self, text: Cursor, reply: Reply) -> Reading[bool]:
        yield from text.space()
        name = yield from text.span(_WORD)
        if name not in self.tool_names or not (yield from text.accept("(")):
            reply.unfinished = reply.calls > 0
            return False
        try:
            arguments = dict((yield from _items(text, ")", _keyword, 0)))
        except ValueError:
            reply.unfinished = True
            return False
        reply.begin_call(name)
        reply.arguments(json.dumps(arguments, ensure_ascii=False))
        reply.end_call()
        return True


def _symbol(text: Cursor, symbol: str) -> Reading[bool]:
    yield from text.space()
    return (yield from text.accept(symbol))


def _items(
    text: Cursor, closing: str, item: Callable[[Cursor, int], Reading[Any]], depth: int
) -> Reading[list[Any]]:
    if depth > MAX_DEPTH:
        raise ValueError("Nested too deeply.")
    items = []
    while not (yield from _symbol(text, closing)):
        items.append((yield from item(text, depth + 1)))
        if not (yield from _symbol(text, ",")) and (yield from text.peek()) != closing:
            raise ValueError("Expected a comma.")
    return items


def _keyword(text: Cursor, depth: int) -> Reading[tuple[str, Any]]:
    key = yield from text.span(_WORD)
    if not key or not (yield from _symbol(text, "=")):
        raise ValueError("Expected a keyword.")
    return key, (yield from _value(text, depth))


def _entry(text: Cursor, depth: int) -> Reading[tuple[Any, Any]]:
    key = yield from _value(text, depth)
    if isinstance(key, list | dict) or not (yield from _symbol(text, ":")):
        raise ValueError("Expected a key.")
    return key, (yield from _value(text, depth))


def _value(text: Cursor, depth: int) -> Reading[Any]:
    for opening, closing in "[]", "()":
        if (yield from _symbol(text, opening)):
            return (yield from _items(text, closing, _value, depth))
    if (yield from text.accept("{")):
        return dict((yield from _items(text, "}", _entry, depth)))
    for quote in '"""', "'''", '"', "'":
        if (yield from text.accept(quote)):
            return (yield from _string(text, quote))
    word = yield from text.span(_WORD)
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
