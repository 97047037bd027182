"""Help in reading a request into a conversation. A `field` is the client's name for a value."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from vllm.api import Message, StructuredOutputsParams, checks


def objects(field: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A list's objects, each after its own field."""
    for index, item in enumerate(checks.items(field, value)):
        yield f"{field}[{index}]", checks.mapping(f"{field}[{index}]", item)


def text_of(field: str, holder: Mapping[str, Any], key: str) -> str:
    return checks.text(f"{field}.{key}", holder.get(key))


def optional_text(field: str, holder: Mapping[str, Any] | None, key: str) -> str | None:
    return None if holder is None or holder.get(key) is None else text_of(field, holder, key)


def as_json(value: Any) -> str:
    """For the model to read, where a template has no place for a value."""
    return json.dumps(value, ensure_ascii=False)


def output_format(field: str, given: Any, kinds: Collection[str]) -> StructuredOutputsParams | None:
    """From an object whose `type` is one of `kinds`, beside its `schema`."""
    if given is None:
        return None
    match checks.choice(f"{field}.type", checks.mapping(field, given).get("type"), kinds):
        case "json_object":
            return StructuredOutputsParams(json_object=True, _parameter=field)
        case "json_schema":
            schema = checks.mapping(f"{field}.schema", given.get("schema"))
            return StructuredOutputsParams(json=schema, _parameter=field)
    return None


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Many templates allow only one, so those at the start are joined."""
    opening = list(takewhile(lambda message: message.role in ("system", "developer"), messages))
    said, rest = [message for message in opening if message.parts], messages[len(opening) :]
    parts = [part for message in said for part in message.parts]
    return [replace(said[0], parts=parts), *rest] if said else rest
