"""Reading tools of any kind as functions, and following which of them the model may call."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from vllm.api import TextPart, Tool, ToolChoice, VLLMValidationError, checks
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.reading import as_json, optional_text, text_of

# Templates have no place for these, so they follow a tool's description.
_TOOL_NOTES = {"input_examples": "Examples of input", "output_schema": "Schema of the result"}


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
    deferred = checks.boolean(f"{field}.defer_loading", tool.get("defer_loading") or False)
    read = Tool.from_definition({"type": "function", "function": function}, field)
    return replace(read, deferred=deferred)


def custom_tool(field: str, tool: Mapping[str, Any], grammar_key: str | None = None) -> Tool:
    """One that takes free text. With a `grammar_key`, its format holds the grammar under that."""
    lines = [optional_text(field, tool, "description"), 'Give the whole text as "input".']
    text: Json = {"type": "string", "description": "The text, as the tool is to get it."}
    path = f"{field}.format"
    form = checks.mapping(path, tool.get("format") or {"type": "text"})
    if checks.choice(f"{path}.type", form.get("type"), ("text", "grammar")) == "grammar":
        if grammar_key is not None:
            path = f"{path}.{grammar_key}"
            form = checks.mapping(path, form.get(grammar_key))
        definition = text_of(path, form, "definition")
        if checks.choice(f"{path}.syntax", form.get("syntax"), ("lark", "regex")) == "lark":
            lines.append(f"It must follow this Lark grammar:\n{definition}")
        else:
            text["pattern"] = f"^(?:{definition})$"
            lines.append(f"It must match this regular expression: {definition}")
    function = {
        **tool,
        "description": "\n".join(filter(None, lines)),
        "parameters": object_schema({"input": text}, required=["input"]),
        "strict": "pattern" in text,
    }
    return replace(function_tool(field, function, "parameters"), custom=True)


def object_schema(properties: Json, required: Iterable[str] = ()) -> Json:
    closed = {"required": list(required), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def check_allowed(field: str, names: Collection[str], tools: Iterable[Tool]) -> frozenset[str]:
    """For `ToolChoice.allowed`."""
    if unknown := set(names) - {tool.name for tool in tools}:
        checks.refuse(field, sorted(unknown), "functions that are among tools")
    return frozenset(names)


class Toolbox:
    """A request's tools, and those that its messages load and withdraw.

    A tool that is loaded later is defined in the message that loads it. The start of the prompt
    then stays the same, and so in the prefix cache.
    """

    def __init__(self) -> None:
        self.tools: dict[str, Tool] = {}
        self._defined: set[str] = set()  # To the model, by the template or by a message.
        self._withdrawn: set[str] = set()

    def declare(self, tool: Tool) -> None:
        """A deferred tool is unknown to the model until it is loaded."""
        if tool.name in self.tools:
            problem = f"repeats the name {tool.name!r:.100}. Give each tool a name of its own."
            raise VLLMValidationError(f"{tool.field} {problem}", parameter="tools")
        self.tools[tool.name] = tool
        if not tool.deferred:
            self._defined.add(tool.name)

    def define(self, tool: Tool) -> TextPart:
        """Loads a tool whose definition is in a message. Returns what the model reads there."""
        known = self.tools.get(tool.name)
        if known is not None and not known.deferred:  # The template goes on showing the first.
            self.tools[tool.name] = replace(tool, definition=known.definition, deferred=False)
        else:
            self.tools[tool.name] = replace(tool, deferred=True)
        self._defined.add(tool.name)
        self._withdrawn.discard(tool.name)
        return TextPart(f"You can now call this tool: {as_json(tool.definition['function'])}")

    def load(self, name: str) -> TextPart:
        """The same, for a tool that a message only names."""
        if name in self.tools and name not in self._defined:
            return self.define(self.tools[name])
        self._withdrawn.discard(name)
        return TextPart(f"Tool: {name}")

    def withdraw(self, name: str) -> TextPart:
        self._withdrawn.add(name)
        return TextPart(f"You can no longer call the tool {name}.")

    def resolve(self, choice: ToolChoice) -> tuple[list[Tool], ToolChoice]:
        """For a `Conversation`, once all its messages are read."""
        chosen = {choice.name, *(choice.allowed or ())} - self._defined
        # A template says how calls are written only if it has a tool to show.
        show_all = all(tool.deferred for tool in self.tools.values())
        tools = [
            replace(tool, deferred=False) if show_all or name in chosen else tool
            for name, tool in self.tools.items()
            if show_all or name in chosen or name in self._defined
        ]
        names = frozenset(tool.name for tool in tools)
        allowed = (names if choice.allowed is None else choice.allowed) - self._withdrawn
        return tools, replace(choice, allowed=None if allowed == names else allowed)
