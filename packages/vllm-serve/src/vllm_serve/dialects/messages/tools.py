"""From a message's tools to functions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm.api import Tool, checks
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.reading import objects
from vllm_serve.dialects.tools import Toolbox, function_tool, object_schema

_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_FILE_COMMANDS = (
    "view shows a file or a folder, or a file's lines in view_range. create writes file_text. "
    "str_replace puts new_str in the place of old_str, which must occur once. insert puts "
    "insert_text after the line insert_line."
)
_FILE_KEYS = {
    "path": _TEXT,
    "view_range": {"type": "array", "items": _NUMBER},
    **dict.fromkeys(["file_text", "old_str", "new_str", "insert_text"], _TEXT),
    "insert_line": _NUMBER,
}


def _commands(*more: str) -> Json:
    return {"command": _TEXT | {"enum": ["view", "create", "str_replace", "insert", *more]}}


# Tools that the client runs, and whose schemas Anthropic's models know without being told.
_BUILT_IN: dict[str, Json] = {
    "bash_20250124": {
        "description": "Runs a command in a lasting bash session, or restarts the session.",
        "input_schema": object_schema({"command": _TEXT, "restart": {"type": "boolean"}}),
    },
    "text_editor_20250728": {
        "description": f"Views and edits files. {_FILE_COMMANDS}",
        "input_schema": object_schema(_commands() | _FILE_KEYS, required=["command", "path"]),
    },
    "memory_20250818": {
        "description": "Keeps notes between conversations, in files under /memories. Look there "
        f"before you start a task. {_FILE_COMMANDS} delete removes path. rename moves old_path "
        "to new_path.",
        "input_schema": object_schema(
            _commands("delete", "rename") | _FILE_KEYS | {"old_path": _TEXT, "new_path": _TEXT},
            required=["command"],
        ),
    },
}


def read_toolbox(given: list[Json]) -> Toolbox:
    """In place of a search that the server would run, every deferred tool is loaded."""
    toolbox, searches = Toolbox(), any(map(_is_search, given))
    for field, definition in objects("tools", given):
        if not _is_search(definition):
            tool = read_tool(field, definition)
            toolbox.declare(replace(tool, deferred=tool.deferred and not searches))
    return toolbox


def read_tool(field: str, tool: Mapping[str, Any]) -> Tool:
    kind, kinds = tool.get("type"), ("custom", *_BUILT_IN)
    if kind not in (None, *kinds):
        expected = f"one of {', '.join(kinds)}, as the server runs no tools itself"
        checks.refuse(f"{field}.type", kind, expected)
    return function_tool(field, {**tool, **_BUILT_IN.get(kind or "", {})}, "input_schema")


def _is_search(tool: Mapping[str, Any]) -> bool:
    return isinstance(kind := tool.get("type"), str) and kind.startswith("tool_search_tool_")
