"""Reading arguments that are written as XML elements. A string is sent on as it arrives."""

from collections.abc import Callable
from typing import Any

from vllm.api import Cursor, Reading, Reply
from vllm_structured.markup import Parameters, lead, read_markup
from vllm_structured.parsers.typed import ValueSchema, as_json, inside_string


def read_parameters(
    text: Cursor, reply: Reply, style: Parameters, parameters: Any, end: str
) -> Reading[None]:
    """Write the current call's JSON, and end the call if `end` follows. That isn't taken."""
    tool, separator = ValueSchema.of_tool(parameters), ""
    reply.arguments("{")
    while not (yield from text.ahead(end)):
        text.taken()
        if (fields := (yield from read_markup(text, style.opening))) is None:
            stray = text.taken()
            reply.content(stray if (yield from text.peek()) else "")
            return
        schema, kind = tool.member(key := fields["name"].strip()), fields.get("kind")
        reply.arguments(f"{separator}{as_json(key)}: ")
        if kind == style.kinds[0] if kind else schema.types() == {"string"}:
            reply.arguments('"')
            if not (
                yield from _value(text, style, end, lambda x: reply.arguments(inside_string(x)))
            ):
                return
            reply.arguments('"')
        else:
            pieces: list[str] = []
            if not (yield from _value(text, style, end, pieces.append)):
                reply.arguments("".join(pieces))
                return
            reply.arguments(as_json(schema.value("".join(pieces), string_first=not kind)))
        separator = ", "
        yield from text.space()
    reply.arguments("}")
    reply.end_call()


def _value(
    text: Cursor, style: Parameters, end: str, emit: Callable[[str], object]
) -> Reading[bool]:
    """Returns whether it ended."""
    if not style.padded:
        return (yield from text.until(style.closing, emit))
    yield from text.accept("\n")
    # Models forget the closing tag, and go on to the next parameter or end the call.
    closings = style.closing, f"\n{style.closing}"
    found = yield from text.before(
        (*closings, f"\n{lead(style.opening)}", f"\n{end}\n</tool_call>"), emit
    )
    yield from text.accept(found if found in closings else "\n")
    return bool(found)
