"""Calls that `tool_choice` forces. A schema holds the model to plain JSON, whatever its format."""

from collections.abc import Mapping
from typing import Any

from vllm import checks
from vllm.parsers.base import ToolParser
from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.json_calls import read_arguments, read_call_list
from vllm.parsers.reply import Reply
from vllm.structured.schema import Schema, check_schema, load_schema, subschemas


class NamedCallParser(ToolParser):
    """The reply is the arguments of the only tool."""

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        (name,) = self.tool_names
        yield from text.space()
        yield from read_arguments(text, reply, name)


class RequiredCallsParser(ToolParser):
    """The reply is a list of calls. One cut off before its arguments holds nothing to keep."""

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        yield from text.space()
        reply.unfinished |= not (yield from read_call_list(text, reply))
        if (yield from text.peek()):
            reply.content(text.taken())


def arguments_schema(parameters: object) -> Schema:
    """A copy of a tool's parameters, as the schema of an object."""
    schema = {"type": "object", **load_schema(parameters or {"properties": {}}, "tools")}
    check_schema(schema, "tools")
    if schema["type"] != "object":
        checks.refuse("tools", schema["type"], 'functions whose parameters have the type "object"')
    if schema.get("properties") == {}:
        schema.setdefault("additionalProperties", False)
    return schema


def calls_schema(tools: Mapping[str, object], parallel: bool) -> Schema:
    """The schema of a list of calls to `tools`, which maps names to parameters."""
    definitions: dict[str, Any] = {}
    calls = []
    for index, (name, parameters) in enumerate(tools.items()):
        definitions |= _as_definitions(arguments_schema(parameters), f"tool{index}")
        members = {"name": {"enum": [name]}, "arguments": {"$ref": f"#/$defs/tool{index}"}}
        closed = {"required": list(members), "additionalProperties": False}
        calls.append({"type": "object", "properties": members, **closed})
    counts = {"minItems": 1} if parallel else {"minItems": 1, "maxItems": 1}
    return {"type": "array", "items": {"anyOf": calls}, **counts, "$defs": definitions}


def _as_definitions(schema: Schema, label: str) -> dict[str, Any]:
    """`schema` and its definitions, renamed and re-pointed so that no other tool's can clash."""
    homes = {"$defs": f"{label}.defs.", "definitions": f"{label}.definitions."}
    for node in subschemas(schema):
        node.pop("$id", None)
        if isinstance(node.get("$anchor"), str):
            node["$anchor"] = f"{label}.{node['$anchor']}"
        if isinstance(ref := node.get("$ref"), str) and ref.startswith("#"):
            section, _, rest = ref[2:].partition("/")
            if ref[1:2] not in ("", "/"):
                node["$ref"] = f"#{label}.{ref[1:]}"
            else:
                path = homes[section] + rest if section in homes else label + ref[1:]
                node["$ref"] = f"#/$defs/{path}"
    schema.pop("$schema", None)
    definitions = {label: schema}
    for section, home in homes.items():
        if isinstance(schema.get(section), dict):
            definitions |= {home + name: value for name, value in schema.pop(section).items()}
    return definitions
