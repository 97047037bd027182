"""Gemma 4's calls: `call:f{city:<|"|>Oslo<|"|>,days:3}`. They are sent on as they arrive."""

import re
from collections.abc import Callable

from vllm.api import Cursor, Reading, Reply
from vllm_structured.markup import GEMMA_QUOTE
from vllm_structured.parsers.delimited import DelimitedParser, Signs
from vllm_structured.parsers.literals import MAX_DEPTH, read_symbol
from vllm_structured.parsers.typed import ValueSchema, as_json, inside_string

_KEY = re.compile(r"[^:<{}]*")
_BARE = re.compile(r"[^,<\]}]*")

Emit = Callable[[str], object]


class Gemma4Parser(DelimitedParser):
    markers = (GEMMA_QUOTE,)
    call, style = ("<|tool_call>call:{name}", "<tool_call|>"), "gemma"
    ends_reasoning = True
    signs = Signs("<|tool_call>", GEMMA_QUOTE)

    def read_arguments(
        self, text: Cursor, reply: Reply, name: str, id: str | None
    ) -> Reading[bool]:
        if (yield from text.peek()) != "{":
            return False
        reply.begin_call(name)
        if (yield from _value(text, reply.arguments, 0)):
            reply.end_call()
        return True


def _value(text: Cursor, emit: Emit, depth: int) -> Reading[bool]:
    """Returns whether it was whole."""
    if (yield from read_symbol(text, GEMMA_QUOTE)):
        return (yield from _string(text, emit))
    for opening, closing in "{}", "[]":
        if (yield from text.accept(opening)):
            emit(opening)
            return depth < MAX_DEPTH and (yield from _members(text, emit, closing, depth + 1))
    word = (yield from text.span(_BARE)).strip()
    if not word or not (yield from text.peek()):
        emit(word)
        return False
    emit(as_json(ValueSchema([], None).value(word, string_first=False)))
    return True


def _members(text: Cursor, emit: Emit, closing: str, depth: int) -> Reading[bool]:
    separator = ""
    while not (yield from read_symbol(text, closing)):
        emit(separator)
        if closing == "}":
            if (yield from text.accept(GEMMA_QUOTE)):
                yield from _string(text, emit)
            else:
                emit(as_json((yield from text.span(_KEY)).strip().strip('"')))
            if not (yield from read_symbol(text, ":")):
                return False
            emit(": ")
        if not (yield from _value(text, emit, depth)):
            return False
        if not (yield from read_symbol(text, ",")) and (yield from text.peek()) != closing:
            return False
        separator = ", "
    emit(closing)
    return True


def _string(text: Cursor, emit: Emit) -> Reading[bool]:
    emit('"')
    ended = yield from text.until(GEMMA_QUOTE, lambda piece: emit(inside_string(piece)))
    emit('"' * ended)
    return ended
