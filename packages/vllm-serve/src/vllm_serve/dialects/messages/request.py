"""From a request for a message to a conversation."""

from collections.abc import Mapping
from typing import Any

from vllm.api import (
    ContentPart,
    Conversation,
    ImagePart,
    Message,
    ReasoningOptions,
    StructuredOutputsParams,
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
    output_format,
    text_of,
    with_one_system_message,
)

_BLOCKS = "text", "image", "document", "search_result", "tool_reference"
_MODES: dict[str, Any] = {"auto": "auto", "any": "required", "none": "none", "tool": "required"}
_UNBUILT = dict.fromkeys(("container", "mcp_servers"), "tools that the server runs")


class CountRequest(ConversationRequest):
    messages: List[Object]
    system: str | List[Object] | None = None
    max_tokens: int | None = None
    stop_sequences: List[str] | None = None
    tools: List[Object] | None = None
    tool_choice: Object | None = None
    thinking: Object | None = None
    output_config: Object | None = None
    output_format: Object | None = None  # The older name of output_config.format.
    container: Any = None
    mcp_servers: Any = None

    def conversation(self) -> Conversation:
        self.refuse_unbuilt(_UNBUILT)
        if not self.messages:
            checks.refuse("messages", self.messages, "a list of at least one message")
        system = _parts("system", self.system or [])
        messages = [Message(role="system", parts=system, field="system")]
        for field, message in objects("messages", self.messages):
            messages += _messages(field, message)
        last = messages[-1]
        prefilled = last.role == "assistant" and not last.tool_calls
        if prefilled and not any(isinstance(part, TextPart) and part.text for part in last.parts):
            del messages[-1]
            prefilled = False
        return Conversation(
            messages=with_one_system_message(messages),
            tools=[_tool(*each) for each in objects("tools", self.tools or [])],
            tool_choice=_choice(self.tool_choice),
            output_format=requested_constraint(vars(self), self._format()),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            reasoning=self._reasoning(),
            **self.template_options(),
        )

    def _format(self) -> StructuredOutputsParams | None:
        if given := (self.output_config or {}).get("format"):
            return output_format("output_config.format", given, ["json_schema"])
        return output_format("output_format", self.output_format, ["json_schema"])

    def _reasoning(self) -> ReasoningOptions:
        """Unlike a chat's, the effort doesn't turn thinking on."""
        enabled = effort = None
        if self.thinking is not None:
            enabled = text_of("thinking", self.thinking, "type") != "disabled"
        if self.output_config and self.output_config.get("effort"):
            effort = text_of("output_config", self.output_config, "effort")
        return ReasoningOptions(enabled=enabled, effort=effort)


class MessagesRequest(CountRequest):
    max_tokens: int

    def settings(self) -> Settings:
        settings = super().settings()
        if self.stop_sequences:
            settings["stop"] = Setting("stop_sequences", self.stop_sequences)
        return settings


def _messages(field: str, message: Mapping[str, Any]) -> list[Message]:
    """Each tool's result in it is a message of its own."""
    role = checks.choice(f"{field}.role", message.get("role"), ("user", "assistant", "system"))
    own, results, thoughts = Message(role=role, field=field), [], []
    for path, block in _blocks(f"{field}.content", message.get("content")):
        match role, block.get("type"):
            case "user", "tool_result":
                results.append(_result(path, block))
            case "assistant", "tool_use":
                call = ToolCall(
                    id=text_of(path, block, "id"),
                    name=text_of(path, block, "name"),
                    arguments=checks.mapping(f"{path}.input", block.get("input")),
                    field=path,
                )
                own.tool_calls.append(call)
            case "assistant", "thinking":
                thoughts.append(text_of(path, block, "thinking"))
            case "assistant", "redacted_thinking":
                pass  # Only its maker can read it.
            case _:
                own.parts += _block_parts(path, block)
    own.reasoning = "\n".join(thoughts) or None
    return [*results, own] if own.parts or not results else results


def _result(field: str, block: Mapping[str, Any]) -> Message:
    parts = _parts(f"{field}.content", block.get("content") or [])
    if block.get("is_error") or block.get("status") == "failed":
        parts.insert(0, TextPart("Error:"))
    elif block.get("status") == "running":
        parts.insert(0, TextPart("Still running:"))
    call_id = text_of(field, block, "tool_use_id")
    return Message(role="tool", parts=parts, tool_call_id=call_id, field=field)


def _blocks(field: str, content: Any) -> list[tuple[str, Mapping[str, Any]]]:
    if isinstance(content, str):
        return [(field, {"type": "text", "text": checks.text(field, content)})]
    return list(objects(field, content))


def _parts(field: str, content: Any) -> list[ContentPart]:
    return [part for each in _blocks(field, content) for part in _block_parts(*each)]


def _block_parts(field: str, block: Mapping[str, Any]) -> list[ContentPart]:
    kind = checks.choice(f"{field}.type", block.get("type"), _BLOCKS)
    if kind == "text":
        return [TextPart(text_of(field, block, "text"))]
    if kind == "tool_reference":
        return [TextPart(f"Tool: {text_of(field, block, 'tool_name')}")]
    if kind == "image":
        return [ImagePart(source=_image_url(field, block), field=field)]
    if checks.mapping(f"{field}.citations", block.get("citations") or {}).get("enabled"):
        checks.unsupported(f"{field}.citations", "citations")
    keys = ("title", "context") if kind == "document" else ("title", "source")
    head = [TextPart(f"{k.title()}: {text_of(field, block, k)}") for k in keys if block.get(k)]
    if kind == "document":
        field, block = f"{field}.source", checks.mapping(f"{field}.source", block.get("source"))
        if checks.choice(f"{field}.type", block.get("type"), ("text", "content")) == "text":
            return [*head, TextPart(text_of(field, block, "data"))]
    return [*head, *_parts(f"{field}.content", block.get("content"))]


def _image_url(field: str, block: Mapping[str, Any]) -> str:
    changes = checks.mapping(f"{field}.transformations", block.get("transformations") or {})
    if (oversized := changes.get("oversized_image")) not in (None, "downsize"):
        expected = '"downsize", as each image is fitted to the model'
        checks.refuse(f"{field}.transformations.oversized_image", oversized, expected)
    field = f"{field}.source"
    source = checks.mapping(field, block.get("source"))
    if checks.choice(f"{field}.type", source.get("type"), ("base64", "url")) == "url":
        return text_of(field, source, "url")
    data = text_of(field, source, "data")
    return f"data:{text_of(field, source, 'media_type')};base64,{data}"


def _tool(field: str, tool: Mapping[str, Any]) -> Tool:
    if tool.get("type") not in (None, "custom"):
        checks.refuse(f"{field}.type", tool["type"], '"custom", as the server runs no tools itself')
    return function_tool(field, tool, "input_schema")


def _choice(choice: Json | None) -> ToolChoice:
    if choice is None:
        return ToolChoice()
    kind = checks.choice("tool_choice.type", choice.get("type"), _MODES)
    name = text_of("tool_choice", choice, "name") if kind == "tool" else None
    single = choice.get("disable_parallel_tool_use") or False
    single = checks.boolean("tool_choice.disable_parallel_tool_use", single)
    return ToolChoice(mode=_MODES[kind], name=name, parallel=not single)
