"""Markup, written once as a template from which it is both read and enforced.

In a template, a newline stands for a gap of whitespace, which may be empty, and a word such as
`{name}` for a field. All else is literal.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from vllm.api import Cursor, Reading, TagFormat

GAP = "\n"
_PIECES = re.compile(r"(\n|\{(?:name|kind|index|id|id_member)\})")
_PATTERNS = {
    GAP: r"[ \t\r\n]{0,4}",
    "{index}": "[0-9]{1,6}",
    "{id}": "[A-Za-z0-9]{9}",
    "{id_member}": '(, ?"id": ?"[A-Za-z0-9]{9}")?',
}
_WORD = re.compile(r"[\w.:/-]*")


@dataclass(frozen=True)
class Parameters:
    """A style of arguments in which each is an element, and a string is written as it is."""

    opening: str
    closing: str
    padded: bool = False  # A value has a newline on either side.
    kinds: tuple[str, ...] = ()  # What `{kind}` says of a string, and then of the other values.


QWEN_XML = Parameters("<parameter={name}>", "</parameter>", padded=True)
GLM_XML = Parameters("<arg_key>{name}</arg_key>\n<arg_value>", "</arg_value>")
MINIMAX_XML = Parameters('<parameter name="{name}">', "</parameter>")
KIMI_K3_XML = Parameters(
    '<|open|>argument key="{name}" type="{kind}"<|sep|>',
    "<|close|>argument<|sep|>",
    kinds=("string", "number", "boolean", "null", "object", "array"),
)
DSML = "\uff5cDSML\uff5c"
GEMMA_QUOTE = '<|"|>'


def dsml_parameters(prefix: str) -> Parameters:
    opening = f'<{prefix}parameter name="{{name}}" string="{{kind}}">'
    return Parameters(opening, f"</{prefix}parameter>", kinds=("true", "false"))


# By their names in a structural tag.
XML_STYLES = {
    "deepseek_v4_1_xml": dsml_parameters(f"{DSML} "),
    "deepseek_xml": dsml_parameters(DSML),
    "glm_xml": GLM_XML,
    "kimi_k3_xml": KIMI_K3_XML,
    "minimax_xml": MINIMAX_XML,
    "qwen_xml": QWEN_XML,
}


@lru_cache(maxsize=1024)
def pieces(template: str) -> tuple[str, ...]:
    return tuple(filter(None, _PIECES.split(template)))


def literals(template: str) -> list[str]:
    return [piece for piece in pieces(template) if not _PIECES.fullmatch(piece)]


def lead(template: str) -> str:
    """The text that shows it to begin."""
    return re.split(r'(?<==)"', literals(template)[0])[0]


def const(text: str) -> TagFormat:
    return {"type": "const_string", "value": text}


def sequence(*elements: TagFormat) -> TagFormat:
    return {"type": "sequence", "elements": list(elements)}


def any_of(*elements: TagFormat) -> TagFormat:
    return {"type": "or", "elements": list(elements)}


def optional(content: TagFormat) -> TagFormat:
    return {"type": "optional", "content": content}


def as_format(template: str, **fields: TagFormat) -> TagFormat:
    def part(piece: str) -> TagFormat:
        if piece in _PATTERNS:
            return {"type": "regex", "pattern": _PATTERNS[piece]}
        return fields[piece[1:-1]] if _PIECES.fullmatch(piece) else const(piece)

    return sequence(*map(part, pieces(template)))


def read_markup(text: Cursor, template: str) -> Reading[dict[str, str] | None]:
    """Its fields, if it comes next. If the reply ends part-way, all that is left is taken.

    Models also write attributes in single quotes, or in none.
    """
    fields, quote, steps = {}, "", _steps(template)
    for step, following in zip(steps, (*steps[1:], GAP), strict=False):
        if step == GAP:
            yield from text.space()
        elif step == '"':
            quote = yield from text.peek()
            quote = (yield from text.take()) if quote in ('"', "'") else ""
        elif _PIECES.fullmatch(step):
            fields[step[1:-1]] = yield from text.span(_field(following, quote))
        elif not (yield from text.accept(step)):
            if (yield from text.ends_within(step)):
                while (yield from text.take()):
                    pass
            return None
    return fields


@lru_cache(maxsize=1024)
def _steps(template: str) -> tuple[str, ...]:
    return tuple(step for piece in pieces(template) for step in re.split('(")', piece) if step)


@lru_cache(maxsize=64)
def _field(following: str, quote: str) -> re.Pattern[str]:
    if following == GAP or (following == '"' and not quote):
        return _WORD
    end = quote if following == '"' else following[0]
    return re.compile(f"[^<\n{re.escape(end)}]*")
