"""An HTTP connection, with limits on a request's headers and on the time taken to send it."""

import asyncio
from http import HTTPStatus
from typing import Any

import msgspec
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from vllm_serve.errors import APIError
from vllm_serve.options import ServerOptions

_LINGER_SECONDS = 5


class Connection(HttpToolsProtocol):
    """uvicorn's has neither limit, and its parser takes time quadratic in a header's length."""

    def __init__(self, options: ServerOptions, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._options = options
        self._timer: asyncio.TimerHandle | None = None  # It runs while it is the client's turn.
        self._head_bytes = 0  # Since the last end of headers, or the last piece of a body.
        self._in_body = False
        self._refusal: APIError | None = None  # After it, what arrives is dropped.

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._start_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._timer is None:
            self._start_timer()
        maximum, start = self._options.max_header_bytes, 0
        while start < len(data) and not (self._refusal or self.transport.is_closing()):
            piece = data[start : start + maximum - self._head_bytes]
            start, self._head_bytes = start + len(piece), self._head_bytes + len(piece)
            super().data_received(piece)
            if self._head_bytes >= maximum:
                problem = f"The request's first line and headers are over {maximum} bytes."
                self._refuse(431, f"{problem} Send less, or raise --max-header-bytes.")

    def handle_websocket_upgrade(self) -> None:
        self._stop_timer()
        super().handle_websocket_upgrade()

    def on_headers_complete(self) -> None:
        self._head_bytes, self._in_body = 0, True
        self._start_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._in_body = 0, False
        self._stop_timer()
        super().on_message_complete()
        if self.cycle is not None and self.cycle.response_complete:  # It was refused early.
            self._start_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self._refusal:
            self._send_refusal(self._refusal)
        elif self._head_bytes and not self._in_body:  # The next request has begun.
            self._start_timer()
        elif not self._in_body:  # uvicorn's timer for idle connections takes over.
            self._stop_timer()

    def _start_timer(self) -> None:
        self._stop_timer()
        options = self._options
        seconds = options.max_body_seconds if self._in_body else options.max_header_seconds
        self._timer = self.loop.call_later(seconds, self._time_out, seconds)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _time_out(self, seconds: int) -> None:
        if self._owes_earlier_response():  # The client may be waiting for it.
            self._start_timer()
        elif self._in_body or self._head_bytes:
            part, flag = ("body", "body") if self._in_body else ("headers", "header")
            problem = f"The request's {part} took over {seconds} s to arrive."
            self._refuse(408, f"{problem} Send it sooner, or raise --max-{flag}-seconds.")
        else:
            self.transport.close()

    def _owes_earlier_response(self) -> bool:
        if self._in_body:
            return bool(self.pipeline)
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, status: int, message: str) -> None:
        self._refusal = APIError(status, message)
        self._send_refusal(self._refusal)

    def _send_refusal(self, error: APIError) -> None:
        if self._owes_earlier_response() or self.transport.is_closing():
            return
        self._stop_timer()
        if self._in_body and self.cycle.response_started:  # It has its answer, such as a 401.
            return self.transport.close()
        if self._in_body:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        body = msgspec.json.encode(error.body())
        head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\nconnection: close\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self.transport.write(head.encode() + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        # To close with data unread would reset the connection, and the client would lose the reply.
        self._timer = self.loop.call_later(_LINGER_SECONDS, self.transport.abort)
