"""From a response's input items to messages."""

from collections.abc import Iterable, Mapping
from typing import Any

from vllm.api import ContentPart, MediaPart, Message, TextPart, ToolCall, checks
from vllm_serve.dialects import carried
from vllm_serve.dialects.reading import as_json, objects, optional_text, text_of
from vllm_serve.dialects.responses.tools import BUILT_IN, ResponseTools, function_name

Item = tuple[str, Mapping[str, Any]]  # After its field.

_ROLES = "user", "assistant", "system", "developer"
_TEXT_KEYS = {"input_text": "text", "output_text": "text", "text": "text", "refusal": "refusal"}
_CALLS = "function_call", "custom_tool_call", *(f"{kind}_call" for kind in BUILT_IN)
_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "shell_call_output",
    "apply_patch_call_output",
    "tool_search_output",
)
# Another server ran these. An item has the keys of the call, and then those of its result.
_HOSTED_CALLS = {
    "web_search_call": (["action"], ["results"]),
    "file_search_call": (["queries"], ["results"]),
    "code_interpreter_call": (["code"], ["outputs"]),
    "mcp_call": (["server_label", "name", "arguments"], ["output", "error"]),
}
_NOTICES = "additional_tools", "configuration_update", "current_time_reminder", "mcp_list_tools"
_KINDS = "message", "reasoning", *_CALLS, *_OUTPUTS, *_HOSTED_CALLS, *_NOTICES


class ItemReader:
    """The reasoning, text and calls that make up one reply are one message."""

    def __init__(self, tools: ResponseTools) -> None:
        self.updates: dict[str, Item] = {}  # The latest `reasoning` and `text` that an item set.
        self._tools = tools
        self._messages: list[Message] = []
        self._thoughts: dict[int, list[str]] = {}  # By the index of their message.
        self._begun = False  # Whether anything but instructions has come.

    def read(self, items: Iterable[Item]) -> list[Message]:
        for field, item in items:
            kind = checks.choice(f"{field}.type", item.get("type") or "message", _KINDS)
            if kind == "message":
                self._message(field, item)
            elif kind == "reasoning":
                self._reasoning(field, item)
            elif kind in _CALLS:
                self._reply(field).tool_calls.append(_call(field, kind, item))
            elif kind in _OUTPUTS:
                self._result(field, kind, item)
            elif kind in _HOSTED_CALLS:
                self._hosted_call(field, kind, item)
            else:
                self._notice(field, kind, item)
        for index, texts in self._thoughts.items():
            self._messages[index].reasoning = "\n".join(texts) or None
        return self._messages

    def _add(self, message: Message) -> None:
        self._messages.append(message)
        self._begun |= message.role not in ("system", "developer")

    def _reply(self, field: str) -> Message:
        if not self._messages or self._messages[-1].role != "assistant":
            self._add(Message(role="assistant", field=field))
        return self._messages[-1]

    def _message(self, field: str, item: Mapping[str, Any]) -> None:
        role = checks.choice(f"{field}.role", item.get("role"), _ROLES)
        parts = read_parts(f"{field}.content", item.get("content"))
        if role == "assistant":
            self._reply(field).parts += parts
        else:
            self._add(Message(role=role, parts=parts, field=field))

    def _reasoning(self, field: str, item: Mapping[str, Any]) -> None:
        self._reply(field)
        texts = self._thoughts.setdefault(len(self._messages) - 1, [])
        if not item.get("content") and (text := carried.unpack(item.get("encrypted_content"))):
            texts.append(text)
        else:
            key = "content" if item.get("content") else "summary"
            pieces = objects(f"{field}.{key}", item.get(key) or [])
            texts += [text_of(path, piece, "text") for path, piece in pieces]

    def _result(self, field: str, kind: str, item: Mapping[str, Any]) -> None:
        parts: list[ContentPart]
        match kind:
            case "tool_search_output":
                parts = self._tools.define_all(f"{field}.tools", item.get("tools"))
                parts = parts or [TextPart("No tool was found.")]
            case "shell_call_output":
                parts = [
                    TextPart(as_json(x)) for _, x in objects(f"{field}.output", item.get("output"))
                ]
            case "apply_patch_call_output":
                parts = [TextPart("Error:" if item.get("status") == "failed" else "Done.")]
                parts += read_parts(f"{field}.output", item.get("output") or [])
            case _:
                parts = read_parts(f"{field}.output", item.get("output"))
        call_id = optional_text(field, item, "call_id") or None
        name = function_name(field, item) if item.get("name") else None
        self._add(Message(role="tool", tool_call_id=call_id, name=name, parts=parts, field=field))

    def _hosted_call(self, field: str, kind: str, item: Mapping[str, Any]) -> None:
        arguments, result = (
            {key: item[key] for key in keys if item.get(key) is not None}
            for keys in _HOSTED_CALLS[kind]
        )
        call_id, name = text_of(field, item, "id"), kind.removesuffix("_call")
        call = ToolCall(id=call_id, name=name, arguments=arguments, field=field)
        self._reply(field).tool_calls.append(call)
        text = TextPart(as_json({"status": item.get("status"), **result}))
        self._add(Message(role="tool", tool_call_id=call_id, parts=[text], field=field))

    def _notice(self, field: str, kind: str, item: Mapping[str, Any]) -> None:
        parts: list[ContentPart] = []
        match kind:
            case "additional_tools" if not self._begun:
                self._tools.declare_all(f"{field}.tools", item.get("tools"))
            case "additional_tools":
                parts = self._tools.define_all(f"{field}.tools", item.get("tools"))
            case "current_time_reminder":
                parts = [TextPart(f"The time is {text_of(field, item, 'current_time')}.")]
            case "mcp_list_tools":
                listed = {key: item.get(key) for key in ("server_label", "tools", "error")}
                parts = [TextPart(f"An MCP server that can't be called now: {as_json(listed)}")]
            case "configuration_update":
                if item.get("tools") is not None:
                    checks.unsupported(f"{field}.tools", "updates of tools but additional_tools")
                for key in "reasoning", "text":
                    path = f"{field}.{key}"
                    update = checks.mapping(path, item.get(key) or {})
                    if update.get("experimental"):
                        checks.unsupported(f"{path}.experimental", "persistent reasoning")
                    if update.get("effort") or update.get("format"):
                        self.updates[key] = path, update
        if parts:
            self._add(Message(role="developer", parts=parts, field=field))


def _call(field: str, kind: str, item: Mapping[str, Any]) -> ToolCall:
    arguments: str | Mapping[str, Any]
    if (name := kind.removesuffix("_call")) in BUILT_IN:
        given = item.get(key := BUILT_IN[name])
        is_text = isinstance(given, str)
        arguments = (checks.text if is_text else checks.mapping)(f"{field}.{key}", given)
        call_id = optional_text(field, item, "call_id")
        return ToolCall(id=call_id, name=name, arguments=arguments, field=field)
    call_id, name = text_of(field, item, "call_id"), function_name(field, item)
    if kind == "custom_tool_call":
        arguments = {"input": text_of(field, item, "input")}
    else:
        arguments = text_of(field, item, "arguments")
    return ToolCall(id=call_id, name=name, arguments=arguments, field=field)


def read_parts(field: str, content: Any) -> list[ContentPart]:
    if isinstance(content, str):
        return [TextPart(checks.text(field, content))]
    return [_part(*each) for each in objects(field, content)]


def _part(field: str, part: Mapping[str, Any]) -> ContentPart:
    kind = checks.choice(f"{field}.type", part.get("type"), (*_TEXT_KEYS, "input_image"))
    if kind == "input_image":
        url = text_of(field, part, "image_url")
        return MediaPart(source=url, low_detail=part.get("detail") == "low", field=field)
    return TextPart(text_of(field, part, _TEXT_KEYS[kind]))
