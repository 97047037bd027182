"""From content blocks to messages."""

import re
from collections.abc import Mapping
from typing import Any

from vllm.api import ContentPart, MediaPart, Message, TextPart, ToolCall, checks
from vllm_serve.dialects import carried
from vllm_serve.dialects.messages.tools import read_tool
from vllm_serve.dialects.reading import as_json, objects, optional_text, text_of
from vllm_serve.dialects.tools import Toolbox

Block = Mapping[str, Any]

_BILLING = re.compile(r"x-anthropic-billing-header:[^\n]*\n*")
_CALLS = "tool_use", "server_tool_use", "mcp_tool_use"
# Another server ran these tools, within one of the assistant's messages.
_SERVER_RESULTS = (
    "web_search_tool_result",
    "web_fetch_tool_result",
    "code_execution_tool_result",
    "bash_code_execution_tool_result",
    "text_editor_code_execution_tool_result",
    "tool_search_tool_result",
    "advisor_tool_result",
)
_PARTS = (
    "text",
    "image",
    "document",
    "search_result",
    "tool_reference",
    "tool_addition",
    "tool_removal",
    "compaction",
    "browser_state",
    "mcp_tool_listing",
)


class ContentReader:
    """Reads a request's messages in order, as they may load and withdraw `tools`."""

    def __init__(self, tools: Toolbox) -> None:
        self._tools = tools

    def system(self, content: Any) -> Message:
        """Without the line for Anthropic's billing, which is another in each request."""
        parts = self._parts("system", content)
        if parts and isinstance(parts[0], TextPart) and (line := _BILLING.match(parts[0].text)):
            rest = parts[0].text[line.end() :]
            parts[:1] = [TextPart(rest)] if rest else []
        return Message(role="system", parts=parts, field="system")

    def messages(self, field: str, message: Block) -> list[Message]:
        """Each tool's result in it is a message of its own."""
        role = checks.choice(f"{field}.role", message.get("role"), ("user", "assistant", "system"))
        earlier: list[Message] = []
        own, thoughts = Message(role=role, field=field), list[str]()
        for path, block in _blocks(f"{field}.content", message.get("content")):
            match role, (kind := block.get("type")):
                case "user", "tool_result" | "mcp_tool_result":
                    earlier.append(self._result(path, block))
                case "assistant", _ if kind in _CALLS:
                    own.tool_calls.append(_call(path, block))
                case "assistant", _ if kind == "mcp_tool_result" or kind in _SERVER_RESULTS:
                    own.reasoning = "\n".join(thoughts) or None
                    earlier += [own] if _says_anything(own) else []
                    earlier.append(self._result(path, block))
                    own, thoughts = Message(role=role, field=field), []
                case "assistant", "thinking":
                    text = text_of(path, block, "thinking")
                    thoughts.append(text or carried.unpack(block.get("signature")))
                case "assistant", "redacted_thinking" | "fallback":
                    pass  # Only its maker can read the one, and the other is no part of a prompt.
                case _:
                    own.parts += self._block_parts(path, block)
        own.reasoning = "\n".join(thoughts) or None
        return [*earlier, own] if _says_anything(own) or not earlier else earlier

    def _result(self, field: str, block: Block) -> Message:
        path, content = f"{field}.content", block.get("content")
        if block["type"] in _SERVER_RESULTS:
            results = objects(path, content) if isinstance(content, list) else [(path, content)]
            parts = [part for each in results for part in self._server_parts(*each)]
        else:
            parts = self._parts(path, content or [])
        if block.get("is_error") or block.get("status") == "failed":
            parts.insert(0, TextPart("Error:"))
        elif block.get("status") == "running":
            parts.insert(0, TextPart("Still running:"))
        call_id = text_of(field, block, "tool_use_id")
        return Message(role="tool", parts=parts, tool_call_id=call_id, field=field)

    def _server_parts(self, field: str, result: Any) -> list[ContentPart]:
        match checks.mapping(field, result).get("type"):
            case "tool_search_tool_search_result":
                return self._parts(f"{field}.tool_references", result.get("tool_references"))
            case "web_fetch_result":
                page = checks.mapping(f"{field}.content", result.get("content"))
                return [_as_text(result, "content"), *self._block_parts(f"{field}.content", page)]
        return [_as_text(result)]

    def _parts(self, field: str, content: Any) -> list[ContentPart]:
        return [part for each in _blocks(field, content) for part in self._block_parts(*each)]

    def _block_parts(self, field: str, block: Block) -> list[ContentPart]:
        match checks.choice(f"{field}.type", block.get("type"), _PARTS):
            case "text":
                return [TextPart(text_of(field, block, "text"))]
            case "image":
                return [MediaPart(source=_image_url(field, block), field=field)]
            case "document" | "search_result":
                return self._document(field, block)
            case "tool_reference":
                return [self._tools.load(text_of(field, block, "tool_name"))]
            case "tool_addition" | "tool_removal":
                return [self._tool_change(field, block)]
            case "compaction":
                summary = optional_text(field, block, "content")
                changes = self._parts(f"{field}.tool_changes", block.get("tool_changes") or [])
                return [TextPart(f"Summary so far:\n{summary}"), *changes] if summary else changes
        return [_as_text(block)]

    def _document(self, field: str, block: Block) -> list[ContentPart]:
        if checks.mapping(f"{field}.citations", block.get("citations") or {}).get("enabled"):
            checks.unsupported(f"{field}.citations", "citations")
        is_document = block["type"] == "document"
        keys = ("title", "context") if is_document else ("title", "source")
        head = [TextPart(f"{k.title()}: {text_of(field, block, k)}") for k in keys if block.get(k)]
        if is_document:
            field, block = f"{field}.source", checks.mapping(f"{field}.source", block.get("source"))
            if checks.choice(f"{field}.type", block.get("type"), ("text", "content")) == "text":
                return [*head, TextPart(text_of(field, block, "data"))]
        return [*head, *self._parts(f"{field}.content", block.get("content"))]

    def _tool_change(self, field: str, block: Block) -> TextPart:
        field, adds = f"{field}.tool", block["type"] == "tool_addition"
        tool = checks.mapping(field, block.get("tool"))
        kinds = ("tool_reference", "tool_definition") if adds else ("tool_reference",)
        if checks.choice(f"{field}.type", tool.get("type"), kinds) == "tool_definition":
            field = f"{field}.definition"
            definition = checks.mapping(field, tool.get("definition"))
            return self._tools.define(read_tool(field, definition))
        name = text_of(field, tool, "name")
        return self._tools.load(name) if adds else self._tools.withdraw(name)


def _says_anything(message: Message) -> bool:
    return bool(message.parts or message.tool_calls or message.reasoning)


def _blocks(field: str, content: Any) -> list[tuple[str, Block]]:
    if isinstance(content, str):
        return [(field, {"type": "text", "text": checks.text(field, content)})]
    return list(objects(field, content))


def _call(field: str, block: Block) -> ToolCall:
    name = text_of(field, block, "name")
    if block["type"] == "mcp_tool_use":
        name = f"{text_of(field, block, 'server_name')}__{name}"
    arguments = checks.mapping(f"{field}.input", block.get("input"))
    return ToolCall(id=text_of(field, block, "id"), name=name, arguments=arguments, field=field)


def _as_text(block: Block, *left_out: str) -> TextPart:
    """Its JSON. What is encrypted only its maker can read, and `cache_control` moves about."""
    hidden = {*left_out, "cache_control", "encrypted_content", "encrypted_stdout"}
    return TextPart(as_json({key: value for key, value in block.items() if key not in hidden}))


def _image_url(field: str, block: Block) -> str:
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
