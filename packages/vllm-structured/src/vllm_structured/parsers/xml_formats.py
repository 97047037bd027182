"""Formats whose arguments are XML elements."""

from dataclasses import replace
from typing import Any

from vllm.api import Cursor, Reading, Reply, ReplyShape, ToolParser
from vllm_structured import markup
from vllm_structured.markup import DSML, Parameters, read_markup
from vllm_structured.parsers.delimited import DelimitedParser, Signs
from vllm_structured.parsers.literals import MAX_DEPTH
from vllm_structured.parsers.reasoning import token_suffix
from vllm_structured.parsers.typed import ValueSchema, as_json


class Qwen3CoderParser(DelimitedParser):
    section, one_per_section = ("<tool_call>\n", "\n</tool_call>"), True
    call, style = ("<function={name}>\n", "</function>"), markup.QWEN_XML
    ends_reasoning = True
    signs = Signs("<tool_call>", "<function=", without=("<seed:",))


class MiMoParser(Qwen3CoderParser):
    style = replace(markup.QWEN_XML, padded=False)
    signs = Signs()


class SeedOssParser(MiMoParser):
    section = "<seed:tool_call>\n", "\n</seed:tool_call>"
    signs = Signs("<seed:tool_call>")


class GlmParser(DelimitedParser):
    call, style = ("<tool_call>{name}\n", "</tool_call>"), markup.GLM_XML
    ends_reasoning = True
    signs = Signs("<tool_call>", "<arg_key>", without=("<tool_sep",))


def _hunyuan(suffix: str) -> type[ToolParser]:
    class HunyuanParser(DelimitedParser):
        """A checkpoint may put a suffix of its own in each tag."""

        section = f"<tool_calls{suffix}>\n", f"\n</tool_calls{suffix}>"
        call = f"<tool_call{suffix}>{{name}}<tool_sep{suffix}>\n", f"</tool_call{suffix}>"
        style = Parameters(
            f"<arg_key{suffix}>{{name}}</arg_key{suffix}>\n<arg_value{suffix}>",
            f"</arg_value{suffix}>",
        )
        signs = Signs("<tool_sep", "<arg_key")

        @classmethod
        def for_tokenizer(cls, tokenizer: Any) -> type[ToolParser]:
            return _hunyuan(own) if (own := token_suffix(tokenizer)) else cls

    return HunyuanParser


HunyuanParser = _hunyuan("")


class MiniMaxM2Parser(DelimitedParser):
    section = "<minimax:tool_call>\n", "\n</minimax:tool_call>"
    call, style = ('<invoke name="{name}">\n', "</invoke>"), markup.MINIMAX_XML
    ends_reasoning = True
    signs = Signs("<minimax:tool_call>")


class DeepseekV32Parser(DelimitedParser):
    section = f"<{DSML}function_calls>\n", f"\n</{DSML}function_calls>"
    call = f'<{DSML}invoke name="{{name}}">\n', f"</{DSML}invoke>"
    style = markup.XML_STYLES["deepseek_xml"]
    ends_reasoning = True
    signs = Signs(DSML, "function_calls>")


class DeepseekV4Parser(DeepseekV32Parser):
    section = f"<{DSML}tool_calls>\n", f"\n</{DSML}tool_calls>"
    signs = Signs(DSML, "tool_calls>", without=("function_calls>",))


class DeepseekV41Parser(DeepseekV32Parser):
    section = f"<{DSML} calls>\n", f"\n</{DSML} calls>"
    call = f'<{DSML} invoke name="{{name}}">\n', f"</{DSML} invoke>"
    style = markup.XML_STYLES["deepseek_v4_1_xml"]
    signs = Signs(DSML, " calls>")


_M3 = "]<]minimax[>["


class MiniMaxM3Parser(DelimitedParser):
    """Each value is an element with its key's name. Those nest, so no grammar here holds them."""

    section = f"{_M3}<tool_call>\n", f"\n{_M3}</tool_call>"
    call = f'{_M3}<invoke name="{{name}}">', f"{_M3}</invoke>"
    signs = Signs(_M3)

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> None:
        return None

    def read_arguments(
        self, text: Cursor, reply: Reply, name: str, id: str | None
    ) -> Reading[bool]:
        if not (yield from text.ahead(f"{_M3}<")):
            return False
        reply.begin_call(name)
        members = yield from _elements(text, ValueSchema.of_tool(self.schemas.get(name)), 0)
        if members is not None and (yield from text.ahead(self.call[1])):
            reply.arguments(as_json(dict(members)))
            reply.end_call()
        return True


def _elements(
    text: Cursor, schema: ValueSchema, depth: int
) -> Reading[list[tuple[str, Any]] | None]:
    """Keys and values, up to a closing tag. None if they break down."""
    members = []
    while not (yield from text.ahead(f"{_M3}</")):
        if (
            depth > MAX_DEPTH
            or (fields := (yield from read_markup(text, f"{_M3}<{{name}}>"))) is None
        ):
            return None
        key, pieces = fields["name"], list[str]()
        own = (
            schema.item()
            if key == "item" and "object" not in schema.types()
            else schema.member(key)
        )
        yield from text.before((f"{_M3}<",), pieces.append)
        value, types = own.value("".join(pieces)), own.types()
        if (inner := (yield from _elements(text, own, depth + 1))) is None:
            return None
        if inner or (value == "" and "string" not in types and types & {"array", "object"}):
            keys = {each for each, _ in inner}
            listed = "array" in types or (keys == {"item"} and "object" not in types)
            value = [each for _, each in inner] if listed else dict(inner)
        if not (yield from text.accept(f"{_M3}</{key}>")):
            return None
        members.append((key, value))
        yield from text.space()
    return members
