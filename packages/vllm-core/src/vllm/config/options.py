"""How a dataclass field becomes a checked argument and a command-line flag."""

import argparse
import dataclasses
import json
import os
import re
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from vllm import checks
from vllm.exceptions import VLLMValidationError


@dataclass(frozen=True, kw_only=True)
class Option:
    help: str = ""
    short: str | None = None
    choices: tuple[str, ...] | None = None
    low: int = 1  # For integers.
    flag_type: type | None = None  # If the annotation's first type can't be a flag.
    missing: str | None = None  # The feature that it needs and that isn't built.
    harmless: tuple[Any, ...] = ()  # Values that don't need that feature.
    ignored: bool = False
    flag: bool = True  # If not, a command that wants one adds its own.


def option(default: Any, help: str, secret: bool = False, **details: Any) -> Any:
    metadata = {Option: Option(help=help, **details)}
    return dataclasses.field(default=default, repr=not secret, metadata=metadata)


def unsupported(default: Any, feature: str, *harmless: Any, **details: Any) -> Any:
    """An argument that would change results, so that any other value is refused."""
    return option(default, "", missing=feature, harmless=(default, *harmless), **details)


def ignored(default: Any = None, **details: Any) -> Any:
    """An argument that has no meaning here."""
    return option(default, "", ignored=True, **details)


def _options(cls: type) -> Iterator[tuple[str, Any, Any, Option]]:
    """Each field's name, first annotated type, default and option."""
    for field in dataclasses.fields(cls):
        kind = (typing.get_args(field.type) or [field.type])[0]
        yield field.name, kind, field.default, field.metadata[Option]


def normalize(args: Any) -> None:
    """Check every field of `args`, and replace each None by its default."""
    for name, kind, default, spec in _options(type(args)):
        value = getattr(args, name)
        if value is None:
            value = default
        elif spec.choices:
            value = checks.choice(name, value, spec.choices)
        elif spec.help:
            value = _check(name, kind, value, spec.low)
        setattr(args, name, value)


def _check(name: str, kind: type, value: Any, low: int) -> Any:
    if kind is int:
        return checks.integer(name, value, low)
    if kind is str:
        return checks.text(name, os.fspath(value) if isinstance(value, os.PathLike) else value)
    check = _CHECKS.get(kind)
    return check(name, value) if check else value


def refusals(args: Any) -> list[VLLMValidationError]:
    """An error for each unsupported argument that was given."""
    errors = []
    for name, _, _, spec in _options(type(args)):
        try:
            if spec.missing and getattr(args, name) not in spec.harmless:
                checks.unsupported(name, spec.missing)
        except VLLMValidationError as error:
            errors.append(error)
    return errors


def without_effect(args: Any) -> list[str]:
    """The ignored arguments that were given."""
    return [
        name
        for name, _, default, spec in _options(type(args))
        if spec.ignored and getattr(args, name) != default
    ]


def add_flags(cls: type, parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine arguments")
    for name, kind, default, spec in _options(cls):
        if not spec.flag:
            continue
        flags = [f"--{name.replace('_', '-')}", *filter(None, [spec.short])]
        shown = "" if default is None else f" Default: {default}."
        how: dict[str, Any] = {"help": spec.help + shown if spec.help else argparse.SUPPRESS}
        if kind is bool:
            how["action"] = argparse.BooleanOptionalAction
        elif kind is list:
            how["nargs"], how["metavar"] = "+", "TEXT"
        elif spec.choices:
            how["choices"] = spec.choices
        else:
            how["type"], how["metavar"] = _PARSERS.get(spec.flag_type or kind, (str, "TEXT"))
        group.add_argument(*flags, default=default, **how)


def human_int(text: str) -> int:
    """An integer, which may end in k, m or g (powers of 1000) or K, M or G (of 1024)."""
    if text == "auto":
        return -1
    if not (match := re.fullmatch(r"(-?\d+)|(\d+(?:\.\d+)?)([kmgKMG])", text.strip())):
        raise argparse.ArgumentTypeError(f"expected an integer such as 4096 or 32k, got {text!r}")
    plain, digits, unit = match.groups()
    if plain:
        return int(plain)
    return int(Decimal(digits) * (1000 if unit.islower() else 1024) ** " kmg".index(unit.lower()))


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"expected JSON, got {text!r}: {error}") from None


_CHECKS: dict[type, Any] = {bool: checks.boolean, float: checks.number, dict: checks.mapping}
_PARSERS = {int: (human_int, "N"), float: (float, "X"), dict: (json_value, "JSON")}
