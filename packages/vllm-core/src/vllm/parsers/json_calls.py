"""Reading a call that is written as a JSON object."""

import json
import re
from collections.abc import Callable, Collection

from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.reply import Reply

_IN_STRING = re.compile(r'[^"\\]*')
_BETWEEN_STRINGS = re.compile(r'[^"{}<]*')  # "<" is never JSON, but starts a closing tag.

_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_IGNORED_KEYS = ("id", "type")


def read_call(text: Cursor, reply: Reply, names: Collection[str] | None = None) -> Reading[bool]:
    """Read `{"name": ..., "arguments": ...}`, for one of `names` if they are given.

    Returns whether it was a call. If not, `text.taken()` still has all that was read.
    """
    name = arguments = None
    separator = "{"
    while (key := (yield from _key(text, separator))) is not None:
        separator = ","
        if key == "name" and name is None:
            name = yield from _string(text)
            if not name or (names is not None and name not in names):
                return False
        elif key in _ARGUMENT_KEYS and arguments is None:
            if name is not None and (yield from text.peek()) == "{":
                if (yield from read_arguments(text, reply, name)):
                    yield from _finish_object(text, reply)
                return True
            if (arguments := (yield from _whole_arguments(text))) is None:
                return False
        elif key not in _IGNORED_KEYS or (yield from _string(text)) is None:
            return False
        yield from text.space()
        if name is not None and (yield from text.accept("}")):
            text.taken()
            reply.begin_call(name)
            reply.arguments(arguments or "{}")
            reply.end_call()
            return True
    return False


def read_call_list(text: Cursor, reply: Reply) -> Reading[bool]:
    """Read `[call, ...]`. Returns whether there was one; `text.taken()` has what wasn't."""
    found = False
    while (yield from text.accept("," if found else "[")):
        yield from text.space()
        if not (yield from read_call(text, reply)):
            reply.unfinished |= found
            return found
        found = True
        yield from text.space()
    if found and (yield from text.accept("]")):
        text.taken()
    return found


def read_arguments(text: Cursor, reply: Reply, name: str, id: str | None = None) -> Reading[bool]:
    """Call `name` with the object that comes next, as it arrives. Returns whether it closed."""
    reply.begin_call(name, id)
    closed = yield from _object(text, reply.arguments)
    if closed:
        reply.end_call()
    text.taken()
    return closed


def _finish_object(text: Cursor, reply: Reply) -> Reading[None]:
    """Read what follows the arguments. Models often forget the last brace."""
    while (yield from _key(text, ",")) in _IGNORED_KEYS and (yield from _string(text)) is not None:
        text.taken()
    if not (stray := text.taken()).strip():
        yield from text.accept("}")
        text.taken()
    else:
        reply.content(stray)


def _key(text: Cursor, separator: str) -> Reading[str | None]:
    """Read `separator "key":` and the space around it."""
    yield from text.space()
    if not (yield from text.accept(separator)):
        return None
    yield from text.space()
    key = yield from _string(text)
    yield from text.space()
    if key is None or not (yield from text.accept(":")):
        return None
    yield from text.space()
    return key


def _whole_arguments(text: Cursor) -> Reading[str | None]:
    """An object, null, or an object that was encoded twice."""
    if (yield from text.accept("null")):
        return "{}"
    if (yield from text.peek()) == "{":
        pieces: list[str] = []
        return "".join(pieces) if (yield from _object(text, pieces.append)) else None
    value = yield from _string(text)
    return value if value is not None and value.lstrip()[:1] in ("{", "") else None


def _object(text: Cursor, emit: Callable[[str], object]) -> Reading[bool]:
    """Copy an object up to its matching brace, without judging what is inside."""
    depth = 0
    while (mark := (yield from text.peek())) in ('"', "{", "}"):
        if mark == '"':
            yield from _copy_string(text, emit)
        else:
            emit((yield from text.take()))
            depth += 1 if mark == "{" else -1
            if depth == 0:
                return True
        yield from text.span(_BETWEEN_STRINGS, emit)
    return False


def _string(text: Cursor) -> Reading[str | None]:
    if (yield from text.peek()) != '"':
        return None
    pieces: list[str] = []
    yield from _copy_string(text, pieces.append)
    try:
        return json.loads("".join(pieces), strict=False)
    except ValueError:
        return None


def _copy_string(text: Cursor, emit: Callable[[str], object]) -> Reading[None]:
    emit((yield from text.take()))
    while True:
        yield from text.span(_IN_STRING, emit)
        emit(mark := (yield from text.take()))
        if mark != "\\":
            return
        emit((yield from text.take()))
