"""`truncation: "auto"`: drops a conversation's oldest turns, so that its reply has room."""

from bisect import bisect_left
from dataclasses import replace
from itertools import accumulate

from vllm.api import Conversation, Message, PromptTooLongError, TextPart, multi_modal_data
from vllm_serve.dialects.reply import client_names
from vllm_serve.service import Service


def truncated(
    service: Service, conversation: Conversation, max_tokens: int | None, cache_salt: str | None
) -> Conversation:
    """If nothing else fits, the least of it, which may itself be too long."""
    preparer = service.engine.preparer
    context = preparer.max_model_len
    room = min(max_tokens or context // 8, context // 2)

    def fits(candidate: Conversation) -> bool:
        prompt = {
            "prompt": service.render(candidate),
            "cache_salt": cache_salt,
            "multi_modal_data": multi_modal_data(candidate.messages),
            "mm_processor_kwargs": candidate.mm_processor_kwargs,
        }
        try:
            with client_names({}, conversation.field):
                return preparer.chat_length(prompt) <= context - room  # type: ignore[arg-type]
        except PromptTooLongError:
            return False

    # As many characters as the context has tokens are about a quarter of it.
    cuts = _cuts(conversation.messages, step=context)
    if not cuts or fits(conversation):
        return conversation
    first = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda x: fits(_from(conversation, x)))
    return _from(conversation, cuts[first])


def _cuts(messages: list[Message], step: int) -> list[int]:
    """Where what is kept may start. That is never between a call and its result.

    They are `step` characters apart, counted from the start. So one cut serves for many turns,
    which then share a prefix in the cache. Only after the last such is every place a cut.
    """
    ends = list(accumulate(map(_size, messages)))
    calls: dict[str | None, int] = {}  # By id, the latest message with such a call.
    answered = []  # For each message, the one that it answers, or else itself.
    for index, message in enumerate(messages):
        calls |= {call.id: index for call in message.tool_calls}
        answered.append(calls.get(message.tool_call_id, index) if message.role == "tool" else index)
    earliest = list(accumulate(reversed(answered), min))[::-1]
    places = [
        index
        for index, message in enumerate(messages)
        if index and earliest[index] == index and message.role in ("user", "assistant")
    ]
    spaced, rest, reached = [], [], 0
    for index in places:
        rest.append(index)
        if ends[index - 1] >= reached + step:
            spaced.append(index)
            rest, reached = [], ends[index - 1]
    return spaced + rest


def _size(message: Message) -> int:
    texts = [part.text for part in message.parts if isinstance(part, TextPart)]
    texts += [str(call.arguments) for call in message.tool_calls]
    return sum(map(len, texts))


def _from(conversation: Conversation, cut: int) -> Conversation:
    """The instructions stay, and so does the user's last message, which is the task in hand."""
    messages = conversation.messages
    kept = messages[:1] if messages[0].role in ("system", "developer") else []
    if all(message.role != "user" for message in messages[cut:]):
        kept += [message for message in messages[:cut] if message.role == "user"][-1:]
    # The message that defined a tool may be gone.
    tools = [replace(tool, deferred=False) for tool in conversation.tools]
    return replace(conversation, messages=kept + messages[cut:], tools=tools)
