"""From a request for a response to a conversation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm.api import (
    ContentPart,
    Conversation,
    ImagePart,
    Message,
    ReasoningOptions,
    TextPart,
    Tool,
    ToolCall,
    ToolChoice,
    checks,
    requested_constraint,
)
from vllm_serve.dialects.fields import ConversationRequest, Json, List, Object, Setting, Settings
from vllm_serve.dialects.reading import (
    function_tool,
    objects,
    only_allowed,
    optional_text,
    output_format,
    text_of,
    with_one_system_message,
)

_LOGPROBS = "message.output_text.logprobs"
_ITEMS = (
    "message",
    "function_call",
    "function_call_output",
    "reasoning",
    "custom_tool_call",
    "custom_tool_call_output",
)
_ROLES = "user", "assistant", "system", "developer"
_FORMATS = "text", "json_object", "json_schema"
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_UNBUILT = {
    "background": "background responses",
    "conversation": "stored conversations",
    "prompt": "stored prompts",
    "context_management": "compaction",
    "personality": "personalities",
    "previous_input_messages": "Harmony messages",
}


class ResponsesRequest(ConversationRequest):
    input: str | List[Object] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: List[Object] | None = None
    tool_choice: str | Object | None = None
    parallel_tool_calls: bool | None = None
    text: Object | None = None
    reasoning: Object | None = None
    include: List[str] | None = None
    top_logprobs: int | None = None
    truncation: str | None = None
    store: bool | None = None
    previous_response_id: str | None = None
    metadata: Object | None = None
    user: str | None = None
    background: bool | None = None
    conversation: Any = None
    prompt: Any = None
    context_management: Any = None
    personality: Any = None
    previous_input_messages: Any = None
    prompt_cache_options: Object | None = None

    def input_messages(self) -> list[Message]:
        if isinstance(self.input, str):
            return [Message(role="user", parts=_parts("input", self.input), field="input")]
        return read_items(self.input or [])

    def conversation_of(self, messages: list[Message]) -> Conversation:
        """`messages` are those of the previous responses, and then `input_messages`."""
        self._check_supported()
        if not messages:
            checks.refuse("input", self.input, "a text, or a list of at least one item")
        context = (self.reasoning or {}).get("context") or "auto"
        if checks.choice("reasoning.context", context, ("auto", "current_turn")) != "auto":
            last = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
            messages = [replace(each, reasoning=None) for each in messages[:last]] + messages[last:]
        instructions = _parts("instructions", self.instructions or [])
        system = Message(role="system", parts=instructions, field="instructions")
        tools, choice = self._tools()
        format = output_format("text.format", (self.text or {}).get("format"), _FORMATS)
        return Conversation(
            messages=with_one_system_message([system, *messages]),
            field="input",
            tools=tools,
            tool_choice=choice,
            output_format=requested_constraint(vars(self), format),
            reasoning=ReasoningOptions.from_effort(
                optional_text("reasoning", self.reasoning, "effort")
            ),
            verbosity=optional_text("text", self.text, "verbosity"),
            verbosity_field="text.verbosity",
            **self.template_options(),
        )

    def settings(self) -> Settings:
        settings = super().settings()
        settings["max_tokens"] = Setting("max_output_tokens", self.max_output_tokens)
        if self.top_logprobs or _LOGPROBS in (self.include or ()):
            if self.tools and self.tool_choice != "none":
                name = "top_logprobs" if self.top_logprobs else "include"
                checks.refuse(name, getattr(self, name), "without logprobs if a tool may be called")
            settings["logprobs"] = Setting("top_logprobs", self.top_logprobs or 0)
        return settings

    def _check_supported(self) -> None:
        self.refuse_unbuilt(_UNBUILT)
        if self.truncation not in (None, "disabled"):
            checks.refuse("truncation", self.truncation, '"disabled", as no input is ever dropped')
        reasoning = self.reasoning or {}
        checks.choice("reasoning.mode", reasoning.get("mode") or "standard", ("standard",))
        if reasoning.get("experimental"):
            checks.unsupported("reasoning.experimental", "persistent reasoning")
        if (self.prompt_cache_options or {}).get("prewarm"):
            checks.unsupported(
                "prompt_cache_options.prewarm", "way to fill the cache with no output"
            )

    def _tools(self) -> tuple[list[Tool], ToolChoice]:
        """The tools that may be called, and the choice among them."""
        tools, choice = _read_tools("tools", self.tools or []), self.tool_choice
        mode: Any = "auto"
        name = None
        if isinstance(choice, str):
            mode = checks.choice("tool_choice", choice, ("none", "auto", "required"))
        elif choice is not None:
            kinds = "function", "allowed_tools"
            if checks.choice("tool_choice.type", choice.get("type"), kinds) == "function":
                mode, name = "required", text_of("tool_choice", choice, "name")
            else:
                mode = checks.choice("tool_choice.mode", choice.get("mode"), ("auto", "required"))
                allowed = _read_tools("tool_choice.tools", choice.get("tools"))
                tools = only_allowed("tool_choice.tools", allowed, tools)
        parallel = self.parallel_tool_calls is not False
        return tools, ToolChoice(mode=mode, name=name, parallel=parallel)


def read_items(items: list[Json]) -> list[Message]:
    """The reasoning, text and calls that make up one reply are one message."""
    messages: list[Message] = []
    thoughts: dict[int, list[str]] = {}  # By the index of their message.

    def reply(field: str) -> Message:
        if not messages or messages[-1].role != "assistant":
            messages.append(Message(role="assistant", field=field))
        return messages[-1]

    for field, item in objects("input", items):
        match kind := checks.choice(f"{field}.type", item.get("type") or "message", _ITEMS):
            case "message":
                role = checks.choice(f"{field}.role", item.get("role"), _ROLES)
                parts = _parts(f"{field}.content", item.get("content"))
                if role == "assistant":
                    reply(field).parts += parts
                else:
                    messages.append(Message(role=role, parts=parts, field=field))
            case "function_call" | "custom_tool_call":
                reply(field).tool_calls.append(_call(field, item, kind == "custom_tool_call"))
            case "function_call_output" | "custom_tool_call_output":
                messages.append(_result(field, item))
            case "reasoning":
                key = "content" if item.get("content") else "summary"
                pieces = objects(f"{field}.{key}", item.get(key) or [])
                reply(field)
                texts = thoughts.setdefault(len(messages) - 1, [])
                texts += [text_of(path, piece, "text") for path, piece in pieces]
    for index, texts in thoughts.items():
        messages[index].reasoning = "\n".join(texts) or None
    return messages


def _call(field: str, item: Mapping[str, Any], custom: bool) -> ToolCall:
    """A custom tool's one argument is free text."""
    call_id, name = text_of(field, item, "call_id"), text_of(field, item, "name")
    text = text_of(field, item, "input" if custom else "arguments")
    arguments = {"input": text} if custom else text
    return ToolCall(id=call_id, name=name, arguments=arguments, field=field)


def _result(field: str, item: Mapping[str, Any]) -> Message:
    return Message(
        role="tool",
        tool_call_id=text_of(field, item, "call_id") if item.get("call_id") else None,
        name=text_of(field, item, "name") if item.get("name") else None,
        parts=_parts(f"{field}.output", item.get("output")),
        field=field,
    )


def _parts(field: str, content: Any) -> list[ContentPart]:
    if isinstance(content, str):
        return [TextPart(checks.text(field, content))]
    return [_part(*each) for each in objects(field, content)]


def _part(field: str, part: Mapping[str, Any]) -> ContentPart:
    kind = checks.choice(f"{field}.type", part.get("type"), (*_TEXT_KEYS, "input_image"))
    if kind == "input_image":
        url = text_of(field, part, "image_url")
        return ImagePart(source=url, low_detail=part.get("detail") == "low", field=field)
    return TextPart(text_of(field, part, _TEXT_KEYS[kind]))


def _read_tools(field: str, given: Any) -> list[Tool]:
    tools = []
    for path, tool in objects(field, given):
        if (kind := tool.get("type")) != "function":
            checks.refuse(f"{path}.type", kind, '"function", as the server runs no tools itself')
        tools.append(function_tool(path, tool, "parameters"))
    return tools
