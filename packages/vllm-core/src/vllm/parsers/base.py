"""What a parser plugin provides."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from typing import ClassVar, Literal

from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.reply import Reply

# Where a prompt leaves the model: free to start reasoning, in its reasoning, or past it.
ReasoningState = Literal["undecided", "open", "closed"]


class ToolParser(ABC):
    """One model family's way of writing tool calls. An instance reads one reply."""

    markers: ClassVar[tuple[str, ...]] = ()  # Markup that a tokenizer may hold as special tokens.
    # If each call is `{"name": ..., "arguments": ...}` after this text, masks enforce `strict`.
    call_marker: ClassVar[str | None] = None

    def __init__(self, tool_names: Collection[str]) -> None:
        self.tool_names = tool_names

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        """Whether this template asks the model for this format."""
        return False

    @staticmethod
    def new_call_id() -> str:
        return f"chatcmpl-tool-{uuid.uuid4().hex}"

    @abstractmethod
    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        """Move text into `reply`. Whatever is left unread on return is content."""


class ReasoningParser:
    """Reasoning at a reply's start, between two tags. A subclass names other tags."""

    start: ClassVar[str] = "<think>"
    end: ClassVar[str] = "</think>"

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        """Whether this template's model reasons in these tags."""
        return cls.end in chat_template

    @classmethod
    def state_after(cls, prompt: str, added_tokens: Iterable[str]) -> ReasoningState:
        """A tag that one of `added_tokens` follows is part of an earlier turn."""
        if prompt.rstrip().endswith(cls.end):
            return "closed"
        _, opened, after = prompt.rpartition(cls.start)
        if not opened or any(token in after for token in added_tokens):
            return "undecided"
        return "closed" if cls.end in after else "open"

    @classmethod
    def read(cls, text: Cursor, reply: Reply, state: ReasoningState) -> Reading[None]:
        """Move the reasoning into `reply`, and stop where the answer starts."""
        if state == "closed":
            return
        space = yield from text.space()
        if not (yield from text.accept(cls.start)):
            if state == "undecided":
                reply.content(space)
                return
            reply.reasoning(space)
        yield from text.until(cls.end, reply.reasoning)
        while (yield from text.accept("\n")):
            pass
