"""Reading text that is still arriving."""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")

# A step of a parser. It yields when it needs more text, so call it with `yield from`.
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


class Cursor:
    """A place in a reply. No result depends on how the text was cut, and none is read twice."""

    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._ended = False
        self._taken: list[str] = []

    def push(self, text: str, last: bool) -> None:
        self._text, self._at, self._ended = self._text[self._at :] + text, 0, last

    def taken(self) -> str:
        """What was taken since the last call or `until`: text to give back if it was no call."""
        text = "".join(self._taken)
        self._taken.clear()
        return text

    def peek(self) -> Reading[str]:
        """The next character, or "" at the reply's end."""
        while self._at == len(self._text) and not self._ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self) -> Reading[str]:
        """Take the next character, or "" at the reply's end."""
        character = yield from self.peek()
        return self._take(self._at + len(character))

    def ahead(self, literal: str) -> Reading[bool]:
        """Whether `literal` comes next."""
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self._ended or not literal.startswith(ahead):
                return False
            yield
        return True

    def ends_within(self, literal: str) -> Reading[bool]:
        """Whether all that is left of the reply is a start of `literal`, or nothing."""
        if (yield from self.ahead(literal)):
            return False
        return self._ended and literal.startswith(self._text[self._at : self._at + len(literal)])

    def accept(self, literal: str) -> Reading[bool]:
        """Take `literal` if it comes next."""
        if found := (yield from self.ahead(literal)):
            self._take(self._at + len(literal))
        return found

    def span(
        self, run: re.Pattern[str], emit: Callable[[str], object] | None = None
    ) -> Reading[str]:
        """Take what matches `run`, of the form `[...]*`. `emit` gets each piece as it comes."""
        pieces = []
        while True:
            match = run.match(self._text, self._at)
            pieces.append(self._take(match.end() if match else self._at))
            if emit is not None:
                emit(pieces[-1])
            if self._at < len(self._text) or self._ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def until(self, marker: str, emit: Callable[[str], object]) -> Reading[bool]:
        """Give `emit` the text before `marker`, and take the marker. False if none came."""
        while (found := self._text.find(marker, self._at)) < 0:
            end = len(self._text) if self._ended else self._partial(marker)
            emit(self._text[self._at : end])
            self._at = end
            if self._ended:
                return False
            yield
        emit(self._text[self._at : found])
        self._at = found + len(marker)
        self._taken.clear()
        return True

    def before(self, markers: tuple[str, ...], emit: Callable[[str], object]) -> Reading[str]:
        """Give `emit` the text before the first of `markers`, and return that marker, or "".

        It isn't taken. Of two that start at one place, the longer counts.
        """
        self._taken.clear()
        any_marker, initials = _finders(markers)
        while True:
            end = len(self._text)
            found = initials.search(self._text, self._at)
            if found:
                if not self._ended:
                    end = min(map(self._partial, markers))
                found = any_marker.search(self._text, found.start())
            marker = ""
            if found and found.start() < end:
                marker, end = found[0], found.start()
            emit(self._text[self._at : end])
            self._at = end
            if marker or self._ended:
                return marker
            yield

    def rest(self, emit: Callable[[str], object]) -> Reading[None]:
        """Give `emit` all that is left."""
        while (yield from self.peek()):
            emit(self._text[self._at :])
            self._at = len(self._text)

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._taken.append(text)
        return text

    def _partial(self, marker: str) -> int:
        """Where an ending starts that may yet grow into `marker`."""
        at = max(self._at, len(self._text) - len(marker) + 1)
        while (at := self._text.find(marker[0], at)) >= 0:
            if marker.startswith(self._text[at:]):
                return at
            at += 1
        return len(self._text)


@lru_cache(maxsize=1024)
def _finders(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for any of `markers`, and for the first character of any."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True)))
    initials = "|".join({re.escape(marker[0]) for marker in markers})
    return re.compile(whole or "(?!)"), re.compile(initials or "(?!)")
