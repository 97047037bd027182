"""From a request for a message to a chat."""

from collections.abc import Mapping
from typing import Any

from vllm.api import checks
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest
from vllm_serve.dialects.requests import (
    ChatFields,
    Json,
    List,
    function_call,
    function_tool,
    image_part,
    objects,
    text_of,
    text_part,
    with_one_system_message,
)

# This API's names for a chat's fields.
NAMES = {
    "messages": "messages",
    "stop": "stop_sequences",
    "response_format": "output_config",
    "thinking_token_budget": "thinking.budget_tokens",
}

_BLOCKS = "text", "image", "document", "search_result", "tool_reference"
_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}


class CountRequest(ChatFields):
    messages: List[Json]
    system: str | List[Json] | None = None
    max_tokens: int | None = None
    stop_sequences: List[str] | None = None
    tools: List[Json] | None = None
    tool_choice: Json | None = None
    thinking: Json | None = None
    output_config: Json | None = None
    output_format: Json | None = None  # The older name of output_config.format.
    container: Any = None
    mcp_servers: Any = None

    def translate(self) -> ChatCompletionRequest:
        for name in "container", "mcp_servers":
            if getattr(self, name):
                checks.unsupported(name, "tools that the server runs")
        if not self.messages:
            checks.refuse("messages", self.messages, "a list of at least one message")
        messages: list[Json] = [{"role": "system", "content": _parts("system", self.system or [])}]
        for name, message in objects("messages", self.messages):
            messages += _turns(name, message)
        last, config = messages[-1], self.output_config or {}
        prefilled = last["role"] == "assistant" and not last["tool_calls"]
        if prefilled and not any(part.get("text") for part in last["content"]):
            del messages[-1]
            prefilled = False
        variables: Json = {}
        if effort := config.get("effort"):  # Unlike a chat's, it doesn't turn thinking on.
            variables["reasoning_effort"] = checks.text("output_config.effort", effort)
        silent = (
            self.thinking is not None and text_of("thinking", self.thinking, "type") == "disabled"
        )
        if self.thinking is not None:
            variables |= dict.fromkeys(("enable_thinking", "thinking"), not silent)
        return self.as_chat(
            messages=with_one_system_message(messages),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            max_tokens=self.max_tokens,
            stop=self.stop_sequences or self.stop,
            tools=[_tool(*each) for each in objects("tools", self.tools or [])] or None,
            response_format=_format(config.get("format") or self.output_format),
            reasoning_effort="none" if silent else None,
            chat_template_kwargs=variables | (self.chat_template_kwargs or {}),
            **_choice(self.tool_choice),
        )


class MessagesRequest(CountRequest):
    max_tokens: int


def _turns(name: str, message: Mapping[str, Any]) -> list[Json]:
    """One message. Each tool's result in it is a turn of its own in a chat."""
    role = checks.choice(f"{name}.role", message.get("role"), ("user", "assistant", "system"))
    name, content = f"{name}.content", message.get("content")
    turns: list[Json] = []
    parts, thoughts, calls = [], [], []
    for place, block in objects(name, _listed(name, content)):
        match role, block.get("type"):
            case "user", "tool_result":
                result = _parts(f"{place}.content", block.get("content") or [])
                if block.get("is_error") or block.get("status") == "failed":
                    result.insert(0, text_part("Error:"))
                elif block.get("status") == "running":
                    result.insert(0, text_part("Still running:"))
                id = text_of(place, block, "tool_use_id")
                turns.append({"role": "tool", "tool_call_id": id, "content": result})
            case "assistant", "tool_use":
                id, tool = text_of(place, block, "id"), text_of(place, block, "name")
                arguments = checks.mapping(f"{place}.input", block.get("input"))
                calls.append(function_call(id, tool, arguments))
            case "assistant", "thinking":
                thoughts.append(text_of(place, block, "thinking"))
            case "assistant", "redacted_thinking":
                pass  # Only its maker can read it.
            case _:
                parts += _block_parts(place, block)
    if parts or not turns:
        own = {"reasoning": "\n".join(thoughts) or None, "tool_calls": calls}
        turns.append({"role": role, "content": parts, **own})
    return turns


def _listed(name: str, content: Any) -> Any:
    return [text_part(checks.text(name, content))] if isinstance(content, str) else content


def _parts(name: str, content: Any) -> list[Json]:
    return [x for each in objects(name, _listed(name, content)) for x in _block_parts(*each)]


def _block_parts(name: str, block: Mapping[str, Any]) -> list[Json]:
    kind = checks.choice(f"{name}.type", block.get("type"), _BLOCKS)
    if kind == "text":
        return [text_part(text_of(name, block, "text"))]
    if kind == "tool_reference":
        return [text_part(f"Tool: {text_of(name, block, 'tool_name')}")]
    if kind == "image":
        return [_image(name, block)]
    if checks.mapping(f"{name}.citations", block.get("citations") or {}).get("enabled"):
        checks.unsupported(f"{name}.citations", "citations")
    keys = ("title", "context") if kind == "document" else ("title", "source")
    head = [text_part(f"{k.title()}: {text_of(name, block, k)}") for k in keys if block.get(k)]
    if kind == "document":
        name, block = f"{name}.source", checks.mapping(f"{name}.source", block.get("source"))
        if checks.choice(f"{name}.type", block.get("type"), ("text", "content")) == "text":
            return [*head, text_part(text_of(name, block, "data"))]
    return head + _parts(f"{name}.content", block.get("content"))


def _image(name: str, block: Mapping[str, Any]) -> Json:
    changes = checks.mapping(f"{name}.transformations", block.get("transformations") or {})
    if changes.get("oversized_image") not in (None, "downsize"):
        expected = '"downsize", as each image is fitted to the model'
        checks.refuse(
            f"{name}.transformations.oversized_image", changes["oversized_image"], expected
        )
    name = f"{name}.source"
    source = checks.mapping(name, block.get("source"))
    if checks.choice(f"{name}.type", source.get("type"), ("base64", "url")) == "url":
        return image_part(text_of(name, source, "url"))
    data = text_of(name, source, "data")
    return image_part(f"data:{text_of(name, source, 'media_type')};base64,{data}")


def _tool(name: str, tool: Mapping[str, Any]) -> Json:
    if tool.get("type") not in (None, "custom"):
        checks.refuse(f"{name}.type", tool["type"], '"custom", as the server runs no tools itself')
    return function_tool(name, tool, "input_schema")


def _choice(choice: Json | None) -> Json:
    if choice is None:
        return {}
    kind = checks.choice("tool_choice.type", choice.get("type"), _CHOICES)
    chosen = _CHOICES[kind] or {"function": {"name": text_of("tool_choice", choice, "name")}}
    single = choice.get("disable_parallel_tool_use") or False
    single = checks.boolean("tool_choice.disable_parallel_tool_use", single)
    return {"tool_choice": chosen, "parallel_tool_calls": not single}


def _format(format: Any) -> Json | None:
    if format is None:
        return None
    name = "output_config.format"
    checks.choice(f"{name}.type", checks.mapping(name, format).get("type"), ("json_schema",))
    schema = checks.mapping(f"{name}.schema", format.get("schema"))
    return {"type": "json_schema", "json_schema": {"schema": schema}}
