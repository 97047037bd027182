"""Parses GBNF."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NoReturn

from vllm.api import Vocabulary
from vllm_structured.gbnf import NAME
from vllm_structured.lark import CHARACTERS, Ranges, complement


@dataclass(eq=False)
class Node:
    items: list["Node"] = field(default_factory=list)

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.items


class Concatenation(Node):
    pass


class Choice(Node):
    pass


@dataclass(eq=False, kw_only=True)
class Repeat(Node):
    least: int
    most: int | None


@dataclass(eq=False, kw_only=True)
class Character(Node):
    ranges: Ranges


@dataclass(eq=False, kw_only=True)
class Reference(Node):
    name: str


@dataclass(eq=False, kw_only=True)
class Token(Node):
    """One in `ranges` of ids, or if `negated` any other."""

    ranges: Ranges
    negated: bool


_LEXEME = re.compile(
    rf"""(?P<skip>\s+|\#.*)
    | (?P<rule>{NAME})\s*::=
    | (?P<name>{NAME})
    | "(?P<literal>(?:[^"\\]|\\.)*)"
    | '(?P<quoted>(?:[^'\\]|\\.)*)'
    | \[(?P<set>(?:[^]\\]|\\.)*)]
    | (?P<token>!?<[^>\n]*>)
    | (?P<repeat>[*+?]|\{{\s*\d+\s*(?:,\s*\d*\s*)?}})
    | (?P<mark>.)""",
    re.VERBOSE | re.ASCII,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "v": "\v", "b": "\b", "0": "\0"}
_COUNTS = {"*": "0,", "+": "1,", "?": "0,1"}


def parse(text: str, vocabulary: Vocabulary) -> dict[str, Node]:
    """Each rule, by name. Of two with one name, the later counts."""

    def fail(at: int, problem: str) -> NoReturn:
        line = text.count("\n", 0, at) + 1
        raise ValueError(f"line {line} of the grammar {problem}")

    rules: dict[str, Node] = {}
    groups: list[Node] = []  # The current rule, and the groups that are open in it.
    for lexeme in _LEXEME.finditer(text):
        kind = lexeme.lastgroup or ""
        value = lexeme[kind]
        if kind == "skip":
            continue
        if kind == "rule":
            if len(groups) > 1:
                fail(lexeme.start(), 'starts a rule before the last "(" is closed')
            rules[value] = Choice([Concatenation()])
            groups = [rules[value]]
            continue
        if not groups:
            fail(lexeme.start(), "must start with a name and ::=")
        items = groups[-1].items[-1].items
        if kind == "name":
            items.append(Reference(name=value))
        elif kind in ("literal", "quoted"):
            codes = map(_code, _CHARACTER.findall(value))
            items.append(Concatenation([_one_of([(code, code)]) for code in codes]))
        elif kind == "set":
            items.append(_set(value))
        elif kind == "token":
            items.append(_token(value, vocabulary))
        elif kind == "repeat" and items:
            first, comma, last = "".join(_COUNTS.get(value, value[1:-1]).split()).partition(",")
            least, most = int(first), int(last) if last else None if comma else int(first)
            if most is not None and most < least:
                fail(lexeme.start(), f"has the empty range {value}")
            items[-1] = Repeat([items[-1]], least=least, most=most)
        elif value == ".":
            items.append(Character(ranges=CHARACTERS))
        elif value == "|":
            groups[-1].items.append(Concatenation())
        elif value == "(":
            groups.append(Choice([Concatenation()]))
            items.append(groups[-1])
        elif value == ")" and len(groups) > 1:
            groups.pop()
        else:
            fail(lexeme.start(), f"has an unexpected or unclosed {value!r}")
    if len(groups) > 1:
        fail(len(text.rstrip()), 'ends before the last "(" is closed')
    return rules


def _set(members: str) -> Node:
    spelled = _CHARACTER.findall(members.removeprefix("^"))
    if not spelled:
        return Concatenation()  # As in llama.cpp.
    ranges = []
    at = 0
    while at < len(spelled):
        is_range = spelled[at + 1 : at + 2] == ["-"] and at + 2 < len(spelled)
        ranges.append((_code(spelled[at]), _code(spelled[at + 2 * is_range])))
        at += 1 + 2 * is_range
    listed = _one_of(ranges)
    return Character(ranges=complement(listed.ranges)) if members.startswith("^") else listed


def _one_of(ranges: list[tuple[int, int]]) -> Character:
    if len(ranges) == 1 and ranges[0][0] == ranges[0][1] < 0xD800:
        return Character(ranges=tuple(ranges))
    return Character(ranges=complement(complement(r for r in ranges if r[0] <= r[1])))


def _code(spelled: str) -> int:
    if len(spelled) > 2:
        return int(spelled[2:], 16)
    if len(spelled) == 2 and spelled[1].isalnum() and spelled[1] not in _ESCAPES:
        raise ValueError(f"the grammar has the unknown escape {spelled}")
    return ord(_ESCAPES.get(spelled[1], spelled[1]) if len(spelled) == 2 else spelled)


def _token(spelled: str, vocabulary: Vocabulary) -> Token:
    negated, name = spelled.startswith("!"), spelled.removeprefix("!")
    ranges = []
    if re.fullmatch(r"<\[\d+(-\d+)?(,\d+(-\d+)?)*]>", name, re.ASCII):
        spans = (span.split("-") for span in name[2:-2].split(","))
        ranges = [(int(span[0]), int(span[-1])) for span in spans]
    elif name.encode() in vocabulary.pieces:
        ranges = [(token := vocabulary.pieces.index(name.encode()), token)]
    if not ranges or not all(low <= high < len(vocabulary.pieces) for low, high in ranges):
        raise ValueError(f"the grammar names {name:.100}, which is no token of this model")
    if negated:
        ranges += [(token, token) for token in vocabulary.eos_token_ids]
    return Token(ranges=tuple(sorted(ranges)), negated=negated)
