"""From a response's tools to functions, and from a function's name back to the client's."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from vllm.api import ContentPart, Tool, ToolChoice, checks
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.reading import as_json, objects, optional_text, text_of
from vllm_serve.dialects.tools import (
    Toolbox,
    check_allowed,
    custom_tool,
    function_tool,
    object_schema,
)

logger = logging.getLogger("vllm.serve")

_HOSTED = (
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "clock",
    "programmatic_tool_calling",
)
# Tools that the client runs and the API defines, and the key of the arguments in a call's item.
BUILT_IN = {"tool_search": "arguments", "shell": "action", "apply_patch": "operation"}
_KINDS = "function", "custom", "namespace", *BUILT_IN, *_HOSTED
_MAX_NAMESPACE = 256  # Characters. Each of its tools repeats them.

_DIFF = (
    'For create_file, every line of the file after a "+". For update_file, hunks that each start '
    'with a line "@@", and whose lines start with " " (kept), "-" or "+". For delete_file, empty.'
)
_FUNCTIONS: dict[str, Json] = {
    "tool_search": {
        "description": "Finds more tools, and loads them so that they can be called.",
        "parameters": object_schema({"query": {"type": "string"}}, required=["query"]),
    },
    "shell": {
        "description": "Runs shell commands in order, and returns their output.",
        "parameters": object_schema(
            {
                "commands": {"type": "array", "items": {"type": "string"}},
                "timeout_ms": {"type": "integer"},
                "max_output_length": {"type": "integer"},
            },
            required=["commands"],
        ),
        "strict": True,
    },
    "apply_patch": {
        "description": "Creates, updates or deletes one file.",
        "parameters": object_schema(
            {
                "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                "path": {"type": "string"},
                "diff": {"type": "string", "description": _DIFF},
            },
            required=["type", "path", "diff"],
        ),
        "strict": True,
    },
}


class ClientTool(NamedTuple):
    """What the client knows a function as."""

    kind: str  # "function", "custom" or one of `BUILT_IN`.
    name: str
    namespace: str | None = None


def function_name(field: str, holder: Mapping[str, Any]) -> str:
    """From a name and its namespace. Templates and formats of calls know only flat names."""
    name, namespace = text_of(field, holder, "name"), optional_text(field, holder, "namespace")
    return f"{namespace.rstrip('_')}__{name}" if namespace and name else name


class ResponseTools(Toolbox):
    def __init__(self, given: list[Json]) -> None:
        super().__init__()
        self.client_tools: dict[str, ClientTool] = {}  # By the function's name.
        self._searches = any(
            tool.get("type") == "tool_search" and not _is_hosted("tools", tool) for tool in given
        )
        self.declare_all("tools", given)

    def declare_all(self, field: str, given: Any) -> None:
        """A deferred tool waits only if there is a search that could find it."""
        for tool in self._read(field, given):
            self.declare(replace(tool, deferred=tool.deferred and self._searches))

    def define_all(self, field: str, given: Any) -> list[ContentPart]:
        return [self.define(tool) for tool in self._read(field, given)]

    def read_choice(self, choice: str | Json | None, parallel: bool) -> ToolChoice:
        mode: Any
        if not isinstance(choice, dict):
            mode = "auto" if choice is None else choice
            checks.choice("tool_choice", mode, ("none", "auto", "required"))
            return ToolChoice(mode=mode, parallel=parallel)
        kinds = "function", "custom", *BUILT_IN, "allowed_tools"
        if checks.choice("tool_choice.type", choice.get("type"), kinds) != "allowed_tools":
            [name] = self._named([("tool_choice", choice)])
            return ToolChoice(mode="required", name=name, parallel=parallel)
        mode = checks.choice("tool_choice.mode", choice.get("mode"), ("auto", "required"))
        names = self._named(list(objects("tool_choice.tools", choice.get("tools"))))
        allowed = check_allowed("tool_choice.tools", names, self.tools.values())
        return ToolChoice(mode=mode, parallel=parallel, allowed=allowed)

    def _named(self, references: list[tuple[str, Mapping[str, Any]]]) -> set[str]:
        """The functions that they mean. A namespace may go unsaid if no other tool has the name."""
        by_name: dict[str, list[str]] = {}
        by_namespace: dict[str | None, list[str]] = {}
        for name, tool in self.client_tools.items():
            by_name.setdefault(tool.name, []).append(name)
            by_namespace.setdefault(tool.namespace, []).append(name)
        names, namespaces = set(), set()
        for field, reference in references:
            kind = checks.choice(f"{field}.type", reference.get("type"), _KINDS)
            if kind == "namespace":
                namespaces.add(text_of(field, reference, "name"))
            elif kind in BUILT_IN:
                names.add(kind)
            elif kind not in _HOSTED:
                name = function_name(field, reference)
                found = by_name.get(name, [])
                names.add(found[0] if len(found) == 1 and name not in self.tools else name)
        return names.union(*(by_namespace.get(name, [name]) for name in namespaces))

    def _read(self, field: str, given: Any) -> Iterator[Tool]:
        for path, tool in objects(field, given):
            kind = checks.choice(f"{path}.type", tool.get("type"), _KINDS)
            if _is_hosted(path, tool):
                _log_left_out(kind)
            elif kind == "namespace":
                yield from self._members(path, tool)
            elif kind in BUILT_IN:
                self.client_tools[kind] = ClientTool(kind, kind)
                yield _built_in(path, kind, tool)
            else:
                yield self._tool(path, tool, namespace=None)

    def _members(self, field: str, group: Mapping[str, Any]) -> Iterator[Tool]:
        """The namespace's description goes before that of the first tool that the model sees."""
        namespace = text_of(field, group, "name")
        if not 0 < len(namespace) <= _MAX_NAMESPACE:
            checks.refuse(f"{field}.name", namespace, f"of 1 to {_MAX_NAMESPACE} characters")
        members = list(objects(f"{field}.tools", group.get("tools")))
        first = next((i for i, (_, x) in enumerate(members) if not x.get("defer_loading")), 0)
        for index, (path, tool) in enumerate(members):
            if index == first and (about := optional_text(field, group, "description")):
                own = optional_text(path, tool, "description") or ""
                tool = {**tool, "description": f"About the {namespace} tools: {about}\n\n{own}"}
            yield self._tool(path, tool, namespace)

    def _tool(self, field: str, tool: Mapping[str, Any], namespace: str | None) -> Tool:
        kind = checks.choice(f"{field}.type", tool.get("type"), ("function", "custom"))
        name = function_name(field, {"name": tool.get("name"), "namespace": namespace})
        self.client_tools[name] = ClientTool(kind, tool["name"], namespace)
        if kind == "custom":
            return custom_tool(field, {**tool, "name": name})
        return function_tool(field, {**tool, "name": name}, "parameters")


def _built_in(field: str, kind: str, tool: Mapping[str, Any]) -> Tool:
    given = {key: value for key, value in tool.items() if value is not None}
    function = {**_FUNCTIONS[kind], **given, "name": kind}
    if kind == "shell" and (skills := given.get("environment", {}).get("skills")):
        description = text_of(field, function, "description")
        function["description"] = f"{description}\nSkills on disk: {as_json(skills)}"
    return function_tool(field, function, "parameters")


def _is_hosted(field: str, tool: Mapping[str, Any]) -> bool:
    if tool["type"] == "tool_search":
        return tool.get("execution") != "client"
    if tool["type"] == "shell" and tool.get("environment") is not None:
        return checks.mapping(f"{field}.environment", tool["environment"]).get("type") != "local"
    return tool["type"] in _HOSTED


@cache
def _log_left_out(kind: str) -> None:
    """Once for each kind, as an agent sends the same tools with every turn."""
    logger.warning("The hosted tool %s is left out of prompts: the server runs no tools.", kind)
