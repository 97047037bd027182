"""Formats in which a reply is a run of messages, and each one's header says what it holds."""

import re
from abc import abstractmethod
from dataclasses import asdict, replace
from typing import ClassVar

from vllm.api import (
    Cursor,
    Reading,
    ReasoningParser,
    Reply,
    ReplyShape,
    TagFormat,
    ToolParser,
    read_arguments,
    read_call,
)
from vllm_structured import markup
from vllm_structured.markup import GAP, Parameters, any_of, as_format, const, optional, sequence
from vllm_structured.parsers.delimited import DelimitedParser, Signs

MAX_HEADER = 256  # Characters. Text that goes on for longer with no body is content.
_RECIPIENT = re.compile(r"\bto=([^\s<]+)")
_ANY_TEXT = {"type": "any_text"}


class ChannelParser(ToolParser):
    start: ClassVar[str]  # Of a message.
    bodies: ClassVar[tuple[str, ...]]  # What may end its header.
    ends: ClassVar[tuple[str, ...]]  # The first is for one that another follows.
    # Headers, after `start` and with their ends.
    thought: ClassVar[str]
    answers: ClassVar[tuple[str, ...]]
    call_triggers: ClassVar[tuple[str, ...]]  # All that comes before a call's name.
    call_headers: ClassVar[tuple[str, ...]]  # The same, from a header's start.

    def __init_subclass__(cls) -> None:
        cls.markers = cls.start, *cls.bodies, *cls.ends

    @classmethod
    @abstractmethod
    def call_format(cls, name: str, arguments: TagFormat) -> TagFormat:
        """From the name in a call's header to the end of its body."""

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        call = any_of(*(cls.call_format(name, each) for name, each in shape.tools.items()))
        if not shape.forced and shape.answer is None:
            tag = {"begin": list(cls.call_triggers), "content": call, "end": ""}
            return {"type": "triggered_tags", "triggers": tag["begin"], "tags": [tag]}
        options = [sequence(any_of(*map(const, cls.call_headers)), call)] if shape.tools else []
        if shape.answer is not None:
            options.append(sequence(any_of(*map(const, cls.answers)), shape.answer))
        thought = {"begin": cls.thought, "content": _ANY_TEXT, "end": cls.ends[0]}
        opening = const("" if shape.prompt.endswith(cls.start) else cls.start)
        return sequence(opening, optional(sequence(thought, const(cls.start))), any_of(*options))

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        header = self.prompt.rpartition(self.start)[2]  # A chat may continue its last message.
        if self.start not in self.prompt or any(end in header for end in self.ends):
            header = ""
        while (yield from text.peek()):
            body = next((each for each in self.bodies if each in header), "")
            if body:
                header = header.partition(body)[0]
            else:
                own, body = yield from self._header(text)
                header += own
                if not body and (len(own) > MAX_HEADER or not self._may_be_header(own)):
                    reply.content(own)
                    return
            if body:
                yield from self.read_body(text, reply, header, body)
            else:
                reply.unfinished |= bool(_RECIPIENT.search(header))
            yield from text.accept(
                (yield from text.before((*self.ends, self.start), reply.content))
            )
            header = ""

    @abstractmethod
    def read_body(self, text: Cursor, reply: Reply, header: str, body: str) -> Reading[None]:
        """Up to a message's end. What is left of it is content."""

    def _header(self, text: Cursor) -> Reading[tuple[str, str]]:
        """Its text, and the one of `bodies` that ends it, if any does."""
        text.taken()
        for _ in range(MAX_HEADER + 1):
            for marker in *self.bodies, *self.ends:
                if (yield from text.ahead(marker)):
                    header = text.taken()
                    yield from text.accept(marker if marker in self.bodies else "")
                    return header, marker if marker in self.bodies else ""
            if not (yield from text.take()):
                break
        return text.taken(), ""

    def _may_be_header(self, text: str) -> bool:
        return not text or "<|" in text or text.startswith(" to=")

    def _reasoning(self, text: Cursor, reply: Reply) -> Reading[None]:
        yield from text.before((*self.ends, self.start), reply.reasoning)


class HarmonyReasoning(ReasoningParser):
    start, end = "<|channel|>analysis<|message|>", "<|end|>"

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return HarmonyParser.recognizes(chat_template)

    @classmethod
    def reply_parser(cls) -> type[ToolParser]:
        return HarmonyParser

    @classmethod
    def budget_tokens(cls) -> tuple[str, str]:
        return "analysis", cls.end


class HarmonyParser(ChannelParser):
    """gpt-oss's. A message to one of the tools that OpenAI hosts is kept as reasoning."""

    reasoning = HarmonyReasoning
    start, bodies, ends = (
        "<|start|>assistant",
        ("<|message|>",),
        ("<|end|>", "<|call|>", "<|return|>"),
    )
    thought = HarmonyReasoning.start
    answers = "<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"
    call_headers = "<|channel|>commentary to=functions.", " to=functions."
    call_triggers = call_headers[0], "<|channel|>analysis to=functions.", start + call_headers[1]

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<|channel|>" in chat_template and "<|message|>" in chat_template

    @classmethod
    def call_format(cls, name: str, arguments: TagFormat) -> TagFormat:
        channel = optional(const("<|channel|>commentary"))
        kind = optional(
            any_of(
                *map(
                    const,
                    (" <|constrain|>json", "<|constrain|>json", " <|constrain|> json", " json"),
                )
            )
        )
        return sequence(const(name), channel, kind, const("<|message|>"), arguments)

    def read_body(self, text: Cursor, reply: Reply, header: str, body: str) -> Reading[None]:
        recipient = found[1] if (found := _RECIPIENT.search(header)) else ""
        name = recipient.removeprefix("functions.")
        if self.tool_names and name and (name != recipient or name in self.tool_names):
            yield from text.space()
            if (yield from text.peek()) == "{":
                yield from read_arguments(text, reply, name)
            else:
                reply.begin_call(name)
                yield from text.before((*self.ends, self.start), reply.arguments)
        elif "<|channel|>analysis" in header or (recipient and recipient == name):
            yield from self._reasoning(text, reply)


class _AtemCalls(DelimitedParser):
    section = "<atem:function_calls>\n", "\n</atem:function_calls>"
    call = '<atem:invoke name="{name}">\n', "</atem:invoke>"
    style = Parameters('<atem:parameter name="{name}">', "</atem:parameter>")


class MuseReasoning(ReasoningParser):
    start, end = " to=self<|message|>", "<|eom|>"

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return MuseParser.recognizes(chat_template)

    @classmethod
    def reply_parser(cls) -> type[ToolParser]:
        return MuseParser


class MuseParser(ChannelParser):
    """Any recipient but a few is a tool, so in free text nothing marks a call until its body."""

    reasoning = MuseReasoning
    start, bodies, ends = "<|start|>assistant", ("<|message|>",), ("<|eom|>", "<|eot|>")
    thought, answers, call_headers = MuseReasoning.start, (" to=user<|message|>",), (" to=",)

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<atem:function_calls>" in chat_template

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        if shape.forced or shape.answer is not None:
            return super().reply_format(shape)
        return _AtemCalls.reply_format(shape)

    @classmethod
    def call_format(cls, name: str, arguments: TagFormat) -> TagFormat:
        template = f"{{name}}<|message|>{_AtemCalls.section[0]}{_AtemCalls.call[0]}"
        return sequence(
            as_format(template, name=const(name)),
            arguments | {"style": asdict(_AtemCalls.style)},
            as_format(_AtemCalls.call[1] + _AtemCalls.section[1]),
        )

    def read_body(self, text: Cursor, reply: Reply, header: str, body: str) -> Reading[None]:
        recipient = found[1] if (found := _RECIPIENT.search(header)) else "user"
        if recipient in ("self", "developer"):
            yield from self._reasoning(text, reply)
        elif self.tool_names and recipient not in ("user", "commentary"):
            calls = _AtemCalls(self.tool_names)
            calls.schemas = self.schemas
            yield from text.space()
            yield from calls.read_section(text, reply)


class InklingReasoning(ReasoningParser):
    start, end = "<|content_thinking|>", "<|end_message|>"

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return cls.start in chat_template

    @classmethod
    def reply_parser(cls) -> type[ToolParser]:
        return InklingParser


class InklingParser(ChannelParser):
    reasoning, thought = InklingReasoning, InklingReasoning.start
    start, answers, call_headers = "<|message_model|>", ("<|content_text|>",), ("",)
    _INVOKE = "<|content_invoke_tool_json|>"
    bodies = thought, *answers, _INVOKE
    ends = "<|end_message|>", "<|content_model_end_sampling|>"

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return cls._INVOKE in chat_template

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        if shape.forced or shape.answer is not None:
            return sequence(super().reply_format(shape) or const(""), const(cls.ends[0]))
        call = any_of(*(cls._object(name, each) for name, each in shape.tools.items()))
        tag = {"begin": cls._INVOKE, "content": call, "end": ""}
        return {"type": "triggered_tags", "triggers": [cls._INVOKE], "tags": [tag]}

    @classmethod
    def call_format(cls, name: str, arguments: TagFormat) -> TagFormat:
        return sequence(optional(const(name)), const(cls._INVOKE), cls._object(name, arguments))

    @classmethod
    def _object(cls, name: str, arguments: TagFormat) -> TagFormat:
        opening = as_format('\n{"name":\n"{name}",\n"args":\n', name=const(name))
        return sequence(opening, arguments, const("}"))

    def read_body(self, text: Cursor, reply: Reply, header: str, body: str) -> Reading[None]:
        text.taken()
        if body == self.thought:
            yield from self._reasoning(text, reply)
        elif body == self._INVOKE and self.tool_names and not (yield from read_call(text, reply)):
            reply.unfinished = True
            reply.content(text.taken())


def _element(name: str) -> tuple[str, str]:
    return f"<|open|>{name}<|sep|>", f"<|close|>{name}<|sep|>"


class KimiK3Reasoning(ReasoningParser):
    start, end = _element("think")

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return KimiK3Parser.recognizes(chat_template)

    @classmethod
    def reply_parser(cls) -> type[ToolParser]:
        return KimiK3Parser


class KimiK3Parser(DelimitedParser):
    """Reasoning, the answer and the calls are each an element."""

    reasoning = KimiK3Reasoning
    section = _element("tools")[0] + GAP, GAP + _element("tools")[1]
    call = '<|open|>call tool="{name}" index="{index}"<|sep|>\n', _element("call")[1]
    style = markup.KIMI_K3_XML
    signs = Signs("<|open|>", "<|sep|>", "<|close|>")
    _RESPONSE, _LAST = _element("response"), _element("message")[1]

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        if not shape.forced and shape.answer is None:
            return super().reply_format(shape)
        opening, closing = map(const, cls._RESPONSE)
        options = [] if shape.answer is None else [sequence(shape.answer, closing)]
        if calls := super().reply_format(replace(shape, forced=True, answer=None)):
            options.append(sequence(closing, calls))
        before = []
        if shape.prompt.endswith(KimiK3Reasoning.start):
            before += [_ANY_TEXT, const(KimiK3Reasoning.end)]
        if not shape.prompt.endswith(cls._RESPONSE[0]):
            before.append(opening)
        return sequence(*before, any_of(*options), const(cls._LAST))

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        thought, calls = (KimiK3Reasoning.start, KimiK3Reasoning.end), markup.lead(self.section[0])
        marker = thought[0] if self.prompt.endswith(thought[0]) else ""
        markers = (*thought, *self._RESPONSE, self._LAST, *[calls] * bool(self.tool_names))
        while marker := (
            yield from text.before(
                markers, reply.reasoning if marker == thought[0] else reply.content
            )
        ):
            yield from self.read_section(text, reply) if marker == calls else text.accept(marker)
