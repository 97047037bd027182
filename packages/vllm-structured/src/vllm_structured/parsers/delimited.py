"""Formats in which markup sets each call apart. One declaration gives both reader and grammar."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import ClassVar

from vllm.api import Cursor, Reading, Reply, ReplyShape, TagFormat, ToolParser, read_arguments
from vllm_structured import markup
from vllm_structured.markup import GAP, Parameters, as_format, lead, read_markup, sequence
from vllm_structured.parsers.parameters import read_parameters


class Signs:
    """What a chat template has if it asks for a format, and what it lacks."""

    def __init__(self, *texts: str, without: tuple[str, ...] = ()) -> None:
        self._texts, self._without = texts, without

    def are_in(self, template: str) -> bool:
        found = bool(self._texts) and all(each in template for each in self._texts)
        return found and not any(each in template for each in self._without)


class DelimitedParser(ToolParser):
    """A subclass sets templates, as in `markup`. Calls may come anywhere in a reply."""

    section: ClassVar[tuple[str, str]] = "", ""  # Around a run of calls.
    call: ClassVar[tuple[str, str]]  # Around a call's arguments. The first has its `{name}`.
    separator: ClassVar[str] = GAP  # Between calls.
    first_gap: ClassVar[str] = "\n"  # How models fill the first gap, if they do.
    one_per_section: ClassVar[bool] = False
    style: ClassVar[str | Parameters] = "json"  # Of the arguments.
    name_prefix: ClassVar[str] = ""
    is_marked: ClassVar[bool] = True  # Whether a call's opening sets it apart from free text.
    ends_reasoning: ClassVar[bool] = False  # Whether a call may come before reasoning is closed.
    signs: ClassVar[Signs] = Signs()

    def __init_subclass__(cls) -> None:
        if not hasattr(cls, "call"):
            return
        around = (cls.style.opening, cls.style.closing) if isinstance(cls.style, Parameters) else ()
        spelled = [x for each in (*cls.section, *cls.call, *around) for x in markup.literals(each)]
        cls.markers = tuple(dict.fromkeys([*cls.markers, *spelled]))
        cls.reasoning_enders = cls._openings()[0] if cls.ends_reasoning else ()

    @classmethod
    def recognizes(cls, chat_template: str) -> bool:
        return cls.signs.are_in(chat_template)

    @classmethod
    def reply_format(cls, shape: ReplyShape) -> TagFormat | None:
        if not shape.tools:
            return shape.answer
        triggers, rest = cls._openings()
        if not shape.forced and shape.answer is None:
            if not cls.is_marked:
                return None
            more = bool(cls.section[0]) and not cls.one_per_section
            tag = cls._calls(triggers, rest, shape.tools, more)
            return {"type": "triggered_tags", "triggers": list(triggers), "tags": [tag]}
        calls = cls._calls(triggers, rest, shape.tools, shape.parallel)
        return calls if shape.answer is None else markup.any_of(shape.answer, calls)

    @classmethod
    def _openings(cls) -> tuple[tuple[str, ...], str]:
        """The texts that leave no doubt that a call begins, and the rest up to its name."""
        first, *rest = markup.pieces(cls.section[0] + cls.call[0].partition("{name}")[0])
        if len(rest) < 2 or rest[0] != GAP:
            return (first,), "".join(rest)
        return (first + cls.first_gap + rest[1], first + rest[1]), "".join(rest[2:])

    @classmethod
    def _calls(
        cls, begins: tuple[str, ...], rest: str, tools: Mapping[str, TagFormat], more: bool
    ) -> TagFormat:
        (before, _, after), closing = cls.call[0].partition("{name}"), cls.call[1]
        style = cls.style if isinstance(cls.style, str) else asdict(cls.style)
        tags = [
            sequence(
                markup.const(cls.name_prefix + name), as_format(after), format | {"style": style}
            )
            for name, format in tools.items()
        ]
        between = cls.separator
        if cls.one_per_section:
            between = cls.section[1] + between + cls.section[0]
        calls = {
            "type": "tags_with_separator",
            "tags": tags,
            "separator": as_format(closing + between + before),
            "at_least_one": True,
            "stop_after_first": not more,
        }
        content = sequence(as_format(rest), calls, as_format(closing + cls.section[1] + GAP))
        return {"type": "tag", "begin": list(begins), "content": content, "end": ""}

    def read(self, text: Cursor, reply: Reply) -> Reading[None]:
        starts = tuple(lead(each) for each in (self.section[0], self.call[0]) if each)
        while (yield from text.before(starts, reply.content)):
            yield from self.read_section(text, reply)

    def read_section(self, text: Cursor, reply: Reply) -> Reading[None]:
        """Models may leave out the section's markup. Then only the name tells a call from text."""
        opening, closing = self.section
        opened = not opening or (yield from text.ahead(lead(opening)))
        called = False
        if not opened or (yield from read_markup(text, opening)) is not None:
            while (yield from self._read_call(text, reply, opened)):
                called = True
                yield from text.space()
                reply.content(text.taken())
                if reply.in_call or not (yield from text.ahead(lead(self.call[0]))):
                    if not reply.in_call and closing:
                        yield from self._close(text, reply, closing)
                    return
        stray = text.taken()
        reply.unfinished |= called or (opened and not (yield from text.peek()))
        reply.content(stray)

    def _read_call(self, text: Cursor, reply: Reply, opened: bool) -> Reading[bool]:
        if (fields := (yield from read_markup(text, self.call[0]))) is None:
            return False
        name = fields["name"].strip().removeprefix(self.name_prefix)
        if not name or not (opened or name in self.tool_names):
            return False
        yield from text.space()
        closing = self.call[1]
        if (yield from text.ahead(lead(closing))):
            reply.begin_call(name, self.call_id(name, fields))
            reply.arguments("{}")
            reply.end_call()
        elif not (yield from self.read_arguments(text, reply, name, self.call_id(name, fields))):
            return False
        text.taken()
        if not reply.in_call:
            yield from self._close(text, reply, closing)
        return True

    def call_id(self, name: str, fields: Mapping[str, str]) -> str | None:
        """The model's own, if its template must be given that back."""
        return None

    def read_arguments(
        self, text: Cursor, reply: Reply, name: str, id: str | None
    ) -> Reading[bool]:
        """Begin the call if arguments come next, and end it if they are whole."""
        style = self.style
        if not (yield from text.ahead("{" if isinstance(style, str) else lead(style.opening))):
            return False
        if isinstance(style, str):
            yield from read_arguments(text, reply, name, id)
        else:
            reply.begin_call(name, id)
            yield from read_parameters(
                text, reply, style, self.schemas.get(name), lead(self.call[1])
            )
        return True

    def _close(self, text: Cursor, reply: Reply, closing: str) -> Reading[None]:
        """It is markup even if a stop string or the length cuts it short."""
        whole = (yield from read_markup(text, closing)) is not None
        stray = text.taken()
        if not whole and (yield from text.peek()):
            reply.content(stray)
