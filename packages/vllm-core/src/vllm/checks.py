"""Checks on users' values. Each returns a plain value, or raises and names the field."""

import math
import operator
import os
import reprlib
from collections.abc import Collection, Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn

from vllm.exceptions import VLLMValidationError

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def reject(name: str, problem: str, value: object = None) -> NoReturn:
    """`problem` goes on from the field's name, as in "has too many items."."""
    raise VLLMValidationError(f"{name} {problem}", parameter=name, value=value, problem=problem)


def refuse(name: str, value: object, expected: str) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 256  # Too long for `repr`.
    shown = "a huge number" if huge else reprlib.repr(value)
    reject(name, f"must be {expected}, got {shown}.", value)


def unsupported(name: str, feature: str) -> NoReturn:
    reject(name, f"is not supported: this release has no {feature}. Leave it unset.")


def integer(name: str, value: Any, low: int = INT64_MIN, high: int = INT64_MAX) -> int:
    if isinstance(value, bool):
        refuse(name, value, "an integer")
    try:
        result = operator.index(value)
    except TypeError:
        refuse(name, value, "an integer")
    if result < low:
        refuse(name, value, f"at least {low}")
    if result > high:
        refuse(name, value, f"at most {high}")
    return result


def number(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, *, open_low: bool = False
) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not _is_finite(value):
        refuse(name, value, "a finite number")
    result = float(value)
    if result < low or (open_low and result == low):
        refuse(name, value, f"{'above' if open_low else 'at least'} {low:g}")
    if result > high:
        refuse(name, value, f"at most {high:g}")
    return result


def _is_finite(value: Any) -> bool:
    return abs(value) < 1e308  # `math.isfinite` would overflow on a huge integer.


def boolean(name: str, value: Any) -> bool:
    if value not in (True, False):
        refuse(name, value, "True or False")
    return bool(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, value, "a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        refuse(name, value, f"valid Unicode, with no lone surrogate (one is at {error.start})")
    return value


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        refuse(name, value, f"one of {', '.join(choices)}")
    return value


def items(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        refuse(name, value, "a list")
    return value.tolist() if getattr(value, "ndim", 0) else list(value)  # type: ignore[attr-defined]


def mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        refuse(name, value, "a dict")
    return value


def token_ids(name: str, value: Any, vocab_size: int) -> list[int]:
    ids = items(name, value)
    if set(map(type, ids)) - {int}:
        ids = [integer(name, token) for token in ids]
    for token in (min(ids), max(ids)) if ids else ():
        if not 0 <= token < vocab_size:
            refuse(name, token, f"token ids in the vocabulary, from 0 to {vocab_size - 1}")
    return ids


def env_flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return choice(name, value, ("0", "1", "false", "true")) in ("1", "true") if value else default


def env_int(name: str, default: int) -> int:
    if (value := os.environ.get(name, "").strip()) and not value.isdecimal():
        refuse(name, value, "a whole number")
    return int(value) if value else default
