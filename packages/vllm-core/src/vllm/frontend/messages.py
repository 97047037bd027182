"""Reads messages as Transformers and OpenAI's chat API write them."""

from collections.abc import Mapping
from typing import Any

from vllm import checks
from vllm.types.conversation import ContentPart, MediaPart, Message, TextPart, ToolCall

# A part's type, and the key that holds its text, or its modality and the key of its source.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_MEDIA_KEYS = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "image_pil": ("image", "image_pil"),
    "image": ("image", "image"),
    "audio_url": ("audio", "audio_url"),
    "audio": ("audio", "audio"),
    "video_url": ("video", "video_url"),
    "video": ("video", "video"),
}


def read_messages(messages: Any) -> list[Message]:
    listed = enumerate(checks.items("messages", messages))
    return [_message(f"messages[{index}]", given) for index, given in listed]


def _message(field: str, given: Any) -> Message:
    unread = _set_fields(field, given)
    role = checks.text(f"{field}.role", unread.pop("role", None))
    name = _pop_text(field, unread, "name")
    tool_call_id = _pop_text(field, unread, "tool_call_id")
    if "audio" in unread:
        checks.unsupported(f"{field}.audio", "audio output")
    parts = _parts(f"{field}.content", unread.pop("content", []))
    if refusal := unread.pop("refusal", None):
        parts.append(TextPart(checks.text(f"{field}.refusal", refusal)))
    listed = checks.items(f"{field}.tool_calls", unread.pop("tool_calls", []))
    calls = [_call(f"{field}.tool_calls[{index}]", call) for index, call in enumerate(listed)]
    if (function := unread.pop("function_call", None)) and not calls:
        called, arguments = _function(f"{field}.function_call", function)
        calls = [
            ToolCall(id=None, name=called, arguments=arguments, field=f"{field}.function_call")
        ]
    reasoning = unread.get("reasoning") or unread.get("reasoning_content")
    return Message(
        role="tool" if role == "function" else role,  # The older API's word.
        parts=parts,
        name=name,
        reasoning=checks.text(f"{field}.reasoning", reasoning) if reasoning else None,
        tool_calls=calls,
        tool_call_id=tool_call_id,
        extra=unread,
        field=field,
    )


def _parts(field: str, content: Any) -> list[ContentPart]:
    if isinstance(content, str):
        return [_part(field, content)]
    if not isinstance(content, list | tuple):
        checks.refuse(field, content, "a string or a list of parts")
    return [_part(f"{field}[{index}]", part) for index, part in enumerate(content)]


def _part(field: str, given: Any) -> ContentPart:
    if isinstance(given, str):
        return TextPart(checks.text(field, given))
    part = _fields(field, given)
    kind = checks.text(f"{field}.type", part.get("type", "text"))
    if kind == "input_audio":  # Its format is read from the file.
        data = _fields(f"{field}.{kind}", part.get(kind)).get("data")
        url = "data:;base64," + checks.text(f"{field}.{kind}.data", data)
        return MediaPart(modality="audio", source=url, field=field)
    if kind in _MEDIA_KEYS:
        modality, key = _MEDIA_KEYS[kind]
        source = part.get(key, part.get("url"))
        media = source if isinstance(source, Mapping) else {**part, "url": source}
        small = modality == "image" and media.get("detail") == "low"
        return MediaPart(modality=modality, source=media.get("url"), low_detail=small, field=field)
    if kind not in _TEXT_KEYS:
        media_kinds = "'image_url', 'input_audio', 'audio_url' or 'video_url'"
        checks.refuse(f"{field}.type", kind, f"'text', or for a multimodal model {media_kinds}")
    key = _TEXT_KEYS[kind]
    return TextPart(checks.text(f"{field}.{key}", part.get(key)))


def _call(field: str, given: Any) -> ToolCall:
    unread = _set_fields(field, given)
    call_id = _pop_text(field, unread, "id")
    function = unread.pop("function", None)
    if "custom" in unread:  # A tool whose one argument is free text.
        custom = _fields(f"{field}.custom", unread.pop("custom"))
        text = checks.text(f"{field}.custom.input", custom.get("input"))
        function = {"name": custom.get("name"), "arguments": {"input": text}}
        unread.pop("type", None)
    name, arguments = _function(f"{field}.function", function)
    return ToolCall(id=call_id, name=name, arguments=arguments, extra=unread, field=field)


def _function(field: str, given: Any) -> tuple[str, str | Mapping[str, Any]]:
    function = _fields(field, given)
    name, arguments = checks.text(f"{field}.name", function.get("name")), function.get("arguments")
    if isinstance(arguments, str):
        return name, checks.text(f"{field}.arguments", arguments)
    return name, checks.mapping(f"{field}.arguments", {} if arguments is None else arguments)


def _pop_text(field: str, unread: dict[str, Any], key: str) -> str | None:
    return checks.text(f"{field}.{key}", unread.pop(key)) if key in unread else None


def _set_fields(field: str, given: Any) -> dict[str, Any]:
    return {key: value for key, value in _fields(field, given).items() if value is not None}


def _fields(field: str, given: Any) -> Mapping[str, Any]:
    """The `openai` client's own objects are common in a history."""
    return checks.mapping(field, given.model_dump() if hasattr(given, "model_dump") else given)
