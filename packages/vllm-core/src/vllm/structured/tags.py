"""Structural tags as data: JSON that puts literal text, free text and schemas together."""

from collections.abc import Iterator
from typing import Any

from vllm import checks
from vllm.structured.schema import load_schema

# A node of one, such as `{"type": "const_string", "value": "a"}`.
TagFormat = dict[str, Any]

_CHILDREN = ("content", "elements", "tags", "separator")


def load_format(value: object, parameter: str) -> TagFormat:
    """A private copy of a tag's format. The older `structures` become `triggered_tags`."""
    match tag := load_schema(value, parameter):
        case {"format": dict(format)}:
            return format
        case {"structures": list(structures), "triggers": list(triggers)}:
            tags = [_structure(each, parameter) for each in structures]
            return {"type": "triggered_tags", "triggers": triggers, "tags": tags}
    checks.refuse(parameter, tag, "a structural tag with a format, or structures and triggers")


def _structure(structure: object, parameter: str) -> TagFormat:
    match structure:
        case {"begin": str(begin), "end": str(end), **others}:
            schema = others.get("schema")
            content = {"type": "json_schema", "json_schema": True if schema is None else schema}
            return {"type": "tag", "begin": begin, "content": content, "end": end}
    checks.refuse(parameter, structure, "structures that each have a begin, a schema and an end")


def subformats(format: TagFormat) -> Iterator[TagFormat]:
    """`format` and each format in it."""
    pending: list[Any] = [format]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += node
        elif isinstance(node, dict):
            yield node
            pending += [node[key] for key in _CHILDREN if key in node]
