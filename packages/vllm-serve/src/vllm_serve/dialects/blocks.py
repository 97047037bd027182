"""A reply as a row of content blocks, each opened, filled and closed by named events."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from vllm.api import CompletionOutput, Conversation, RequestOutput, ToolCallDelta
from vllm_serve.dialects.events import Finish, ReasoningDelta, TextDelta
from vllm_serve.dialects.fields import Json, SamplingFields, Settings
from vllm_serve.dialects.reply import GenerationReply
from vllm_serve.errors import APIError, as_api_error
from vllm_serve.http.responses import Answer
from vllm_serve.service import Service

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(GenerationReply):
    """The blocks are the same whether the text comes whole or in pieces."""

    def __init__(
        self,
        service: Service,
        body: SamplingFields,
        request_id: str,
        conversation: Conversation,
        settings: Settings,
    ) -> None:
        super().__init__(service, body, request_id)
        self._reader = self._prepare_conversation(conversation, settings)
        self.blocks: list[Block] = []
        self.unsent: list[Json] = []
        self.token_ids: list[int] = []
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    @abstractmethod
    def opened(self, block: Block) -> None: ...

    @abstractmethod
    def extended(self, block: Block, piece: str) -> None: ...

    @abstractmethod
    def closed(self, block: Block) -> None:
        """`finish_reason` is set only for the last block."""

    @abstractmethod
    def result(self) -> Json:
        """The whole reply, once every block is closed."""

    @abstractmethod
    def failure(self, error: APIError) -> list[Json]:
        """The last chunks of a stream that has failed."""

    def chunks(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        for _, completion in self._completions(updates):
            self._take(completion)
        return self.take_unsent()

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        self.chunks(outputs)
        return self.result()

    def take_unsent(self) -> list[Json]:
        chunks, self.unsent = self.unsent, []
        return chunks

    def counts(self) -> tuple[int, int]:
        """The prompt's tokens, and of those the cached ones if the server may tell."""
        return self._prompt_tokens, self._reported_cached_tokens() or 0

    def _take(self, completion: CompletionOutput) -> None:
        self.token_ids += completion.token_ids
        for event in self._reader.events(completion):
            match event:
                case TextDelta():
                    self._write("text", event.text)
                case ReasoningDelta():
                    self._write("reasoning", event.text)
                case ToolCallDelta():
                    if event.id is not None:
                        self._open("call", event.id, event.name)
                    if event.arguments:
                        self._write("call", event.arguments)
                case Finish():
                    if not self.blocks:  # Clients read the first without looking.
                        self._open("text")
                    self.finish_reason, self.stop_reason = event.reason, event.stop_reason
                    self.closed(self.blocks[-1])

    def _open(self, kind: Kind, call_id: str | None = None, name: str | None = None) -> None:
        if self.blocks:
            self.closed(self.blocks[-1])
        self.blocks.append(Block(kind, len(self.blocks), call_id, name))
        self.opened(self.blocks[-1])

    def _write(self, kind: Kind, piece: str) -> None:
        if not self.blocks or self.blocks[-1].kind != kind:
            self._open(kind)
        self.blocks[-1].pieces.append(piece)
        self.extended(self.blocks[-1], piece)


class NamedEvents(Answer):
    """Each server-sent event is named for its type, and no marker ends the stream."""

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))
            for chunk in chunks
        )

    def last_events(self, reply: BlockReply, error: Exception | None) -> bytes:  # type: ignore[override]
        return self.events(reply.closing() if error is None else reply.failure(as_api_error(error)))
