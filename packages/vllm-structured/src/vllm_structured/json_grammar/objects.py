"""The objects that several schemas all allow."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from vllm.api import Schema
from vllm_structured.json_grammar import layout
from vllm_structured.json_grammar.layout import Marks, Member
from vllm_structured.json_grammar.scalars import QUOTE, Unsatisfiable
from vllm_structured.json_grammar.spelling import literal
from vllm_structured.lark import either
from vllm_structured.validation import validator

if TYPE_CHECKING:
    from vllm_structured.json_grammar.values import Values

# With any of these, an object's keys may be others than those that its `properties` list.
_OPENERS = (
    "additionalProperties",
    "patternProperties",
    "unevaluatedProperties",
    "propertyNames",
    "minProperties",
    "if",
    "dependentRequired",
    "dependentSchemas",
)


def object_rule(values: Values, parts: list[Schema], depth: int) -> str:
    marks, (least, most) = values.marks("{}", depth), values.counts(parts, "Properties")
    required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
    names = dict.fromkeys(name for part in parts for name in part.get("properties", ())) | required
    key_schemas = [part["propertyNames"] for part in parts if "propertyNames" in part]
    is_open = not closed_by_default(parts)
    if (possible := values.finite(key_schemas)) is not None:
        names |= dict.fromkeys(name for name in possible if isinstance(name, str))
        is_open = False
    members = []
    for name in names:
        try:
            if key_schemas and not values.finite([{"const": name}, *key_schemas]):
                raise Unsatisfiable(f"propertyNames rules out {name!r:.100}")
            value = values.rule(
                [s for part in parts for s in member_schemas(part, name)], depth + 1
            )
        except Unsatisfiable:
            if name in required:
                raise
        else:
            key = values.lark.terminal(literal(name))
            members.append(Member(f"{key} {marks.colon} {value}", required=name in required))
    other = _other_member(values, parts, list(names), key_schemas, depth) if is_open else None
    return _arranged(values, marks, members, other, least, most)


def closed_by_default(parts: list[Schema]) -> bool:
    """Whether one schema lists the keys, and nothing speaks of others."""
    listing = [part for part in parts if part.get("properties")]
    return (
        len(listing) == 1
        and all(name in listing[0]["properties"] for p in parts for name in p.get("required", ()))
        and all(part.keys().isdisjoint(_OPENERS) for part in parts)
    )


def member_schemas(part: Schema, name: str) -> list[Any]:
    """Those of `part` that apply to the key `name`."""
    found = [part["properties"][name]] if name in part.get("properties", ()) else []
    for pattern, schema in part.get("patternProperties", {}).items():
        if _matcher(pattern).is_valid(name):
            found.append(schema)
    return found or [part.get("additionalProperties", True)]


@lru_cache(maxsize=256)
def _matcher(pattern: str) -> Any:
    return validator({"pattern": pattern})


def _other_member(
    values: Values, parts: list[Schema], names: list[str], key_schemas: list[Any], depth: int
) -> str | None:
    """The rule for a member whose key is none of `names`, if there can be one."""
    patterns = dict.fromkeys(text for part in parts for text in part.get("patternProperties", ()))
    values.exact &= len(patterns) < 2  # A key that matches two is held to either one's schema.
    keys = []
    for key_parts in values.branches([{"type": "string"}, *key_schemas]):
        with suppress(Unsatisfiable):
            keys += values.keys(key_parts, comparable=bool(names or patterns))
    if not keys:
        return None
    unlisted = either(keys) + (f" & ~{either(map(literal, names))}" if names else "")
    unmatched = unlisted
    kinds = []  # The keys, and the schemas for their values.
    for text in patterns:
        pattern = values.pattern(text)
        matching = f"({QUOTE} {pattern.terminal} {QUOTE})"
        kinds.append((f"{unlisted} & {matching}", [_for_pattern(part, text) for part in parts]))
        if pattern.exact:
            unmatched += f" & ~{matching}"
    if not _all_keys_are_evaluated(parts):
        kinds.append((unmatched, [part.get("additionalProperties", True) for part in parts]))
    options, colon = [], values.marks("{}", depth).colon
    for key, schemas in kinds:
        with suppress(Unsatisfiable):
            value = values.rule(schemas, depth + 1)
            options.append(f"{values.lark.terminal(key)} {colon} {value}")
    return values.lark.rule(either(options)) if options else None


def _for_pattern(part: Schema, pattern: str) -> Any:
    if own := part.get("patternProperties"):
        return own.get(pattern, True)
    return part.get("additionalProperties", True)


def _all_keys_are_evaluated(parts: list[Schema]) -> bool:
    """Whether `unevaluatedProperties` forbids whatever no `properties` or pattern covers."""
    elsewhere = ("additionalProperties", "anyOf", "if", "dependentSchemas")
    settings = [part["unevaluatedProperties"] for part in parts if "unevaluatedProperties" in part]
    return settings == [False] and all(part.keys().isdisjoint(elsewhere) for part in parts)


def _arranged(
    values: Values,
    marks: Marks,
    members: list[Member],
    other: str | None,
    least: int,
    most: int | None,
) -> str:
    lark, required = values.lark, [member.body for member in members if member.required]
    if (most is not None and most < len(required)) or (other is None and least > len(members)):
        raise Unsatisfiable("its keys don't fit minProperties or maxProperties")
    if values.any_order and not least and most is None:
        return layout.any_order(lark, marks, members, other)
    if len(required) in (len(members), most):
        values.exact &= least <= max(len(required), 1)  # The other keys might repeat.
        return layout.in_order(lark, marks, required, other, max(least, len(required)), most)
    least = max(least - len(required), 0)
    most = None if most is None else most - len(required)
    if other is None and layout.can_track(members):
        return layout.each_once(lark, marks, members, least=least, most=most)
    values.exact &= not least and most is None
    if layout.can_track(members):
        return layout.each_once(lark, marks, members, other)
    return layout.skipping(lark, marks, members, other)
