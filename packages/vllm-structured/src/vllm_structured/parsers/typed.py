"""From a value's text to the type that its tool's schema gives it."""

import json
from contextlib import suppress
from typing import Any

from vllm.api import follow
from vllm_structured.parsers.literals import parse_literal

_MAX_SCHEMAS = 64  # That are looked through for one value.
_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class ValueSchema:
    """What a tool's parameters say of one value. They are unchecked, and may be anything."""

    def __init__(self, schemas: list[Any], root: Any) -> None:
        self._root = root
        self._parts: list[dict[str, Any]] = []
        while schemas and len(self._parts) < _MAX_SCHEMAS:
            if isinstance(part := schemas.pop(), dict):
                self._parts.append(part)
                schemas += [
                    x for key in ("anyOf", "oneOf", "allOf") for x in _listed(part.get(key))
                ]
                schemas += [follow(root, part["$ref"])] if isinstance(part.get("$ref"), str) else []

    @classmethod
    def of_tool(cls, parameters: Any) -> "ValueSchema":
        return cls([parameters], parameters)

    def member(self, key: str) -> "ValueSchema":
        listed = [
            x["properties"].get(key) for x in self._parts if isinstance(x.get("properties"), dict)
        ]
        others = [part.get("additionalProperties") for part in self._parts]
        return ValueSchema(listed if any(listed) else others, self._root)

    def item(self) -> "ValueSchema":
        return ValueSchema([part.get("items") for part in self._parts], self._root)

    def types(self) -> set[str]:
        """None of them, if it doesn't say."""
        found = set()
        for part in self._parts:
            values = [*_listed(part.get("enum")), *([part["const"]] if "const" in part else [])]
            found |= {_TYPES.get(type(value), "string") for value in values}
            found |= {x for x in _listed(part.get("type")) if isinstance(x, str)}
            found |= {"null"} if part.get("nullable") is True else set()
        return found

    def value(self, text: str, string_first: bool = True) -> Any:
        """What `text` spells in JSON or Python, or else `text`.

        It also stays a string if the schema allows those, and not what it spells.
        """
        with suppress(ValueError):
            value, types = parse_literal(text), self.types()
            kind = _TYPES[type(value)]
            fits = kind in types or (
                kind in ("integer", "number") and bool(types & {"integer", "number"})
            )
            may_be_text = string_first and ("string" in types or not types)
            if not may_be_text or (kind != "string" and (fits or not types)):
                return value
        return text


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def inside_string(text: str) -> str:
    return as_json(text)[1:-1]


def _listed(value: Any) -> list[Any]:
    return value[:_MAX_SCHEMAS] if isinstance(value, list) else [] if value is None else [value]
