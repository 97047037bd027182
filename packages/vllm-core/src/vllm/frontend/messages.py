"""OpenAI-style messages, checked and put in the form that chat templates expect."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vllm import checks, sliced_json

Message = dict[str, Any]

# A part's type, and the key that holds its text.
_TEXT_KEYS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_IMAGE_KEYS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "image_pil": "image_pil",
    "image": "image",
}


@dataclass(frozen=True)
class LowDetail:
    """An image that the model is to see in a small size."""

    source: Any


def normalize_messages(
    messages: Any, as_parts: bool, placeholder: str | None = ""
) -> list[Message]:
    """Copies, whose content is one string, or with `as_parts` a list of parts.

    In a string, `placeholder` stands for each image. If it is None, images are refused.
    """
    if not (listed := checks.items("messages", messages)):
        checks.refuse("messages", messages, "a list of at least one message")
    images = placeholder is not None
    checked = [_message(f"messages[{i}]", x, images) for i, x in enumerate(listed)]
    return with_content_as(checked, as_parts, placeholder or "")


def with_content_as(messages: list[Message], as_parts: bool, placeholder: str) -> list[Message]:
    """Checked messages, with their parts as they are or joined."""
    if as_parts:
        return messages
    return [
        message | {"content": "\n".join(x.get("text", placeholder) for x in message["content"])}
        for message in messages
    ]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def chat_images(messages: Any) -> dict[str, list[Any]]:
    """The `multi_modal_data` of a conversation, which is empty if it has no images."""
    images = []
    for i, given in enumerate(checks.items("messages", messages)):
        content = _fields(f"messages[{i}]", given).get("content")
        for j, part in enumerate(content) if isinstance(content, list | tuple) else ():
            name = f"messages[{i}].content[{j}]"
            fields = {} if isinstance(part, str) else _fields(name, part)
            if key := _IMAGE_KEYS.get(str(fields.get("type"))):
                given = fields.get(key)
                image = given if isinstance(given, Mapping) else {**fields, "url": given}
                source = image.get("url")
                images.append(LowDetail(source) if image.get("detail") == "low" else source)
    return {"image": images} if images else {}


def _message(name: str, given: Any, images: bool) -> Message:
    message = _set_fields(name, given)
    if checks.text(f"{name}.role", message.get("role")) == "function":  # The older API's.
        message["role"] = "tool"
    for key in "name", "tool_call_id":
        checks.text(f"{name}.{key}", message.get(key, ""))
    if "audio" in message:
        checks.unsupported(f"{name}.audio", "audio")
    message["content"] = _parts(f"{name}.content", message.get("content", []), images)
    if refusal := message.pop("refusal", None):
        message["content"].append(text_part(checks.text(f"{name}.refusal", refusal)))
    listed = checks.items(f"{name}.tool_calls", message.pop("tool_calls", []))
    calls = [_call(f"{name}.tool_calls[{i}]", call) for i, call in enumerate(listed)]
    if (function := message.pop("function_call", None)) and not calls:
        calls = [{"type": "function", "function": _function(f"{name}.function_call", function)}]
    if calls:  # Templates take the key's presence to mean that there are calls.
        message["tool_calls"] = calls
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        message["reasoning"] = checks.text(f"{name}.reasoning", reasoning)
        message["reasoning_content"] = reasoning
    return message


def _parts(name: str, content: Any, images: bool) -> list[dict[str, str]]:
    if isinstance(content, str):
        return [_part(name, content, images)]
    if not isinstance(content, list | tuple):
        checks.refuse(name, content, "a string or a list of parts")
    return [_part(f"{name}[{i}]", part, images) for i, part in enumerate(content)]


def _part(name: str, part: Any, images: bool) -> dict[str, str]:
    if isinstance(part, str):
        return text_part(checks.text(name, part))
    part = _fields(name, part)
    kind = checks.text(f"{name}.type", part.get("type", "text"))
    if images and kind in _IMAGE_KEYS:
        return {"type": "image"}
    if (key := _TEXT_KEYS.get(kind)) is None:
        known = "'text' or 'image_url'" if images else "'text', as this model is not multimodal"
        checks.refuse(f"{name}.type", kind, known)
    return text_part(checks.text(f"{name}.{key}", part.get(key)))


def _call(name: str, given: Any) -> Message:
    call = _set_fields(name, given)
    checks.text(f"{name}.id", call.get("id", ""))
    if "custom" in call:  # A tool whose one argument is free text.
        custom = _fields(f"{name}.custom", call.pop("custom"))
        arguments = {"input": checks.text(f"{name}.custom.input", custom.get("input"))}
        call |= {
            "type": "function",
            "function": {"name": custom.get("name"), "arguments": arguments},
        }
    function = _function(f"{name}.function", call.get("function"))
    return {"type": "function", **call, "function": function}


def _function(name: str, given: Any) -> Message:
    function = _fields(name, given)
    called = checks.text(f"{name}.name", function.get("name"))
    name, arguments = f"{name}.arguments", function.get("arguments")
    if isinstance(arguments, str):
        arguments = _parsed(checks.text(name, arguments))
    return {
        "name": called,
        "arguments": checks.mapping(name, {} if arguments is None else arguments),
    }


def _parsed(arguments: str) -> Any:
    """Templates need an object, but a model may have been cut off, or have written anything."""
    try:
        value = sliced_json.loads(arguments.strip() or "null")
        if "\\ud" in arguments.lower():  # An escape may spell half of a character.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        value = arguments
    return value if isinstance(value, dict | None) else {"INVALID_JSON": arguments}


def _set_fields(name: str, value: Any) -> Message:
    return {key: field for key, field in _fields(name, value).items() if field is not None}


def _fields(name: str, value: Any) -> Mapping[str, Any]:
    """The `openai` client's own objects are common in a history."""
    return checks.mapping(name, value.model_dump() if hasattr(value, "model_dump") else value)
