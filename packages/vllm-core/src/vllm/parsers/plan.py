"""From a request's tools to the way its replies are constrained and read."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.parsers.base import ReasoningParser, ReasoningState, ReplyShape, ToolParser
from vllm.parsers.choice import choose_parsers
from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.forced import NamedCallParser, RequiredCallsParser, arguments_schema, calls_schema
from vllm.parsers.formats import answer_format, arguments_format
from vllm.parsers.reply import Reply, ReplyReader
from vllm.plugins.kinds import TOOL_PARSERS
from vllm.structured.request import requested_constraint
from vllm.structured.schema import Schema
from vllm.types.conversation import Tool, ToolChoice, read_tool_choice, read_tools
from vllm.types.structured_outputs import ChatRules, Reasoning, StructuredOutputsParams


@dataclass(frozen=True, kw_only=True)
class ReplyPlan:
    """What one request needs of the engine, and how to read its replies."""

    structured_outputs: StructuredOutputsParams | None  # For `SamplingParams`.
    keep_special_tokens: bool  # If so, `skip_special_tokens` must be off.
    tool_names: frozenset[str]
    schemas: Mapping[str, Any] = field(default_factory=dict)  # Those tools' parameters.
    # Of the `strict` tools whose calls may escape the grammar, by name. They are to be validated.
    strict_schemas: Mapping[str, Schema] = field(default_factory=dict)
    parallel_tool_calls: bool
    holds_calls: bool = False  # Whether a grammar sees each call to its end.
    calls_only: bool = False  # Whether it allows nothing else.
    tool_parser: type[ToolParser] | None
    model_format: type[ToolParser]  # Its template may be strict about call ids.
    reasoning_parser: type[ReasoningParser] | None
    reasoning_state: ReasoningState
    prompt: str = field(default="", repr=False)  # For a tool parser that reads the reasoning too.

    @property
    def is_plain(self) -> bool:
        """Whether all the text is content, so that no reader is needed."""
        return self.tool_parser is None and self.reasoning_state == "closed"

    def reader(self) -> ReplyReader:
        max_calls = math.inf if self.parallel_tool_calls else 1
        enders = self.tool_parser.reasoning_enders if self.tool_parser else ()
        reply = Reply(
            self.model_format.new_call_id, max_calls, bool(self.tool_names), enders, self.calls_only
        )
        return ReplyReader(self._read, reply, self.holds_calls)

    def _read(self, text: Cursor, reply: Reply) -> Reading[None]:
        kind = self.tool_parser
        if self.reasoning_parser is not None and not (kind and kind.reasoning):
            yield from self.reasoning_parser.read(text, reply, self.reasoning_state)
            text.taken()
        if kind is not None:
            parser = kind(self.tool_names)
            parser.schemas, parser.prompt = self.schemas, self.prompt
            yield from parser.read(text, reply)


class Parsers:
    """A model's parsers. With no name, each is the one that knows the template; "none" is none."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        chat_template: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self.tool_parser, self.reasoning_parser = choose_parsers(
            tokenizer, tool_parser, reasoning_parser, chat_template
        )
        setting = os.environ.get("VLLM_ENFORCE_STRICT_TOOL_CALLING", "1")
        self._holds_all_calls = setting.lower() not in ("0", "false")
        added = tokenizer.added_tokens_decoder.values() if tokenizer is not None else ()
        special = {token.content for token in added if token.special}
        self._added = {token.content for token in added if token.content.strip()}
        tags = self.reasoning_parser
        self._added -= {tags.end} if tags else set()
        self._special_tags = bool(tags and _spelled_with(special, (tags.start, tags.end)))
        self._special_markers = bool(
            self.tool_parser and _spelled_with(special, self.tool_parser.markers)
        )

    @cached_property
    def budget_tokens(self) -> tuple[int, int] | None:
        """The ids that open and end reasoning. Without them, no thinking budget can be kept."""
        if self.reasoning_parser is None or self._tokenizer is None:
            return None
        start, end = map(
            self._tokenizer.convert_tokens_to_ids, self.reasoning_parser.budget_tokens()
        )
        return None if {start, end} & {None, self._tokenizer.unk_token_id} else (start, end)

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
        """Only `tools` may be called. A forced call wins over `constraint`."""
        tools, forced = _callable(tools, choice), choice.mode == "required"
        if tools and not forced:
            self._check_auto()
        own = self.tool_parser
        reads_all = bool(own and own.reasoning)
        parser = own if tools or reads_all else None
        text = self._text(prompt) if self.reasoning_parser else ""
        state = self.reasoning_state(text)
        schemas = {tool.name: tool.parameters for tool in tools}

        constraint = None if forced else constraint
        held = self._in_own_format(parser, tools, choice, constraint, text) if parser else None
        if forced and not held:
            if choice.name is None:
                parser, schema = RequiredCallsParser, calls_schema(schemas, choice.parallel)
            else:
                parser, schema = NamedCallParser, arguments_schema(schemas[choice.name])
            constraint = StructuredOutputsParams(json=schema, _parameter="tools")
        if constraint := held or constraint:
            rules = constraint._chat or ChatRules()
            # Free text whose calls may end the reasoning is watched for them from its start.
            watched = held and rules.free_text and parser and parser.reasoning_enders
            covered = reads_all and (held or constraint.structural_tag is not None)
            reasoning = None if watched or covered else self.reasoning(state)
            constraint = replace(constraint, _chat=replace(rules, reasoning=reasoning))

        strict = [tool for tool in tools if (held if forced else tool.strict)]
        return ReplyPlan(
            structured_outputs=constraint,
            keep_special_tokens=self._special_tags or (parser is own and self._special_markers),
            tool_names=frozenset(schemas),
            schemas=schemas,
            strict_schemas={tool.name: arguments_schema(tool.parameters) for tool in strict},
            parallel_tool_calls=choice.parallel,
            holds_calls=bool(held and (forced or strict)),
            calls_only=bool(held and forced),
            tool_parser=parser,
            model_format=own or RequiredCallsParser,
            reasoning_parser=self.reasoning_parser,
            reasoning_state=state,
            prompt=text if reads_all else "",
        )

    def reasoning_state(self, prompt: Sequence[int] | str) -> ReasoningState:
        if self.reasoning_parser is None:
            return "closed"
        return self.reasoning_parser.state_after(self._text(prompt), self._added)

    def reasoning(self, state: ReasoningState) -> Reasoning | None:
        """What may come before a constraint's text."""
        if (tags := self.reasoning_parser) is None or state == "closed":
            return None
        return Reasoning(tags.start, tags.end, opened=state == "open")

    def _text(self, prompt: Sequence[int] | str) -> str:
        return prompt if isinstance(prompt, str) else self._tokenizer.decode(list(prompt))

    def _in_own_format(
        self,
        parser: type[ToolParser],
        tools: Sequence[Tool],
        choice: ToolChoice,
        answer: StructuredOutputsParams | None,
        prompt: str,
    ) -> StructuredOutputsParams | None:
        """The constraint that holds calls, and `answer`, as the model writes them."""
        if answer is not None and answer.kind() not in ("json", "json_object"):
            if parser.reasoning is None or answer.kind() == "structural_tag":
                return None
            tools = ()  # Such a constraint leaves no room for a call.
        forced, strict = choice.mode == "required", any(tool.strict for tool in tools)
        free_text = not forced and answer is None
        if free_text and not (strict or (tools and self._holds_all_calls)):
            return None
        shape = ReplyShape(
            tools={tool.name: arguments_format(tool, forced) for tool in tools},
            forced=forced,
            parallel=choice.parallel and choice.name is None,
            answer=answer_format(answer) if answer else None,
            prompt=prompt,
        )
        if (format := parser.reply_format(shape)) is None:
            return None
        return StructuredOutputsParams(
            structural_tag={"type": "structural_tag", "format": format},
            whitespace_pattern=answer.whitespace_pattern if answer else None,
            disable_any_whitespace=answer.disable_any_whitespace if answer else False,
            _parameter=answer._parameter if answer else "tools",
            _chat=ChatRules(free_text=free_text, optional=free_text and not strict),
        )

    def _check_auto(self) -> None:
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


def _spelled_with(tokens: set[str], markup: Sequence[str]) -> bool:
    return any(token in text for text in markup for token in tokens)


def _callable(tools: Sequence[Tool], choice: ToolChoice) -> list[Tool]:
    """Those of `tools` that `choice` leaves."""
    named: dict[str, Tool] = {}
    for tool in tools:
        if not tool.name or tool.name in named:
            problem = f"repeats the name {tool.name!r}" if tool.name else "has no function.name"
            raise VLLMValidationError(
                f"{tool.field} {problem}. Give each tool a name of its own.", parameter="tools"
            )
        named[tool.name] = tool
    if choice.mode == "required" and not tools:
        checks.reject("tool_choice", "forces a call, but `tools` is empty.")
    if choice.name is None:
        return [] if choice.mode == "none" else list(tools)
    if choice.name not in named:
        checks.reject("tool_choice", f"names {choice.name!r:.100}, which is not in `tools`.")
    return [named[choice.name]]
