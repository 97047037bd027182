"""A parser reads what its model writes, however the text is cut into pieces."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from vllm.parsers.base import ReasoningState, ToolParser
from vllm.parsers.cursor import Cursor, Reading
from vllm.parsers.reply import Reply, ReplyReader
from vllm.plugins.kinds import REASONING_PARSERS, TOOL_PARSERS

Call = tuple[str, dict[str, Any]]  # A tool's name, and its arguments.
Read = Callable[[Cursor, Reply], Reading[None]]

_WEATHER: Call = "get_weather", {"city": "Oslo", "days": 3}
_TIME: Call = "get_time", {}
_AWKWARD: Call = "get_weather", {"city": 'a "}" \\ <b>\n é 😀', "more": [1.5, None, {"on": True}]}


@dataclass
class _Parsed:
    content: str = ""
    reasoning: str = ""
    names: list[str | None] = field(default_factory=list)
    arguments: list[str] = field(default_factory=list)  # Each call's JSON.
    unfinished: bool = False

    def calls(self) -> list[tuple[str | None, Any]]:
        return list(zip(self.names, map(json.loads, self.arguments), strict=True))


def _parse_pieces(read: Read, pieces: list[str], has_tools: bool) -> _Parsed:
    reply = Reply(ToolParser.new_call_id, max_calls=math.inf, has_tools=has_tools)
    reader, parsed = ReplyReader(read, reply), _Parsed()
    for delta in [*map(reader.feed, pieces), reader.finish()]:
        parsed.content += delta.content
        parsed.reasoning += delta.reasoning
        for call in delta.tool_calls:
            if call.index == len(parsed.names):
                parsed.names.append(call.name)
                parsed.arguments.append("")
            parsed.arguments[call.index] += call.arguments
    parsed.unfinished = reader.unfinished
    return parsed


def _parse(read: Read, text: str, has_tools: bool) -> _Parsed:
    """The result for the whole text, which must also be that for any way of cutting it."""
    whole = _parse_pieces(read, [text], has_tools)
    for pieces in list(text), *([text[:at], text[at:]] for at in range(1, len(text))):
        assert _parse_pieces(read, pieces, has_tools) == whole, pieces
    return whole


class ToolParserSuite:
    """Set `parser`, and override `write`."""

    parser: ClassVar[str]  # Its name.

    def write(self, calls: list[Call]) -> str:
        """The reply in which the model makes these calls."""
        raise NotImplementedError

    def _read(self, text: Cursor, reply: Reply) -> Reading[None]:
        return TOOL_PARSERS.load(self.parser)({_WEATHER[0], _TIME[0]}).read(text, reply)

    def _check(self, *calls: Call) -> None:
        parsed = _parse(self._read, self.write(list(calls)), has_tools=True)
        assert parsed.calls() == list(calls)
        assert not parsed.content and not parsed.unfinished

    def test_one_call(self) -> None:
        self._check(_WEATHER)

    def test_several_calls(self) -> None:
        self._check(_WEATHER, _TIME, _WEATHER)

    def test_awkward_arguments(self) -> None:
        self._check(_AWKWARD)

    def test_text_with_no_call_is_all_content(self) -> None:
        for text in "", "It is 3 < 4 {degrees} in [Oslo].", '{"city": "Oslo"}':
            assert _parse(self._read, text, has_tools=True) == _Parsed(content=text)

    def test_a_reply_that_is_cut_off(self) -> None:
        """No call passes for complete unless it is."""
        text = self.write([_WEATHER])
        for length in range(len(text)):
            parsed = _parse_pieces(self._read, list(text[:length]), has_tools=True)
            assert parsed.unfinished or parsed.calls() in ([], [_WEATHER]), text[:length]


class ReasoningParserSuite:
    """Set `parser`. Override `write` if its model doesn't reason between `start` and `end`."""

    parser: ClassVar[str]  # Its name.

    def write(self, reasoning: str, answer: str) -> str:
        kind = REASONING_PARSERS.load(self.parser)
        return f"{kind.start}{reasoning}{kind.end}{answer}"

    def _parse(self, prompt: str, text: str) -> tuple[str, str]:
        """The reasoning and the content of a reply to `prompt`."""
        kind = REASONING_PARSERS.load(self.parser)
        state: ReasoningState = kind.state_after(prompt, added_tokens=())
        parsed = _parse(lambda cursor, reply: kind.read(cursor, reply, state), text, False)
        return parsed.reasoning, parsed.content

    def test_reasoning_and_an_answer(self) -> None:
        parts = "Is 3 < 4?\nIt is, [surely].", "Yes: 3 < 4."
        assert self._parse("Hello", self.write(*parts)) == parts

    def test_an_answer_alone(self) -> None:
        assert self._parse("Hello", "Yes: 3 < 4.") == ("", "Yes: 3 < 4.")

    def test_a_prompt_that_opens_the_reasoning(self) -> None:
        opening, _, rest = self.write("Hmm.", "Yes.").partition("Hmm.")
        assert self._parse(f"Hello{opening}", f"Hmm.{rest}") == ("Hmm.", "Yes.")

    def test_a_reply_that_is_cut_off_while_it_reasons(self) -> None:
        opening = self.write("Hmm.", "Yes.").partition("Hmm.")[0]
        assert self._parse("Hello", f"{opening}Hmm") == ("Hmm", "")
