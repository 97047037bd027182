"""A conversation in no API's words. Each API's reader makes one, and the chat template shows it.

A `field` is the client's name for that piece, such as "input[2]", which errors use.
"""

import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from vllm import checks

if TYPE_CHECKING:
    from vllm.types.structured_outputs import StructuredOutputsParams


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(frozen=True, slots=True, kw_only=True)
class MediaPart:
    modality: str = "image"  # Or "video" or "audio".
    source: Any  # A URL, or in the library anything that `multi_modal_data` takes.
    low_detail: bool = False
    field: str


ContentPart = TextPart | MediaPart


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolCall:
    id: str | None
    name: str
    arguments: str | Mapping[str, Any]  # Text is as a model wrote it, so it may not be JSON.
    extra: Mapping[str, Any] | None = None  # Other keys, which a chat template may know.
    field: str


@dataclass(slots=True, kw_only=True)
class Message:
    role: str
    parts: list[ContentPart] = dataclasses.field(default_factory=list)
    name: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = dataclasses.field(default_factory=list)
    tool_call_id: str | None = None  # Of the call that a tool's message answers.
    extra: Mapping[str, Any] | None = None  # Other keys, which a chat template may know.
    field: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    name: str  # Empty if the definition has none.
    parameters: object  # A JSON schema, or None.
    strict: bool  # Whether even a call that the model chooses to make is held to the schema.
    definition: Any  # What the chat template is given, whose form Transformers sets.
    field: str
    # A custom tool takes free text. The model sees a function of one string, called "input".
    custom: bool = False
    deferred: bool = False  # It may be called, but a message has its definition, not the template.

    @classmethod
    def from_definition(cls, definition: Any, field: str) -> Self:
        name = _function_name(definition)
        function = definition["function"] if name else {}
        return cls(
            name=name,
            parameters=function.get("parameters"),
            strict=bool(function.get("strict")),
            definition=definition,
            field=field,
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str | None = None  # With "required", the one tool to call.
    parallel: bool = True  # Whether a reply may have several calls.
    allowed: frozenset[str] | None = None  # Only these may be called. All stay in the prompt.


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningOptions:
    """None leaves a choice to the chat template."""

    enabled: bool | None = None
    effort: str | None = None

    @classmethod
    def from_effort(cls, effort: str | None) -> Self:
        """Where the effort is the switch too, and "none" is off."""
        if effort is None:
            return cls()
        return cls(enabled=False) if effort == "none" else cls(enabled=True, effort=effort)


@dataclass(slots=True, kw_only=True)
class Conversation:
    """What has been said, and the form that the reply is to take."""

    messages: list[Message]
    field: str = "messages"
    tools: list[Tool] = dataclasses.field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    output_format: "StructuredOutputsParams | None" = None
    documents: list[Any] | None = None
    add_generation_prompt: bool | None = True  # None is the same as True.
    continue_final_message: bool | None = False
    chat_template: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    mm_processor_kwargs: Mapping[str, Any] | None = None
    # A server turns these into `chat_template_kwargs`.
    reasoning: ReasoningOptions = ReasoningOptions()
    verbosity: str | None = None
    verbosity_field: str = "verbosity"

    @property
    def callable_tools(self) -> list[Tool]:
        allowed = self.tool_choice.allowed
        return [tool for tool in self.tools if allowed is None or tool.name in allowed]


def media_parts(messages: Iterable[Message]) -> list[MediaPart]:
    return [part for message in messages for part in message.parts if isinstance(part, MediaPart)]


def read_tools(tools: Any, field: str = "tools") -> list[Tool]:
    """From definitions as Transformers and OpenAI's chat API write them."""
    listed = enumerate(checks.items(field, () if tools is None else tools))
    return [Tool.from_definition(tool, f"{field}[{index}]") for index, tool in listed]


def read_tool_choice(choice: Any, parallel: bool) -> ToolChoice:
    """From a word, or from a tool's definition, of which only the name counts."""
    if choice in (None, "auto", "none", "required"):
        return ToolChoice(mode=choice or "auto", parallel=parallel)
    if not (name := _function_name(choice)):
        forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
        checks.reject("tool_choice", f"must be {forms}, got {choice!r:.100}.")
    return ToolChoice(mode="required", name=name, parallel=parallel)


def _function_name(definition: object) -> str:
    match definition:
        case {"function": {"name": str(name)}}:
            return name
    return ""
