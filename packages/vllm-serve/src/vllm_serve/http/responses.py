"""Replies over HTTP: JSON, event streams, and stopping the work when the client leaves."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.reply import GenerationReply
from vllm_serve.errors import as_api_error
from vllm_serve.options import ServerOptions
from vllm_serve.service import Service

_encode = msgspec.json.Encoder().encode

_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold events back.
]
_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content)


def route_path(scope: Scope) -> str:
    """The path, without a proxy's prefix."""
    path, root = scope["path"], scope.get("root_path", "")
    return (path[len(root) :] or "/") if f"{path}/".startswith(f"{root}/") else path


def error_response(error: Exception, scope: Scope) -> Response:
    known = as_api_error(error)
    shape = scope["app"].state.service.error_bodies.get(route_path(scope))
    body = known.body() if shape is None else shape(known)
    return JsonResponse(body, known.status, _ERROR_HEADERS.get(known.status))


class Answer(Response):
    """Prepares and runs a request while it is being sent, so that a disconnect can cancel both.

    For another framing, override `stream_type`, `events` and `last_events`.
    """

    stream_type = b"text/event-stream; charset=utf-8"

    def __init__(self, service: Service, prepare: Callable[[], Awaitable[Any]]) -> None:
        super().__init__()
        self._service, self._prepare, self._keep_alive = service, prepare, 0.0
        if isinstance(service.options, ServerOptions) and self.stream_type == Answer.stream_type:
            self._keep_alive = service.options.sse_keep_alive_interval
        self._start: asyncio.Future[None] | None = None  # Sending a stream's headers.
        self._last_event = 0.0

    def events(self, chunks: list[Json]) -> bytes:
        return b"".join([b"data: %b\n\n" % _encode(chunk) for chunk in chunks])

    def last_events(self, reply: GenerationReply, error: Exception | None) -> bytes:
        chunks = reply.closing() if error is None else [{"error": _error_fields(error)}]
        return self.events(chunks) + b"data: [DONE]\n\n"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._work(scope, send))
        watch = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait([work, watch], return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            abandoned = work.cancel()
        if self._start is not None:
            await self._start
        elif response := Response(status_code=499) if abandoned else work.result():
            await response(scope, receive, send)

    async def _work(self, scope: Scope, send: Send) -> Response | None:
        """Returns what is to be sent, unless that was a stream."""
        try:
            reply = await self._prepare()
            if not reply.stream:
                return JsonResponse(await self._service.whole(reply))
            await self._stream(reply, send)
        except Exception as error:
            if self._start is None:
                return error_response(error, scope)
            await send(_body(self.last_events(reply, error), more=False))
        return None

    async def _stream(self, reply: GenerationReply, send: Send) -> None:
        async with self._service.submit(reply) as generation:
            await self._open_stream(send)
            await send(_body(self.events(reply.opening())))
            filler = asyncio.ensure_future(self._fill_silence(send)) if self._keep_alive else None
            try:
                async for updates in generation:
                    if chunks := reply.chunks(updates):
                        await send(_body(self.events(chunks)))
                        if filler is not None:
                            self._last_event = time.monotonic()
            finally:
                if filler is not None:
                    filler.cancel()
        await send(_body(self.last_events(reply, None), more=False))

    async def _open_stream(self, send: Send) -> None:
        headers = [(b"content-type", self.stream_type), *_STREAM_HEADERS]
        start = {"type": "http.response.start", "status": 200, "headers": headers}
        self._start = asyncio.ensure_future(send(start))
        await asyncio.shield(self._start)  # Middleware insists on exactly one.

    async def _fill_silence(self, send: Send) -> None:
        self._last_event = time.monotonic()
        while True:
            await asyncio.sleep(self._last_event + self._keep_alive - time.monotonic())
            if time.monotonic() >= self._last_event + self._keep_alive:
                self._last_event = time.monotonic()
                await send(_body(b": keep-alive\n\n"))


def _body(data: bytes, more: bool = True) -> Json:
    return {"type": "http.response.body", "body": data, "more_body": more}


def _error_fields(error: Exception) -> Json:
    return as_api_error(error).body()["error"]


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
