"""Formats that wrap JSON calls: Hermes, Llama 3 and Mistral."""

import re
import secrets
import string

from vllm.api import Cursor, Reading, Reply, ToolParser, read_arguments, read_call, read_call_list

_NAME = re.compile(r"[\w.-]*")


class HermesParser(ToolParser):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`, anywhere in the reply."""

    markers = ("<tool_call>", "</tool_call>")
    call_marker = markers[0]

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        # Other formats put XML between the same tags.
        xml = "<function=" in chat_template or "<arg_key>" in chat_template
        return cls.markers[0] in chat_template and not xml

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        opening, closing = self.markers
        while (yield from text.until(opening, reply.content)):
            if not (yield from read_call(text, reply)):
                yield from _give_back(text, reply, opening)
                continue
            while (yield from read_call(text, reply)):
                pass
            # The closing tag is markup even if a stop string or the length cuts it short.
            reply.content(text.taken())
            if not (yield from text.accept(closing)):
                yield from _drop_cut_marker(text, reply, closing)


class Llama3JsonParser(ToolParser):
    """`{"name": "f", "parameters": {...}}` at the reply's start; semicolons join calls."""

    markers = ("<|python_tag|>",)

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<|start_header_id|>" in chat_template and '"parameters": ' in chat_template

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        reply.content((yield from text.space()))
        tagged = yield from text.accept(self.markers[0])
        while True:
            text.taken()
            # With no tag, only the name tells a call from an answer in JSON.
            while (yield from read_call(text, reply, None if tagged else self.tool_names)):
                yield from text.space()
                if (yield from text.accept(";")) or (yield from text.accept(",")):
                    text.taken()
            stray = text.taken()
            if stray.strip() and (tagged or reply.calls) and not (yield from text.peek()):
                reply.unfinished = True
            reply.content(stray)
            if not (tagged := (yield from text.until(self.markers[0], reply.content))):
                return


class MistralParser(ToolParser):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}]`, or the later `[TOOL_CALLS]f[ARGS]{}`."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return cls.markers[0] in chat_template

    @staticmethod
    def new_call_id() -> str:
        """Mistral's templates refuse any id but nine letters or digits."""
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        while (yield from text.until(self.markers[0], reply.content)):
            yield from text.space()
            listed = (yield from text.peek()) == "["
            if (yield from read_call_list(text, reply) if listed else self._named(text, reply)):
                reply.content(text.taken())
            else:
                yield from _give_back(text, reply, self.markers[0])

    def _named(self, text: Cursor, reply: Reply) -> Reading[bool]:
        name = yield from text.span(_NAME)
        if (yield from text.accept("[CALL_ID]")):
            yield from text.span(_NAME)
        yield from text.accept("[ARGS]")
        yield from text.space()
        if not name or (yield from text.peek()) != "{":
            return False
        yield from read_arguments(text, reply, name)
        return True


def _give_back(text: Cursor, reply: Reply, marker: str) -> Reading[None]:
    """No call followed `marker`. It was only text, unless the reply ends part-way into a call."""
    if (yield from text.peek()):
        reply.content(marker)
    else:
        reply.unfinished = True
    reply.content(text.taken())


def _drop_cut_marker(text: Cursor, reply: Reply, marker: str) -> Reading[None]:
    """Drop the start of `marker` if the reply ends with it."""
    for length in range(len(marker) - 1, 1, -1):
        if (yield from text.accept(marker[:length])):
            if (yield from text.peek()):
                reply.content(marker[:length])
            return
