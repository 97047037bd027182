"""Writing a grammar in llguidance's Lark."""

import itertools
import json
from collections.abc import Iterable

from llguidance import regex_to_lark

Ranges = tuple[tuple[int, int], ...]  # Of code points, with both ends included.

EMPTY = '""'
NOTHING = r"/[^\s\S]/"
CHARACTERS: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))
LINKS_AT_ONCE = 32


class LarkWriter:
    """Names rules and terminals. Equal bodies share a name."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()
        self._links: list[str] = []

    def terminal(self, body: str) -> str:
        return self._named("T", body)

    def rule(self, body: str) -> str:
        return self._named("r", body)

    def link(self, body: str) -> str:
        """A rule that refers to the link before it, in a chain that may be very long."""
        self._links.append(name := self.rule(body))
        return name

    def reserve(self, prefix: str = "r") -> str:
        """A name to `define` later."""
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def text(self, start: str) -> str:
        # llguidance recurses into each rule that is new to it. It meets these first, in a branch
        # that matches nothing, and so never goes deep into a chain.
        if early := self._links[LINKS_AT_ONCE::LINKS_AT_ONCE]:
            start = f"{NOTHING} {' '.join(early)} | {start}"
        return "\n".join([f"start: {start}", *self._lines])

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = name = self.reserve(prefix)
            self.define(name, body)
        return self._names[prefix, body]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex_terminal(pattern: str) -> str:
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise ValueError("the regex ends with a lone backslash")
    return f"/{regex_to_lark(pattern, 'd') or '(?:)'}/"


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options) or NOTHING})"


def repeated(atom: str, least: int, most: int | None) -> str:
    return EMPTY if most == 0 else f"({atom}){{{least},{'' if most is None else most}}}"


def overlap(first: Ranges, second: Ranges) -> Ranges:
    pairs = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return tuple((low, high) for low, high in pairs if low <= high)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in sorted(ranges):
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return overlap((*gaps, (start, 0x10FFFF)), CHARACTERS)


def character_class(ranges: Ranges) -> str:
    """A regex for any one of these characters."""
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
        return _escaped(ranges[0][0])
    members = "".join(f"{_escaped(low)}-{_escaped(high)}" for low, high in ranges)
    return f"[{members}]" if members else NOTHING[1:-1]


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
