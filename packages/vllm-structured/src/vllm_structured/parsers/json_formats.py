"""Formats whose arguments are JSON."""

import re
import secrets
import string
from collections.abc import Mapping
from typing import Any

from vllm.api import (
    Cursor,
    Reading,
    Reply,
    ToolParser,
    read_arguments,
    read_call,
    read_call_list,
)
from vllm_structured.markup import GAP
from vllm_structured.parsers.delimited import DelimitedParser, Signs

_NAME = re.compile(r"[\w.-]*")


def _object(key: str = "arguments") -> tuple[str, str]:
    """A call that is a JSON object."""
    return f'{{\n"name"\n:\n"{{name}}"\n,\n"{key}"\n:\n', "\n}"


class HermesParser(DelimitedParser):
    """`<tool_call>{"name": "f", "arguments": {...}}</tool_call>`. Keys may come in any order."""

    section, one_per_section = ("<tool_call>\n", "\n</tool_call>"), True
    call = _object()
    signs = Signs(
        "<tool_call>", without=("<function=", "<arg_key>", "<invoke")
    )  # Those put XML in the tags.

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        opening, closing = (each.strip("\n[]") for each in self.section)
        while (yield from text.until(opening, reply.content)):
            yield from text.space()
            if (yield from text.peek()) == "[":
                found = yield from read_call_list(text, reply)
            elif found := (yield from read_call(text, reply)):
                while (yield from read_call(text, reply)):
                    pass
            if found:
                reply.content(text.taken())
                yield from self._close(text, reply, GAP + closing)
            else:
                yield from _give_back(text, reply, opening)


class InternLMParser(HermesParser):
    section = "<|action_start|><|plugin|>\n", "\n<|action_end|>"
    call = _object("parameters")
    signs = Signs("<|action_start|>")


class NemotronJsonParser(HermesParser):
    section, one_per_section, separator = ("<TOOLCALL>[", "]</TOOLCALL>"), False, ",\n"
    signs = Signs("<TOOLCALL>")


class Llama3JsonParser(DelimitedParser):
    """`{"name": "f", "parameters": {...}}` at the reply's start; semicolons join calls."""

    markers = ("<|python_tag|>",)
    call, separator, is_marked = _object("parameters"), ";\n", False
    signs = Signs("<|start_header_id|>", '"parameters": ')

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


class MistralParser(DelimitedParser):
    """`[TOOL_CALLS][{"name": "f", "arguments": {...}}]`, or the later `[TOOL_CALLS]f[ARGS]{}`."""

    markers = ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")
    section, separator, first_gap = ("[TOOL_CALLS]\n[", "]"), ",\n", " "
    call = _object()[0], "{id_member}\n}"
    signs = Signs("[TOOL_CALLS]")

    @classmethod
    def for_tokenizer(cls, tokenizer: Any) -> type[ToolParser]:
        """All read alike, and differ in what their grammars hold a model to."""
        template = str(getattr(tokenizer, "chat_template", ""))
        if "[CALL_ID]" in template:
            return _MistralWithIds
        return _MistralByName if "[ARGS]" in template else cls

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


class _MistralByName(MistralParser):
    section, separator = ("", ""), ""
    call = "[TOOL_CALLS]{name}[ARGS]", ""


class _MistralWithIds(_MistralByName):
    call = "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]", ""


class KimiK2Parser(DelimitedParser):
    section = "<|tool_calls_section_begin|>\n", "\n<|tool_calls_section_end|>"
    call = (
        "<|tool_call_begin|>\n{name}:{index}\n<|tool_call_argument_begin|>\n",
        "\n<|tool_call_end|>",
    )
    name_prefix, ends_reasoning = "functions.", True
    signs = Signs("<|tool_calls_section_begin|>")

    def call_id(self, name: str, fields: Mapping[str, str]) -> str:
        """Its template writes only a call's id, so that has to name the tool."""
        return f"{self.name_prefix}{name}:{fields['index']}"


def _deepseek(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_BEGIN, _SEPARATOR, _END = map(_deepseek, ("tool call begin", "tool sep", "tool call end"))


class DeepseekV3Parser(DelimitedParser):
    section = _deepseek("tool calls begin") + GAP, GAP + _deepseek("tool calls end")
    call = f"{_BEGIN}function{_SEPARATOR}{{name}}\n```json\n", f"\n```\n{_END}"
    signs = Signs(_BEGIN, "```json")


class DeepseekV31Parser(DeepseekV3Parser):
    call = f"{_BEGIN}{{name}}{_SEPARATOR}\n", f"\n{_END}"
    signs = Signs(_BEGIN, without=("```json",))


def _give_back(text: Cursor, reply: Reply, marker: str) -> Reading[None]:
    """No call followed `marker`. It was only text, unless the reply ends part-way into a call."""
    if (yield from text.peek()):
        reply.content(marker)
    else:
        reply.unfinished = True
    reply.content(text.taken())
