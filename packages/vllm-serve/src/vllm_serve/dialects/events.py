"""What a model writes in a conversation, as one stream of events for every dialect."""

from dataclasses import dataclass

from vllm.api import CompletionOutput, Delta, ReplyPlan, ToolCallDelta


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class TextDelta:
    text: str


@dataclass(slots=True)
class Finish:
    reason: str  # The engine's, or "tool_calls".
    stop_reason: int | str | None


ReplyEvent = ReasoningDelta | TextDelta | ToolCallDelta | Finish


class EventReader:
    """Reads a request's `n` completions, whole or in pieces. Each piece is to be read once."""

    def __init__(self, plan: ReplyPlan, n: int) -> None:
        self.is_plain = plan.is_plain  # Then all that the model writes is text.
        self._readers = [] if self.is_plain else [plan.reader() for _ in range(n)]

    def events(self, completion: CompletionOutput) -> list[ReplyEvent]:
        """In the order that the model wrote them. No text is empty."""
        delta, reason = self.delta(completion)
        events: list[ReplyEvent] = [ReasoningDelta(delta.reasoning)] if delta.reasoning else []
        written = 0
        for call in delta.tool_calls:
            if text := delta.content[written : call.content_offset]:
                events.append(TextDelta(text))
            events.append(call)
            written = call.content_offset
        if text := delta.content[written:]:
            events.append(TextDelta(text))
        if reason is not None:
            events.append(Finish(reason, completion.stop_reason))
        return events

    def delta(self, completion: CompletionOutput) -> tuple[Delta, str | None]:
        """The same, added up by kind, and the finish reason."""
        reason = completion.finish_reason
        if self.is_plain:
            return Delta(completion.text), reason
        reader = self._readers[completion.index]
        delta = (reader.finish if reason else reader.feed)(completion.text)
        return delta, reason and reader.finish_reason(reason)
