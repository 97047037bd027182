"""What a parser plugin provides."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.reply import Reply
from vllm.structured.tags import TagFormat

# Where a prompt leaves the model: free to start reasoning, in its reasoning, or past it.
ReasoningState = Literal["undecided", "open", "closed"]

_LAST_HEADER = 256  # Characters at a prompt's end, which hold the start of the model's turn.


@dataclass(frozen=True, kw_only=True)
class ReplyShape:
    """What a request lets a reply be. With neither `forced` nor `answer`, its text is free."""

    tools: Mapping[str, TagFormat]  # The `json_schema` format of each one's arguments, by name.
    forced: bool  # Whether it must be calls, and nothing else.
    parallel: bool
    answer: TagFormat | None  # What it must be if it isn't calls.
    prompt: str  # Only for a parser that reads `reasoning` too.


class ToolParser(ABC):
    """One model family's way of writing tool calls. An instance reads one reply."""

    markers: ClassVar[tuple[str, ...]] = ()  # Markup that a tokenizer may hold as special tokens.
    reasoning_enders: ClassVar[tuple[str, ...]] = ()  # Markup that opens a call even in reasoning.
    # If set, `read` is given every reply, tools or none, and takes the reasoning out itself.
    reasoning: ClassVar["type[ReasoningParser] | None"] = None

    # These are set before `read`.
    schemas: Mapping[str, Any] = {}  # Each tool's parameters, unchecked, by name.
    prompt = ""  # Only with `reasoning`.

    def __init__(self, tool_names: Collection[str]) -> None:
        self.tool_names = tool_names

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        """Whether this template asks the model for this format."""
        return False

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> "type[ToolParser]":
        """The parser to use, if the markup differs from one checkpoint to the next."""
        return cls

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        """The format of a structural tag that holds a reply to `shape`, if there is one."""
        return None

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
    label: ClassVar[str] = ""  # Text after `start` that is no part of the reasoning.

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        """Whether this template's model reasons in these tags."""
        return cls.end in chat_template

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> "type[ReasoningParser]":
        """The parser to use, if the tags differ from one checkpoint to the next."""
        return cls

    @classmethod
    def reply_parser(cls) -> type[ToolParser] | None:
        """The parser whose `reasoning` this is, if any. It then reads the replies."""
        return None

    @classmethod
    def budget_tokens(cls) -> tuple[str, str]:
        """The token that shows reasoning to have begun, and the one that ends it."""
        return cls.start, cls.end

    @classmethod
    def state_after(cls, prompt: str, added_tokens: Iterable[str]) -> ReasoningState:
        """A tag that one of `added_tokens` follows is part of an earlier turn."""
        if prompt.rstrip().endswith(cls.end):
            return "closed"
        _, opened, after = prompt.rpartition(cls.start)
        tokens, nearest_first = list(added_tokens), (after[-_LAST_HEADER:], after)
        if not opened or any(token in text for text in nearest_first for token in tokens):
            return "undecided"
        return "closed" if cls.end in after else "open"

    @classmethod
    def read(cls, text: Cursor, reply: Reply, state: ReasoningState) -> Reading[None]:
        """Move the reasoning into `reply`, and stop where the answer starts."""
        if state == "closed":
            return
        space = yield from text.space()
        if (yield from text.accept(cls.start)):
            yield from text.accept(cls.label)
        elif state == "open":
            reply.reasoning(space)
        elif not (yield from text.ahead(cls.end)):  # Some models decline to reason with that.
            reply.content(space)
            return
        yield from text.before((cls.end, *reply.reasoning_enders), reply.reasoning)
        yield from text.accept(cls.end)
        while (yield from text.accept("\n")):
            pass
