"""Holds a value to a schema. A schema can make that slow, so it is for worker processes."""

import copy
import json
import math
import re
from collections.abc import Callable
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs

from vllm.api import Schema, subschemas
from vllm_structured.formats import FORMATS
from vllm_structured.pattern_syntax import for_rust
from vllm_structured.schema_drafts import modernize

REGEX_BYTES = 2**27  # Of a compiled pattern, which has a copy of a class for each count.


def _format_test(pattern: str) -> Callable[[str], bool]:
    return lambda text: re.fullmatch(pattern, text) is not None


_FORMAT_TESTS = {name: _format_test(pattern) for name, pattern in FORMATS.items()}


def validator(schema: Schema, counts: bool = True) -> Any:
    """For what `modernize` returned. Raises a ValueError if that is no valid schema.

    To find out only that, it is much quicker to leave out the `counts` in its patterns.
    """
    schema = copy.deepcopy(schema)
    originals: dict[str, str] = {}

    def respelled(pattern: str) -> str:
        originals[text := for_rust(pattern, counts)] = pattern
        return text

    for node in subschemas(schema):
        if isinstance(node.get("pattern"), str):
            node["pattern"] = respelled(node["pattern"])
        if isinstance(members := node.get("patternProperties"), dict):
            node["patternProperties"] = {respelled(key): each for key, each in members.items()}
    try:
        return jsonschema_rs.Draft202012Validator(
            schema,
            formats=_FORMAT_TESTS,
            validate_formats=True,
            pattern_options=jsonschema_rs.FancyRegexOptions(size_limit=REGEX_BYTES),
            offline=True,
        )
    except jsonschema_rs.ValidationError as error:
        if error.kind.name == "format" and isinstance(error.instance, str):
            pattern = originals.get(error.instance, error.instance)
            raise ValueError(f"its pattern {pattern!r:.200} is not valid, or too large") from None
        keyword = next((x for x in error.instance_path[::-1] if isinstance(x, str)), "root")
        raise ValueError(f"its {keyword} is not valid: {error.message:.300}") from None


def violation_finder() -> Callable[[str, str], str | None]:
    """For `WorkerPool`."""
    return _find_violation


def _find_violation(schema: str, text: str) -> str | None:
    """How `text` breaks `schema`, if it does. It quotes no value, since it may be logged."""
    validate = _validator_of_text(schema).validate
    try:
        value = json.loads(text, parse_float=_number, parse_constant=_refuse_constant)
    except ValueError:
        return "the answer is not JSON"
    try:
        validate(value)
    except jsonschema_rs.ValidationError as error:
        path = "".join(f"/{step}" for step in error.instance_path)
        where = f"the answer's {path:.200}" if path else "the answer"
        return f"{where} breaks the schema's {_keyword(error)!r}"
    return None


def _refuse_constant(text: str) -> None:
    raise ValueError(f"{text} is not JSON")


def _number(text: str) -> float | Decimal:
    """A large double is compared by its value, as in the masks, and not by its shortest digits."""
    if math.isinf(value := float(text)):
        return Decimal(text)
    return int(value) if abs(value) >= 2**53 else value


def _keyword(error: Any) -> str:
    """In a union, that of the branch that got furthest, if one did."""
    name = error.kind.name
    if name == "anyOf" or isinstance(error.kind, jsonschema_rs.ValidationErrorKind.OneOfNotValid):
        mismatches = ("type", "const", "enum", "required", "additionalProperties")
        for branch in error.kind.context:
            keywords = [_keyword(each) for each in branch]
            if keywords and set(keywords).isdisjoint(mismatches):
                return keywords[0]
    return str(name)


@lru_cache(maxsize=16)
def _validator_of_text(schema: str) -> Any:
    return validator(modernize(json.loads(schema, parse_float=_number)))
