"""A chat's reply as a row of blocks, each opened, filled and closed by named events."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from vllm.api import CompletionOutput, RequestOutput, ToolCallDelta
from vllm_serve.dialects.openai.chat import ChatReply
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest
from vllm_serve.dialects.requests import Json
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


class BlockReply(ChatReply):
    """The blocks are the same whether the text comes whole or in pieces."""

    def __init__(self, service: Service, chat: ChatCompletionRequest, id: str | None) -> None:
        super().__init__(service, chat, id)
        self.model = service.resolve_model(chat.model)
        self.blocks: list[Block] = []
        self.events: list[Json] = []  # Not yet sent.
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
        """The last events of a stream that has failed."""

    def chunks(self, news: Mapping[int, RequestOutput]) -> list[Json]:
        super().chunks(news)
        return self.take_events()

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        self.chunks(outputs)
        return self.result()

    def take_events(self) -> list[Json]:
        events, self.events = self.events, []
        return events

    def counts(self) -> tuple[int, int]:
        """The prompt's tokens, and of those the cached ones if the server may tell."""
        usage = self._usage()
        details = usage.get("prompt_tokens_details", {})
        return usage["prompt_tokens"], details.get("cached_tokens", 0)

    def _choice(self, place: int, completion: CompletionOutput) -> None:
        delta, reason = self.read(completion)
        self.token_ids += completion.token_ids
        self._write("reasoning", delta.reasoning)
        written = 0
        for call in delta.tool_calls:
            self._write("text", delta.content[written : call.place])
            written = call.place
            if call.id is not None:
                self._open("call", call)
            self._write("call", call.arguments)
        self._write("text", delta.content[written:])
        if reason is not None:
            if not self.blocks:  # Clients read the first without looking.
                self._open("text")
            self.finish_reason, self.stop_reason = reason, completion.stop_reason
            self.closed(self.blocks[-1])

    def _open(self, kind: Kind, call: ToolCallDelta | None = None) -> None:
        if self.blocks:
            self.closed(self.blocks[-1])
        named = (call.id, call.name) if call else (None, None)
        self.blocks.append(Block(kind, len(self.blocks), *named))
        self.opened(self.blocks[-1])

    def _write(self, kind: Kind, piece: str) -> None:
        if piece:
            if not self.blocks or self.blocks[-1].kind != kind:
                self._open(kind)
            self.blocks[-1].pieces.append(piece)
            self.extended(self.blocks[-1], piece)


class NamedEvents(Answer):
    """Each event is named for its type, and no marker ends the stream."""

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))
            for chunk in chunks
        )

    def last_events(self, reply: BlockReply, error: Exception | None) -> bytes:  # type: ignore[override]
        return self.events(reply.closing() if error is None else reply.failure(as_api_error(error)))
