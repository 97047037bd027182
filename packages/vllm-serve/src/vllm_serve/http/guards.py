"""What stands before every route, a plugin's too. Plain ASGI, so that a stream pays little."""

import hashlib
import hmac
import uuid
from collections.abc import Awaitable, Collection
from email.utils import formatdate

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vllm_serve.errors import Unauthorized
from vllm_serve.http.responses import error_response, route_path


class SetRootPath:
    """Unlike uvicorn's setting, it serves paths that come with the prefix too."""

    def __init__(self, app: ASGIApp, root: str) -> None:
        self._app, self._root = app, root

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["root_path"] = self._root
        await self._app(scope, receive, send)


class RequireKey:
    """Denies every path but the public ones."""

    def __init__(self, app: ASGIApp, keys: Collection[str], public: Collection[str]) -> None:
        self._app, self._public = app, public
        self._digests = [hashlib.sha256(key.encode()).digest() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or route_path(scope) in self._public or self._has_key(scope):
            return await self._app(scope, receive, send)
        await error_response(Unauthorized(), scope)(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        headers = Headers(scope=scope)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
        given = [hashlib.sha256(key.encode("latin-1").strip()).digest() for key in keys]
        return sum(hmac.compare_digest(a, b) for a in given for b in self._digests) > 0


class AddHeaders:
    """Date, for which uvicorn would need a timer, and if asked X-Request-Id."""

    def __init__(self, app: ASGIApp, request_ids: bool) -> None:
        self._app, self._request_ids = app, request_ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        echoed = []
        if self._request_ids and scope["type"] == "http":
            given = dict(scope["headers"]).get(b"x-request-id")
            echoed.append((b"x-request-id", given or uuid.uuid4().hex.encode()))

        def with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                date = b"date", formatdate(usegmt=True).encode()
                message["headers"] = [*message.get("headers", ()), date, *echoed]
            return send(message)

        await self._app(scope, receive, with_headers)
