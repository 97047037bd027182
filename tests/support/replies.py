"""Reading a reply as a client would see it, whole or in pieces."""

from typing import NamedTuple

from transformers import AutoTokenizer

from support.checkpoints import save_checkpoint


class Message(NamedTuple):
    content: str
    reasoning: str
    calls: list[tuple[str, str]]  # Names, and arguments as JSON text.
    finish_reason: str


def tool(name, parameters=None):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def with_think_tokens(folder, **config):
    """A tiny checkpoint that has one token for each tag of reasoning, and for <tool_call>."""
    tokenizer = AutoTokenizer.from_pretrained(folder := save_checkpoint(folder, **config))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>"])
    tokenizer.save_pretrained(folder)
    return folder


def read(plan, pieces, reason="stop"):
    """Join the deltas as an OpenAI client does. A string is read in one go."""
    *early, last = [pieces] if isinstance(pieces, str) else [*pieces, ""]
    reader = plan.reader()
    deltas = [*map(reader.feed, early), reader.finish(last)]
    names, arguments, ids = [], [], set()
    for call in (call for delta in deltas for call in delta.tool_calls):
        if call.index == len(names):
            assert call.name and call.id and call.id not in ids
            ids.add(call.id)
            names.append(call.name)
            arguments.append([])
        else:
            assert call.id is None and call.name is None
        arguments[call.index].append(call.arguments)
    return Message(
        "".join(delta.content for delta in deltas),
        "".join(delta.reasoning for delta in deltas),
        list(zip(names, map("".join, arguments), strict=True)),
        reader.finish_reason(reason),
    )
