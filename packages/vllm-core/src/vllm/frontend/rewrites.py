"""Other ways to say what a chat says, for a template that has no place for some of it.

Each keeps every text, and keeps the media in order.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import groupby, takewhile
from typing import Any

from vllm.frontend.turns import Turn, text_part

_INSTRUCTING = "system", "developer"


@dataclass(frozen=True)
class Chat:
    messages: list[Turn]  # The content of each is a list of parts.
    tools: Sequence[Any] = ()
    documents: Sequence[Any] = ()


Rewrite = Callable[[Chat], Chat]


def developer_as_system(chat: Chat) -> Chat:
    return _each(chat, lambda x: [x | {"role": "system"} if x["role"] == "developer" else x])


def names_as_text(chat: Chat) -> Chat:
    roles = roles_with_several_names(chat.messages)

    def named(message: Turn) -> Turn:
        if message["role"] not in roles or "name" not in message:
            return message
        return _headed(message, f"{message['name']}:")

    return _each(chat, lambda message: [named(message)])


def documents_as_text(chat: Chat) -> Chat:
    return replace(_instructed(chat, "Documents:", chat.documents), documents=())


def tools_as_text(chat: Chat) -> Chat:
    return replace(_instructed(chat, "You can call these tools:", chat.tools), tools=())


def short_call_ids(chat: Chat) -> Chat:
    """Some templates insist on nine letters and digits."""

    def short(holder: Turn, key: str) -> Turn:
        given = str(holder.get(key, ""))
        digest = sha256(given.encode(errors="replace")).hexdigest()
        return holder | {key: given if len(given) == 9 else digest[:9]}

    chat = _each_call(chat, lambda call: short(call, "id"))
    return _each(chat, lambda x: [short(x, "tool_call_id") if x["role"] == "tool" else x])


def arguments_as_json(chat: Chat) -> Chat:
    def encoded(call: Turn) -> Turn:
        function = call["function"]
        return call | {"function": function | {"arguments": _json(function["arguments"])}}

    return _each_call(chat, encoded)


def text_before_calls(chat: Chat) -> Chat:
    """What is said along with calls gets a turn of its own."""

    def split(message: Turn) -> list[Turn]:
        if not _speaks_and_calls(message):
            return [message]
        calls = {"role": message["role"], "content": [], "tool_calls": message["tool_calls"]}
        return [_without(message, "tool_calls"), calls]

    return _each(chat, split)


def text_after_calls(chat: Chat) -> Chat:
    """What is said along with calls is quoted in the next message, usually their result."""
    messages = list(chat.messages)
    for index, message in enumerate(chat.messages[:-1]):
        if _speaks_and_calls(message):
            said = [text_part("The assistant said:"), *messages[index]["content"], text_part("")]
            following = messages[index + 1]
            messages[index] = message | {"content": []}
            messages[index + 1] = following | {"content": said + following["content"]}
    return replace(chat, messages=messages)


def one_call_a_turn(chat: Chat) -> Chat:
    """Each call comes just before its result."""
    messages: list[Turn] = []
    waiting: dict[Any, list[Turn]] = {}  # Turns of one call each, by its id.
    for message in chat.messages:
        if message["role"] == "tool" and waiting:
            id = message.get("tool_call_id")
            messages += waiting.pop(id if id in waiting else next(iter(waiting)))
        else:
            messages += [turn for turns in waiting.values() for turn in turns]
            waiting = {}
        first, *others = message.get("tool_calls") or [None]
        if not others:
            messages.append(message)
            continue
        silent = {"role": message["role"], "content": []}
        for call in first, *others:
            turn = (message if call is first else silent) | {"tool_calls": [call]}
            waiting.setdefault(call.get("id"), []).append(turn)
    return replace(chat, messages=messages + [x for turns in waiting.values() for x in turns])


def results_as_user(chat: Chat) -> Chat:
    calls = (call for message in chat.messages for call in message.get("tool_calls", ()))
    names = {call.get("id"): call["function"]["name"] for call in calls}

    def as_user(message: Turn) -> Turn:
        name = message.get("name") or names.get(message.get("tool_call_id"), "the tool")
        return _headed({"role": "user", "content": message["content"]}, f"Result of {name}:")

    return _each(chat, lambda x: [as_user(x) if x["role"] == "tool" else x])


def calls_as_text(chat: Chat) -> Chat:
    def written(message: Turn) -> Turn:
        calls = [text_part(_json(call["function"])) for call in message["tool_calls"]]
        return _without(message, "tool_calls") | {"content": _spoken(message) + calls}

    return _each(chat, lambda x: [written(x) if "tool_calls" in x else x])


def one_opening_system(chat: Chat) -> Chat:
    opening = _opening(chat)
    return replace(chat, messages=_merged(opening) + chat.messages[len(opening) :])


def later_system_as_user(chat: Chat) -> Chat:
    opening = _opening(chat)
    rest = system_as_user(Chat(chat.messages[len(opening) :]))
    return replace(chat, messages=opening + rest.messages)


def system_as_user(chat: Chat) -> Chat:
    return _each(chat, lambda x: [x | {"role": "user"} if x["role"] in _INSTRUCTING else x])


def merge_turns(chat: Chat) -> Chat:
    """Neighbours of one role become one message, calls and their results apart."""

    def kind(message: Turn) -> object:
        return object() if message["role"] == "tool" or "tool_calls" in message else message["role"]

    runs = (list(run) for _, run in groupby(chat.messages, kind))
    return replace(chat, messages=[message for run in runs for message in _merged(run)])


def user_speaks_first(chat: Chat) -> Chat:
    opening = _opening(chat)
    rest = chat.messages[len(opening) :]
    if rest and rest[0]["role"] == "user":
        return chat
    return replace(chat, messages=[*opening, {"role": "user", "content": [text_part("")]}, *rest])


def answer_after_calls(chat: Chat) -> Chat:
    """An empty answer ends a round of calls that the user cut short."""
    messages = chat.messages[:1]
    for message in chat.messages[1:]:
        last = messages[-1]
        if message["role"] == "user" and (last["role"] == "tool" or "tool_calls" in last):
            messages.append({"role": "assistant", "content": [text_part(" ")]})
        messages.append(message)
    return replace(chat, messages=messages)


def join_texts(chat: Chat) -> Chat:
    def joined(message: Turn) -> Turn:
        parts: list[Any] = []
        for is_text, group in groupby(message["content"], lambda part: "text" in part):
            run = list(group)
            parts += [text_part("\n".join(part["text"] for part in run))] if is_text else run
        return message | {"content": parts}

    return _each(chat, lambda message: [joined(message)])


ORDER: tuple[Rewrite, ...] = (
    developer_as_system,
    names_as_text,
    documents_as_text,
    tools_as_text,
    short_call_ids,
    arguments_as_json,
    text_before_calls,
    text_after_calls,
    one_call_a_turn,
    results_as_user,
    calls_as_text,
    one_opening_system,
    later_system_as_user,
    system_as_user,
    merge_turns,
    user_speaks_first,
    answer_after_calls,
    join_texts,
)


def roles_with_several_names(messages: list[Turn]) -> set[str]:
    """Only there does a name tell the model anything."""
    names: dict[str, set[str]] = {}
    for message in messages:
        if "name" in message and message["role"] != "tool":
            names.setdefault(message["role"], set()).add(message["name"])
    return {role for role, found in names.items() if len(found) > 1}


def _each(chat: Chat, change: Callable[[Turn], Iterable[Turn]]) -> Chat:
    return replace(chat, messages=[new for message in chat.messages for new in change(message)])


def _each_call(chat: Chat, change: Callable[[Turn], Turn]) -> Chat:
    def changed(message: Turn) -> Turn:
        return message | {"tool_calls": [change(call) for call in message["tool_calls"]]}

    return _each(chat, lambda x: [changed(x) if "tool_calls" in x else x])


def _instructed(chat: Chat, heading: str, items: Sequence[Any]) -> Chat:
    if not items:
        return chat
    part = text_part("\n".join([heading, *map(_json, items)]))
    *opening, last = _opening(chat) or [{"role": "system", "content": []}]
    rest = chat.messages[len(_opening(chat)) :]
    return replace(chat, messages=[*opening, last | {"content": [*_spoken(last), part]}, *rest])


def _opening(chat: Chat) -> list[Turn]:
    return list(takewhile(lambda message: message["role"] in _INSTRUCTING, chat.messages))


def _merged(run: list[Turn]) -> list[Turn]:
    if len(run) < 2:
        return run
    return [run[-1] | {"content": [part for message in run for part in _spoken(message)]}]


def _spoken(message: Turn) -> list[Any]:
    return [part for part in message["content"] if part.get("text") != ""]


def _speaks_and_calls(message: Turn) -> bool:
    return "tool_calls" in message and bool(_spoken(message))


def _headed(message: Turn, heading: str) -> Turn:
    return message | {"content": [text_part(heading), *message["content"]]}


def _without(message: Turn, key: str) -> Turn:
    return {name: value for name, value in message.items() if name != key}


def _json(value: Any) -> str:
    if callable(value):  # The library takes a Python function as a tool.
        from transformers.utils import get_json_schema

        value = get_json_schema(value)
    return json.dumps(value, ensure_ascii=False, default=str)
