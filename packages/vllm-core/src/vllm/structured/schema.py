"""JSON schemas as data."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote

from vllm.exceptions import VLLMValidationError

Schema = dict[str, Any]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_WRAPPERS = ("schema", "json_schema", "function", "parameters", "input_schema")
_COMBINERS = ("allOf", "anyOf", "oneOf")
_CHILDREN = (
    *_COMBINERS,
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
    "contains",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
)


def compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


@contextmanager
def _as_json(parameter: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise VLLMValidationError(
            f"{parameter} is not valid JSON: {error}.", parameter=parameter
        ) from None


def json_text(value: object, parameter: str) -> str:
    """Of what is given as a dict, as text or as a pydantic class."""
    if hasattr(value, "model_json_schema"):
        value = value.model_json_schema()
    if isinstance(value, str):
        return value.removeprefix("\ufeff")
    with _as_json(parameter):
        return compact(value)


def load_schema(value: object, parameter: str) -> Schema:
    """A private copy of a JSON object, in any form that `json_text` takes."""
    text = json_text(value, parameter)
    with _as_json(parameter):
        schema = json.loads(text)
        json.dumps(schema, allow_nan=False, ensure_ascii=False).encode()
    if not isinstance(schema, dict):
        raise VLLMValidationError(
            f"{parameter} must hold a JSON object, got {schema!r:.100}.", parameter=parameter
        )
    return schema


def unwrapped(schema: Schema) -> Schema:
    """The schema in a response format or a tool. As a schema, such a wrapper allows anything."""
    while True:
        typed = schema.get("type") in ("json_schema", "function")
        labels = ("name", "description", "strict", *["type"] * typed)
        match [key for key in schema if key not in labels]:
            case [key] if key in _WRAPPERS and isinstance(schema[key], dict):
                schema = schema[key]
            case _:
                return schema


def subschemas(schema: Schema) -> Iterator[Schema]:
    """`schema` and each schema in it, but no look-alike among its values, as in a `const`."""
    pending: list[Any] = [schema]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            for key, value in node.items():
                if key in _CHILDREN:
                    pending.append(value)
                elif key in _MAPS and isinstance(value, dict):
                    pending += value.values()


def depth(value: object) -> int:
    """How deeply objects and arrays nest."""
    levels, level = 0, [value]
    while level := [node for node in level if isinstance(node, dict | list)]:
        levels += 1
        level = [item for n in level for item in (n.values() if isinstance(n, dict) else n)]
    return levels


def check_schema(schema: Schema, parameter: str) -> None:
    """Refuse the common mistakes, and any reference to another document."""
    nodes = list(subschemas(schema))
    bundled = any("$id" in node for node in nodes[1:])  # Then a pointer may start at one of those.
    for node in nodes:
        if problem := _problem(node, schema, bundled):
            raise VLLMValidationError(
                f"{parameter} is not a usable JSON Schema: {problem}.", parameter=parameter
            )


def _problem(node: Schema, root: Schema, bundled: bool) -> str | None:
    types = node.get("type", [])
    for name in types if isinstance(types, list) else [types]:
        if name not in _TYPES:
            return f"the type {name!r:.100} is none of {', '.join(_TYPES)}"
    for key in _MAPS:
        if not isinstance(members := node.get(key, {}), dict):
            return f"{key} must be an object, got {members!r:.100}"
        for name, member in members.items():
            if not isinstance(member, dict | bool):
                example = '{"type": "string"}'
                return f"{name!r:.100} must be a schema such as {example}, got {member!r:.100}"
    if not isinstance(ref := node.get("$ref", "#"), str) or not ref.startswith("#"):
        return f'$ref {ref!r:.100} must start with "#": no other document is fetched'
    if ref.startswith("#/") and not bundled and follow(root, ref) is None:
        return f"$ref {ref!r:.100} points at nothing"
    return None


def follow(node: Any, ref: str) -> Any:
    """What a JSON pointer after "#" points at, or None."""
    try:
        for step in unquote(ref).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except (LookupError, TypeError, ValueError):
        return None
    return node


def close_objects(schema: Schema) -> None:
    """Forbid unlisted keys in each object that lists properties and says nothing about others."""
    nodes = list(subschemas(schema))
    if any(map(_merges, nodes)):
        return  # Closing one part would rule out the other part's keys.
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        needs_others = "minProperties" in node or any(str(key) not in listed for key in required)
        if not needs_others and "patternProperties" not in node:
            node.setdefault("additionalProperties", False)


def _merges(node: Schema) -> bool:
    """Whether one object must satisfy several schemas."""
    parts = sum(key in node for key in ("$ref", "anyOf", "oneOf"))
    parts += "properties" in node or "required" in node
    return parts + (len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0) > 1
