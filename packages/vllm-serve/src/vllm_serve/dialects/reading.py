"""Help in reading a request into a conversation. A `field` is the client's name for a value."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import Any

from vllm.api import Message, StructuredOutputsParams, Tool, checks
from vllm_serve.dialects.fields import Json

# Templates have no place for these, so they follow a tool's description.
_TOOL_NOTES = {"input_examples": "Examples of input", "output_schema": "Schema of the result"}


def objects(field: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A list's objects, each after its own field."""
    for index, item in enumerate(checks.items(field, value)):
        yield f"{field}[{index}]", checks.mapping(f"{field}[{index}]", item)


def text_of(field: str, holder: Mapping[str, Any], key: str) -> str:
    return checks.text(f"{field}.{key}", holder.get(key))


def optional_text(field: str, holder: Mapping[str, Any] | None, key: str) -> str | None:
    return None if holder is None or holder.get(key) is None else text_of(field, holder, key)


def function_tool(field: str, tool: Mapping[str, Any], schema_key: str) -> Tool:
    """From an object that has a name, a description and a schema side by side."""
    function: Json = {"name": text_of(field, tool, "name")}
    if not function["name"]:
        checks.refuse(f"{field}.name", "", "a name")
    callers = checks.items(f"{field}.allowed_callers", tool.get("allowed_callers") or ["direct"])
    if "direct" not in callers:
        expected = 'a list with "direct", as the server runs no code'
        checks.refuse(f"{field}.allowed_callers", callers, expected)
    lines = [] if tool.get("description") is None else [text_of(field, tool, "description")]
    for key, heading in _TOOL_NOTES.items():
        if tool.get(key):
            lines.append(f"{heading}: {json.dumps(tool[key], ensure_ascii=False)}")
    if lines:
        function["description"] = "\n".join(lines)
    if tool.get(schema_key) is not None:
        function["parameters"] = checks.mapping(f"{field}.{schema_key}", tool[schema_key])
    if checks.boolean(f"{field}.strict", tool.get("strict") or False):
        function["strict"] = True
    return Tool.from_definition({"type": "function", "function": function}, field)


def only_allowed(field: str, allowed: list[Tool], tools: list[Tool]) -> list[Tool]:
    """The others are left out of the prompt too, or the model could still call them."""
    names = {tool.name for tool in allowed}
    if unknown := names - {tool.name for tool in tools}:
        checks.refuse(field, sorted(unknown), "functions that are among tools")
    return [tool for tool in tools if tool.name in names]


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
