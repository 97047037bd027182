"""Messages in the form that chat templates expect."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from vllm import sliced_json
from vllm.types.conversation import Message, TextPart, ToolCall, media_parts

Turn = dict[str, Any]  # Its content is a list of parts, until `with_content_as`.


@dataclass(frozen=True)
class LowDetail:
    """An image that the model is to see in a small size."""

    source: Any


def as_turn(message: Message) -> Turn:
    content = [
        text_part(part.text) if isinstance(part, TextPart) else {"type": part.modality}
        for part in message.parts
    ]
    turn = {"role": message.role, "content": content, **(message.extra or {})}
    known = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call) for call in message.tool_calls] or None,
        "reasoning": message.reasoning,
        "reasoning_content": message.reasoning,
    }
    # Templates go by whether a key is present.
    return turn | {key: value for key, value in known.items() if value is not None}


def with_content_as(
    turns: list[Turn], as_parts: bool, placeholders: Mapping[str, str]
) -> list[Turn]:
    """With their parts as they are, or joined, with its modality's placeholder for each item."""
    if as_parts:
        return turns

    def shown(part: dict[str, str]) -> str:
        return part["text"] if "text" in part else placeholders.get(part["type"], "")

    return [turn | {"content": "\n".join(map(shown, turn["content"]))} for turn in turns]


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def multi_modal_data(messages: Iterable[Message]) -> dict[str, list[Any]]:
    """What goes with the prompt that a template makes of `messages`. Empty if they are all text."""
    data: dict[str, list[Any]] = {}
    for part in media_parts(messages):
        source = LowDetail(part.source) if part.low_detail else part.source
        data.setdefault(part.modality, []).append(source)
    return data


def _call(call: ToolCall) -> Turn:
    arguments = _parsed(call.arguments) if isinstance(call.arguments, str) else call.arguments
    identified = {} if call.id is None else {"id": call.id}
    function = {"name": call.name, "arguments": arguments}
    return {"type": "function", **identified, "function": function, **(call.extra or {})}


def _parsed(arguments: str) -> Mapping[str, Any]:
    """Templates need an object, but a model may have been cut off, or have written anything."""
    try:
        value = sliced_json.loads(arguments.strip() or "null")
        if "\\ud" in arguments.lower():  # An escape may spell half of a character.
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        value = arguments
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"INVALID_JSON": arguments}
