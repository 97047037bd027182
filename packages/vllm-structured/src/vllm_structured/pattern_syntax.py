"""Parses a schema's `pattern`, which is ECMAScript's regex, with Rust's and Python's flags too."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np
import regex

from vllm_structured.lark import CHARACTERS, Ranges, character_class, complement, overlap


@dataclass(frozen=True)
class Characters:
    ranges: Ranges


@dataclass(frozen=True)
class Alternation:
    branches: list[list["Node"]]


@dataclass(frozen=True)
class Quantified:
    body: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class LookAhead:
    body: Alternation
    negated: bool


@dataclass(frozen=True)
class Mark:
    """ "^", "$", or "?" for any other test that takes no text."""

    kind: str


Node = Characters | Alternation | Quantified | LookAhead | Mark

_ESCAPE = r"""\\(?:[pPux]\{[^}]*}|[pP][A-Z]|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w
    |u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|c[A-Za-z]|.)"""
_TOKEN = re.compile(
    rf"""(?P<reference>\\[1-9][0-9]*|\\k<\w+>|\(\?P=\w+\))
    | (?P<mark>[$^]|\\[AbBzZ])
    | \(\?(?P<flags>[a-z]*(?:-[a-z]+)?)\)
    | (?P<open>\((?:\?(?:<?[=!]|P?<\w+>|(?P<scoped>[a-z]*(?:-[a-z]+)?):))?)
    | (?P<repeat>[*+?]|\{{(?P<least>[0-9]+)(?P<comma>,(?P<most>[0-9]*))?}})\??
    | (?P<atom>\[\^]|\[\^?]?(?:\[:\w+:]|\\.|[^]\\])*]|{_ESCAPE}|[^[|)\\])
    | (?P<other>.)""",
    re.VERBOSE | re.DOTALL,
)
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES: dict[str, Ranges] = {
    "d": ((48, 57),),
    "w": ((48, 57), (65, 90), (95, 95), (97, 122)),
    "s": (*((ord(c), ord(c)) for c in _SPACES), (0x2000, 0x200A)),
}
_DOT = complement((ord(c), ord(c)) for c in "\n\r\u2028\u2029")
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
# What stands in for a part that isn't regular: any text, and a test that isn't made.
_UNKNOWN = Alternation([[Quantified(Characters(CHARACTERS), 0, None), Mark("?")]])


def parse(pattern: str) -> Alternation:
    """`pattern` must be valid. One with syntax that is unknown here comes back as any text."""
    group, flags = Alternation([[]]), frozenset[str]()
    enclosing: list[tuple[Alternation, frozenset[str], str]] = []
    repeated = False
    for token in _TOKEN.finditer(pattern):
        items = group.branches[-1]
        if token["reference"]:
            items.append(_UNKNOWN)
        elif mark := token["mark"]:
            kinds = {r"\A": "^", r"\z": "$", r"\Z": "$"}
            items.append(Mark(mark if mark in "^$" and "m" not in flags else kinds.get(mark, "?")))
        elif token["flags"] is not None:
            flags = _changed(flags, token["flags"])
        elif token["open"]:
            enclosing.append((group, flags, token["open"]))
            group, flags = Alternation([[]]), _changed(flags, token["scoped"] or "")
        elif token["repeat"] and items and not repeated:
            items[-1] = Quantified(items[-1], *_counts(token))
        elif token["atom"] and (ranges := _characters(token["atom"], flags)) is not None:
            items.append(Characters(ranges))
        elif token[0] == "|":
            group.branches.append([])
        elif token[0] == ")" and enclosing:
            inner, (group, flags, opening) = group, enclosing.pop()
            group.branches[-1].append(_closed(inner, opening))
        else:
            return _UNKNOWN
        repeated = bool(token["repeat"])
        if flags.difference("imsu"):
            return _UNKNOWN
    return _UNKNOWN if enclosing else group


def for_rust(pattern: str, counts: bool) -> str:
    """With the characters of each class spelled out, since Rust reads many in another way."""
    tokens = list(_TOKEN.finditer(pattern))
    is_ecmascript = not any(token["flags"] or token["scoped"] for token in tokens)

    def respelled(token: re.Match[str]) -> str:
        if token["least"] and not counts:
            least, most = _counts(token)
            return "*" if most is None or least <= most else "{"
        if is_ecmascript and (atom := token["atom"]) and (len(atom) > 1 or atom == "."):
            ranges = _characters(atom, frozenset())
            return atom if ranges is None else character_class(overlap(ranges, CHARACTERS))
        return "$" if token[0] == r"\Z" else token[0]

    return "".join(map(respelled, tokens))


def _changed(flags: frozenset[str], change: str) -> frozenset[str]:
    on, _, off = change.partition("-")
    return flags.union(on).difference(off)


def _counts(token: re.Match[str]) -> tuple[int, int | None]:
    if token["least"] is None:
        return _COUNTS[token["repeat"]]
    most = token["most"] if token["comma"] else token["least"]
    return int(token["least"]), int(most) if most else None


def _closed(group: Alternation, opening: str) -> Node:
    if opening in ("(?=", "(?!"):
        return LookAhead(group, negated=opening == "(?!")
    return Mark("?") if opening in ("(?<=", "(?<!") else group


@lru_cache(maxsize=4096)
def _characters(atom: str, flags: frozenset[str]) -> Ranges | None:
    """What a class, an escape or a character matches, found by trying it on every character."""
    if atom in (".", "[^]"):
        return _DOT if atom == "." and "s" not in flags else CHARACTERS
    if "i" not in flags and (len(atom) == 1 or (len(atom) == 2 and not atom[1].isalnum())):
        return ((ord(atom[-1]), ord(atom[-1])),)
    if len(atom) > 1 and atom[0] == "[":
        members = atom[1:-1]
        if "&&" in members:  # An intersection to some engines, and two characters to others.
            return None
    else:
        members = regex.escape(atom) if len(atom) == 1 else atom
    # Most classes treat all that is beyond ASCII alike, so that one such character stands for all.
    simple = (
        "i" not in flags and members.isascii() and not re.search(r"\\[pPsSuUx0-9]|\[:", members)
    )
    tried = "".join(map(chr, range(129))) if simple else _every_character()
    members = re.sub(_ESCAPE, _portable, members, flags=re.VERBOSE | re.DOTALL)
    try:
        runs = regex.finditer(f"[{members}]+", tried, regex.I if "i" in flags else 0)
    except regex.error:
        return None
    return tuple((x.start(), 0x10FFFF if x.end() == len(tried) else x.end() - 1) for x in runs)


def _portable(escape: re.Match[str]) -> str:
    """An escape in a class, with ECMAScript's meaning, as the `regex` module spells that."""
    kind, rest = escape[0][1], escape[0][2:]
    if ranges := _CLASSES.get(kind.lower()):
        ranges = complement(ranges) if kind.isupper() else ranges
        return "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    if kind in "ux" and rest.startswith("{"):
        return rf"\U{rest[1:-1]:0>8}"
    if kind == "u" and len(rest) > 4:
        pair = bytes.fromhex(rest.replace(r"\u", ""))
        return pair.decode("utf-16-be")
    return rf"\x{ord(rest) % 32:02x}" if kind == "c" and rest else escape[0]


@cache
def _every_character() -> str:
    return np.arange(0x110000, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
