"""The `http_*` metrics, under the names that dashboards for FastAPI servers read."""

import time
from collections.abc import Awaitable

from prometheus_client import CollectorRegistry, Counter, Histogram, Summary
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_UNCOUNTED = "/metrics", "/health", "/load", "/ping", "/version"  # And what begins with them.
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
# fmt: off
_SECONDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 3.5, 4, 4.5, 5, 7.5,
            10, 30, 60)
# fmt: on


class CountRequests:
    """A label is a route's pattern or "none", so that no client can add to their number."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._requests = Counter(
            "http_requests",
            "Requests answered.",
            ["method", "status", "handler"],
            registry=registry,
        )
        self._request_bytes, self._response_bytes = (
            Summary(f"http_{kind}_size_bytes", f"A {kind}'s body.", ["handler"], registry=registry)
            for kind in ("request", "response")
        )
        self._all_seconds = Histogram(
            "http_request_duration_highr_seconds",
            "From a request's headers to its response's end.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._seconds = Histogram(
            "http_request_duration_seconds",
            "The same, by route and in fewer buckets.",
            ["method", "handler"],
            buckets=(0.1, 0.5, 1),
            registry=registry,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began, status, received, sent = time.perf_counter(), 500, 0, 0

        async def counting_receive() -> Message:
            nonlocal received
            received += len((message := await receive()).get("body", b""))
            return message

        def counting_send(message: Message) -> Awaitable[None]:
            nonlocal status, sent
            status = message.get("status", status)
            sent += len(message.get("body", b""))
            return send(message)

        try:
            await self._app(scope, counting_receive, counting_send)
        finally:
            handler = getattr(scope.get("route"), "path", "none")
            if not handler.startswith(_UNCOUNTED):
                method = scope["method"] if scope["method"] in _METHODS else "other"
                self._requests.labels(method, f"{status // 100}xx", handler).inc()
                self._request_bytes.labels(handler).observe(received)
                self._response_bytes.labels(handler).observe(sent)
                self._all_seconds.observe(seconds := time.perf_counter() - began)
                self._seconds.labels(method, handler).observe(seconds)
