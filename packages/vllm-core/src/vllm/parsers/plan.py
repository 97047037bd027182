"""From a request's tools to the way its replies are constrained and read."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from vllm import checks
from vllm.exceptions import PluginError, VLLMValidationError
from vllm.parsers.base import ReasoningParser, ReasoningState, ToolParser
from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.forced import (
    NamedCallParser,
    RequiredCallsParser,
    arguments_schema,
    call_schema,
    calls_schema,
)
from vllm.parsers.reply import Reply, ReplyReader
from vllm.plugins.kinds import REASONING_PARSERS, TOOL_PARSERS
from vllm.plugins.registry import Registry
from vllm.structured.request import requested_constraint
from vllm.structured.schema import Schema
from vllm.types.conversation import Tool, ToolChoice, read_tool_choice, read_tools
from vllm.types.structured_outputs import StructuredOutputsParams


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """What one request needs of the engine, and how to read its replies."""

    structured_outputs: StructuredOutputsParams | None  # For `SamplingParams`.
    keep_special_tokens: bool  # If so, `skip_special_tokens` must be off.
    tool_names: frozenset[str]
    # Of the `strict` tools that no grammar holds, by name. Their calls are yet to be validated.
    strict_schemas: Mapping[str, Schema] = field(default_factory=dict)
    parallel_tool_calls: bool
    tool_parser: type[ToolParser] | None
    model_format: type[ToolParser]  # Its template may be strict about call ids.
    reasoning_parser: type[ReasoningParser] | None
    reasoning_state: ReasoningState

    @property
    def is_plain(self) -> bool:
        """Whether all the text is content, so that no reader is needed."""
        return self.tool_parser is None and self.reasoning_state == "closed"

    def reader(self) -> ReplyReader:
        max_calls = math.inf if self.parallel_tool_calls else 1
        reply = Reply(self.model_format.new_call_id, max_calls, self.tool_parser is not None)
        held = bool(self.structured_outputs and self.structured_outputs._call_marker)
        return ReplyReader(self._read, reply, held)

    def _read(self, text: Cursor, reply: Reply) -> Reading[None]:
        if self.reasoning_parser is not None:
            yield from self.reasoning_parser.read(text, reply, self.reasoning_state)
            text.taken()
        if self.tool_parser is not None:
            yield from self.tool_parser(self.tool_names).read(text, reply)


class Parsers:
    """A model's parsers. With no name, the tool parser is the one that knows the template.

    Reasoning is split off only when asked for, since that changes what `content` holds; the name
    "auto" picks that parser from the template too.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        own = getattr(tokenizer, "chat_template", None)
        self.tool_parser = _choose(TOOL_PARSERS, tool_parser or "auto", chat_template or own)
        # The engine's constraints must choose alike, and know only the model's own template.
        self.reasoning_parser = _choose(REASONING_PARSERS, reasoning_parser, own)
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        self._special = {token.content for token in added if token.special}
        self._added = {token.content for token in added if token.content.strip()}
        if self.reasoning_parser is not None:
            self._added -= {self.reasoning_parser.end}

    def plan(self, request: Mapping[str, Any], prompt: Sequence[int] | str) -> ReplyPlan:
        """Plan for a chat request's JSON body, in which None is the same as unset.

        It reads `tools`, `tool_choice`, `parallel_tool_calls`, `response_format`,
        `structured_outputs` and `guided_*`.
        """
        constraint, tools = requested_constraint(request), read_tools(request.get("tools"))
        parallel = request.get("parallel_tool_calls") is not False
        choice = read_tool_choice(request.get("tool_choice"), parallel)
        return self.plan_reply(tools, choice, constraint, prompt)

    def plan_reply(
        self,
        tools: Sequence[Tool],
        choice: ToolChoice,
        constraint: StructuredOutputsParams | None,
        prompt: Sequence[int] | str,
    ) -> ReplyPlan:
        """A forced call wins over `constraint`."""
        functions = _functions(tools)
        parser: type[ToolParser] | None = None
        schema = None
        strict_schemas = {}
        if choice.mode == "required" and not functions:
            checks.reject("tool_choice", "forces a call, but `tools` is empty.")
        if (name := choice.name) is not None:
            if name not in functions:
                checks.reject("tool_choice", f"names {name!r:.100}, which is not in `tools`.")
            functions = {name: functions[name]}
            parser, schema = NamedCallParser, arguments_schema(functions[name])
        elif choice.mode == "required":
            parser, schema = RequiredCallsParser, calls_schema(functions, choice.parallel)
        elif choice.mode == "auto" and functions:
            parser = self._auto_parser()
            if constraint or parser.call_marker is None:
                strict_schemas = {x.name: arguments_schema(x.parameters) for x in tools if x.strict}
            else:
                constraint = _strict_calls(tools, parser.call_marker)
        if schema is not None:
            constraint = StructuredOutputsParams(json=schema, _parameter="tools")
        markers = set(parser.markers if parser else ())
        if self.reasoning_parser is not None:
            markers |= {self.reasoning_parser.start, self.reasoning_parser.end}
        return ReplyPlan(
            structured_outputs=constraint,
            keep_special_tokens=not markers.isdisjoint(self._special),
            tool_names=frozenset(functions),
            strict_schemas=strict_schemas,
            parallel_tool_calls=choice.parallel,
            tool_parser=parser,
            model_format=self.tool_parser or RequiredCallsParser,
            reasoning_parser=self.reasoning_parser,
            reasoning_state=self.reasoning_state(prompt),
        )

    def reasoning_state(self, prompt: Sequence[int] | str) -> ReasoningState:
        if self.reasoning_parser is None:
            return "closed"
        if not isinstance(prompt, str):
            prompt = self._tokenizer.decode(list(prompt))
        return self.reasoning_parser.state_after(prompt, self._added)

    def _auto_parser(self) -> type[ToolParser]:
        if self.tool_parser is None and not TOOL_PARSERS.names():
            message = 'tool_choice "auto" needs the package vllm-structured. Install it.'
            raise VLLMValidationError(message, parameter="tool_choice")
        if self.tool_parser is None:
            raise VLLMValidationError(
                'tool_choice "auto" needs a tool parser, and the chat template shows no known '
                f"format. Set --tool-call-parser to one of {', '.join(TOOL_PARSERS.names())}, "
                'or use tool_choice "required" or a named tool.',
                parameter="tool_choice",
            )
        return self.tool_parser


def _choose(registry: Registry[Any], name: str | None, templates: str | dict | None) -> Any:
    """The parser called `name`. For "auto", the only one that recognizes `templates`, if any."""
    if name != "auto":
        return registry.load(name) if name else None
    template = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    found = set()
    for candidate in registry.names() if template else ():
        try:
            found.add(registry.load(candidate))
        except PluginError:
            continue  # Nobody asked for it.
    found = {parser for parser in found if parser.recognizes(template)}
    return found.pop() if len(found) == 1 else None


def _functions(tools: Sequence[Tool]) -> dict[str, object]:
    """Each tool's parameters, by name."""
    functions: dict[str, object] = {}
    for tool in tools:
        if not tool.name or tool.name in functions:
            problem = f"repeats the name {tool.name!r}" if tool.name else "has no function.name"
            raise VLLMValidationError(
                f"{tool.field} {problem}. Give each tool a name of its own.", parameter="tools"
            )
        functions[tool.name] = tool.parameters
    return functions


def _strict_calls(tools: Sequence[Tool], marker: str) -> StructuredOutputsParams | None:
    """Holds the model's own calls to the schemas of those tools that are `strict`."""
    if not any(tool.strict for tool in tools):
        return None
    anything = {"additionalProperties": True}
    schemas = {tool.name: tool.parameters if tool.strict else anything for tool in tools}
    return StructuredOutputsParams(
        json=call_schema(schemas), _parameter="tools", _call_marker=marker
    )
