"""Calls written as a Python list. Each is sent when it is whole."""

from vllm.api import Cursor, Reading, Reply
from vllm_structured.parsers.delimited import DelimitedParser, Signs
from vllm_structured.parsers.literals import WORD, read_items, read_keyword, read_symbol
from vllm_structured.parsers.typed import as_json


class _PythonCalls(DelimitedParser):
    call, separator, style = ("{name}", ""), ",\n", "python"

    def _list(self, text: Cursor, reply: Reply, marked: bool) -> Reading[None]:
        """`text.taken()` then has what was no call. Unless `marked`, only its name shows one."""
        if (yield from read_symbol(text, "[")):
            while (yield from self._call(text, reply, marked)):
                text.taken()
                more = yield from read_symbol(text, ",")
                if (yield from read_symbol(text, "]")):
                    text.taken()
                    break
                if not more:
                    break

    def _call(self, text: Cursor, reply: Reply, marked: bool) -> Reading[bool]:
        yield from text.space()
        name = yield from text.span(WORD)
        if not (name and (marked or name in self.tool_names) and (yield from text.accept("("))):
            reply.unfinished = reply.calls > 0
            return False
        try:
            arguments = dict((yield from read_items(text, ")", read_keyword, 0)))
        except ValueError:
            reply.unfinished = True
            return False
        reply.begin_call(name)
        reply.arguments(as_json(arguments))
        reply.end_call()
        return True


class PythonicParser(_PythonCalls):
    """`[f(city="Oslo", days=3), g()]` at the reply's start."""

    markers = ("<|python_start|>", "<|python_end|>", "<|python_tag|>")
    section, is_marked = ("[", "]"), False

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return "<|python_start|>" in chat_template or "[func_name1(" in chat_template

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        opening, closing, tag = self.markers[:3]
        reply.content((yield from text.space()))
        if not (yield from text.accept(opening)):
            yield from text.accept(tag)
        text.taken()
        yield from self._list(text, reply, marked=False)
        reply.content(text.taken())
        while (yield from text.until(closing, reply.content)):
            pass


class Lfm2Parser(_PythonCalls):
    section = "<|tool_call_start|>[", "]<|tool_call_end|>"
    signs = Signs("<|tool_call_start|>")

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        opening, closing = self.section[0][:-1], self.section[1][1:]
        while (yield from text.until(opening, reply.content)):
            calls = reply.calls
            yield from self._list(text, reply, marked=True)
            stray = text.taken()
            if stray.strip() or not reply.calls:
                reply.content(opening * (reply.calls == calls) + stray)
            else:
                yield from self._close(text, reply, f"\n{closing}")
