"""Reading and parsing a request's body. A large one is worked on beside the event loop."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm.api import sliced_json
from vllm_serve import limits
from vllm_serve.errors import APIError
from vllm_serve.http.responses import error_response
from vllm_serve.options import ServiceOptions

_THREADS = "vllm.body_threads"  # In a request's scope.


class LimitBody:
    """Reads a request's body, and passes it on only if it is within the limits."""

    def __init__(self, app: ASGIApp, options: ServiceOptions) -> None:
        self._app, self._options = app, options
        # Few, since each competes with the loop for the GIL; and not those that small requests use.
        self._threads = ThreadPoolExecutor(2, "large-body")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        scope[_THREADS] = self._threads
        try:
            waiting = [await self._read(scope, receive)]
        except APIError as error:
            return await error_response(error, scope)(scope, receive, send)

        async def replay() -> Message:
            return waiting.pop() if waiting else await receive()

        await self._app(scope, replay, send)

    async def _read(self, scope: Scope, receive: Receive) -> Message:
        headers = Headers(scope=scope)
        limits.check_size(int(headers.get("content-length", 0)), self._options)
        parts, size, more = [], 0, True
        while more:
            if (message := await receive())["type"] != "http.request":
                return message
            parts.append(message.get("body", b""))
            size, more = size + len(parts[-1]), message.get("more_body", False)
            limits.check_size(size, self._options)
        body = await _run(scope, size, b"".join, parts)
        if "json" in headers.get("content-type", "json").lower():
            await _run(scope, size, limits.check_json, body, self._options)
        return {"type": "http.request", "body": body, "more_body": False}


def parse_off_loop(router: APIRouter) -> APIRouter:
    """Have the router's routes do so, but for any that has a class of its own."""
    for route in router.routes:
        if type(route) is APIRoute:
            route.__class__ = _Route  # FastAPI has no setting for routes that exist.
    return router


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            return await handle(_Request(request.scope, request.receive))

        return handler


class _Request(Request):
    async def json(self) -> Any:
        body = await self.body()
        return await _run(self.scope, len(body), sliced_json.loads, body)


async def _run(scope: Scope, size: int, work: Callable[..., Any], *args: Any) -> Any:
    if size <= sliced_json.SLICE:
        return work(*args)
    return await asyncio.get_running_loop().run_in_executor(scope[_THREADS], work, *args)
