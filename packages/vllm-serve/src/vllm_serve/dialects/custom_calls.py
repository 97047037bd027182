"""Calls to custom tools. The model writes `{"input": TEXT}`, and the client gets only the text."""

import json
import re
from collections.abc import Collection

from vllm.api import CompletionOutput, ReplyPlan, ToolCallDelta
from vllm_serve.dialects.events import EventReader, ReplyEvent

_OPENING = '{"input":"'
_SPACE_ALLOWED = {0, 1, 8, 9}  # Before these characters of the opening.
_TOKEN = re.compile(
    r"""(?P<plain>[^"\\]+)
    | (?P<escape>\\["\\/bfnrt] | \\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}
        | \\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})
    | (?P<quote>")
    | \\""",
    re.VERBOSE,
)
_LONGEST_ESCAPE = 12  # A surrogate pair.


class InputReader:
    """Reads one call's text from its arguments, to the same result however they are cut.

    Whatever isn't of the expected form is passed on as the model wrote it.
    """

    def __init__(self) -> None:
        self._matched = 0  # Characters of the opening.
        self._streaming = True  # Until the string ends, or the opening turns out to be another.
        self._arguments: list[str] = []
        self._unread: list[str] = []

    def feed(self, piece: str) -> str:
        self._arguments.append(piece)
        if self._streaming and self._matched < len(_OPENING):
            piece = self._after_opening(piece)
        self._unread.append(piece)
        return self._decode(last=False) if self._streaming else ""

    def finish(self) -> str:
        if self._matched < len(_OPENING):
            return _only_text("".join(self._arguments))
        text = self._decode(last=True) if self._streaming else ""
        after = "".join(self._unread)  # From the closing quote on.
        if "".join(after.split()) in ("", '"', '"}') or _parsed("".join(self._arguments)):
            return text
        return text + after  # That quote was part of the text, but not escaped.

    def _after_opening(self, piece: str) -> str:
        for at, character in enumerate(piece):
            if character == _OPENING[self._matched]:
                self._matched += 1
                if self._matched == len(_OPENING):
                    return piece[at + 1 :]
            elif not (character.isspace() and self._matched in _SPACE_ALLOWED):
                self._streaming = False
                break
        return ""

    def _decode(self, last: bool) -> str:
        unread, pieces = "".join(self._unread), []
        self._unread = []
        for token in _TOKEN.finditer(unread):
            near_end = len(unread) - token.start() < _LONGEST_ESCAPE
            may_grow = token.lastgroup is None and near_end and not last
            if token.lastgroup == "quote" or may_grow:
                self._streaming, self._unread = may_grow, [unread[token.start() :]]
                break
            pieces.append(json.loads(f'"{token[0]}"') if token.lastgroup == "escape" else token[0])
        return "".join(pieces)


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments, strict=False)
    except (ValueError, RecursionError):
        return None


def _only_text(arguments: str) -> str:
    """A model may put other keys first, or give the text another name, or none."""
    value = _parsed(arguments)
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else value.get("input")
    if not isinstance(value, str):
        return arguments
    return value.encode(errors="backslashreplace").decode()  # It may hold half a character.


class CustomCallReader(EventReader):
    """In its events, the `arguments` of a call to one of `names` are that call's text."""

    def __init__(self, plan: ReplyPlan, n: int, names: Collection[str]) -> None:
        super().__init__(plan, n)
        self._names = names
        self._open: dict[int, tuple[int, InputReader]] = {}  # By choice: a call's index, and more.

    def events(self, completion: CompletionOutput) -> list[ReplyEvent]:
        choice = completion.index
        events: list[ReplyEvent] = []
        for event in super().events(completion):
            if not isinstance(event, ToolCallDelta) or event.id is not None:
                self._close(choice, events)
            if isinstance(event, ToolCallDelta):
                if event.name in self._names:
                    self._open[choice] = event.index, InputReader()
                if choice in self._open:
                    event.arguments = self._open[choice][1].feed(event.arguments)
            events.append(event)
        return events

    def _close(self, choice: int, events: list[ReplyEvent]) -> None:
        if choice not in self._open:
            return
        index, reader = self._open.pop(choice)
        if not (text := reader.finish()):
            return
        if events and isinstance(events[-1], ToolCallDelta):  # One for each call.
            events[-1].arguments += text
        else:
            events.append(ToolCallDelta(index, arguments=text))
