"""What a reply is split into."""

from collections.abc import Callable
from dataclasses import dataclass, field

from vllm.parsers.cursor import Cursor, Reading


@dataclass(slots=True)
class ToolCallDelta:
    """More of call `index`. Only its first delta has `id` and `name`."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""
    content_offset: int = 0  # How much of the delta's content came before it.


@dataclass(slots=True)
class Delta:
    content: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCallDelta] = field(default_factory=list)  # At most one for each index.

    def __bool__(self) -> bool:
        return bool(self.content or self.reasoning or self.tool_calls)


class Reply:
    """Where a parser puts what it reads. Whitespace that only sets calls apart is dropped."""

    def __init__(
        self,
        new_id: Callable[[], str],
        max_calls: float,
        has_tools: bool,
        reasoning_enders: tuple[str, ...] = (),
        calls_only: bool = False,
    ) -> None:
        """With `calls_only` content is the markup of a call that was cut off, and is dropped."""
        self._calls_only = calls_only
        self.reasoning_enders = reasoning_enders  # As in `ToolParser`.
        self.calls = 0
        self.unfinished = False  # Some call was cut off or broke down.
        self._new_id = new_id
        self._ids: set[str] = set()
        self._max_calls = max_calls
        self._has_tools = has_tools
        self.in_call = False
        self._has_content = False
        self._space: list[str] = []
        self._content: list[str] = []
        self._length = 0  # Of those pieces.
        self._reasoning: list[str] = []
        self._calls: list[tuple[ToolCallDelta, list[str]]] = []

    def reasoning(self, text: str) -> None:
        self._reasoning.append(text)

    def content(self, text: str) -> None:
        if self._calls_only:
            return
        words = text.rstrip() if self._has_tools else text
        if words:
            ready = "".join(self._space) + words
            self._content.append(ready.lstrip() if self.calls and not self._has_content else ready)
            self._length += len(self._content[-1])
            self._space.clear()
            self._has_content = True
        if len(words) < len(text):
            self._space.append(text[len(words) :])

    def begin_call(self, name: str, id: str | None = None) -> None:
        """Start a call. It can't be taken back, since a stream sends it at once.

        `id` is the model's own, for a template that must be given it back.
        """
        self.unfinished |= self.in_call
        self._space.clear()
        self.in_call = self.calls < self._max_calls
        if self.in_call:
            self._ids.add(id := id if id and id not in self._ids else self._new_id())
            call = ToolCallDelta(self.calls, id, _encodable(name), content_offset=self._length)
            self._calls.append((call, []))
            self.calls += 1

    def arguments(self, text: str) -> None:
        """Add to the current call's JSON."""
        if text and self.in_call:
            if not self._calls:
                self._calls.append((ToolCallDelta(self.calls - 1), []))
            self._calls[-1][1].append(text)

    def end_call(self) -> None:
        """The arguments are complete. A call that never gets here is unfinished."""
        self.in_call = False

    def drain(self, last: bool) -> Delta:
        if last:
            self.unfinished |= self.in_call
            self._content += [] if self.calls else self._space
        delta = Delta("".join(self._content), "".join(self._reasoning))
        for call, pieces in self._calls:
            call.arguments = _encodable("".join(pieces))
            delta.tool_calls.append(call)
        self._content, self._reasoning, self._calls, self._length = [], [], [], 0
        return delta


class ReplyReader:
    """Reads one reply, in pieces or whole."""

    def __init__(
        self, read: Callable[[Cursor, Reply], Reading[None]], reply: Reply, held: bool = False
    ) -> None:
        """`held` says that a grammar holds the calls to their schemas."""
        self._text, self._held = Cursor(), held
        self._reply = reply
        self._reading = self._read_all(read)

    @property
    def unfinished(self) -> bool:
        """Whether, after `finish`, a call was cut off or broke down."""
        return self._reply.unfinished

    @property
    def in_call(self) -> bool:
        """Whether the latest call's arguments are incomplete so far."""
        return self._reply.in_call

    def feed(self, text: str) -> Delta:
        return self._push(text, last=False)

    def finish(self, text: str = "") -> Delta:
        """Take the last text, and give up all that was held back."""
        return self._push(text, last=True)

    def finish_reason(self, reason: str) -> str:
        """The reason to report, given the engine's."""
        if reason == "stop" and self._held and self.unfinished:  # A stop string cut it short.
            return "length"
        called = reason == "stop" and self._reply.calls and not self.unfinished
        return "tool_calls" if called else reason

    def _push(self, text: str, last: bool) -> Delta:
        self._text.push(text, last)
        next(self._reading, None)
        return self._reply.drain(last)

    def _read_all(self, read: Callable[[Cursor, Reply], Reading[None]]) -> Reading[None]:
        yield from read(self._text, self._reply)
        yield from self._text.rest(self._reply.content)


def _encodable(text: str) -> str:
    """An escape can spell half a surrogate pair, which UTF-8 lacks. Leave it as an escape."""
    return text.encode(errors="backslashreplace").decode()
