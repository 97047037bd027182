"""The FastAPI app: routes, error handlers and middleware."""

import inspect
import pkgutil
from collections.abc import Sequence
from itertools import chain
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from vllm.api import VERSION, EngineDeadError, VLLMValidationError, checks, load_hooks
from vllm_serve.errors import APIError, schema_error
from vllm_serve.hookspecs import ServerHooks
from vllm_serve.http import demo, routes
from vllm_serve.http.bodies import LimitBody, parse_off_loop
from vllm_serve.http.clashes import check_routes
from vllm_serve.http.guards import AddHeaders, RequireKey, SetRootPath
from vllm_serve.http.responses import error_response
from vllm_serve.metrics.http import CountRequests
from vllm_serve.metrics.prometheus import Prometheus
from vllm_serve.metrics.tracing import KeepTraceHeaders
from vllm_serve.options import ServerOptions
from vllm_serve.service import Service


def build_app(service: Service, options: ServerOptions) -> FastAPI:
    app = FastAPI(
        title="vLLM",
        version=VERSION,
        openapi_url=None if options.disable_fastapi_docs else "/openapi.json",
    )
    app.state.service = service
    app.state.prometheus = prometheus = Prometheus(service.engine, service.model_names[0])
    service.engine.meter.sinks.append(prometheus)
    built_in = (make(service, options) for make in (*routes.BUILT_IN, demo.generate_route))
    for router in chain(built_in, *load_hooks(ServerHooks).vllm_routes(service=service)):
        app.include_router(parse_off_loop(router))
    check_routes(app)
    for kind in APIError, VLLMValidationError, EngineDeadError, Exception:
        app.add_exception_handler(kind, _on_error)
    app.add_exception_handler(HTTPException, _on_http_error)  # type: ignore[arg-type]
    app.add_exception_handler(RequestValidationError, _on_bad_body)  # type: ignore[arg-type]

    # From the innermost to the outermost.
    app.add_middleware(LimitBody, options)
    if keys := options.api_keys:
        app.add_middleware(RequireKey, keys, service.public_paths)
    if options.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=options.allowed_methods,
            allow_headers=options.allowed_headers,
            allow_credentials=options.allow_credentials,
        )
    app.add_middleware(AddHeaders, options.enable_request_id_headers)
    app.add_middleware(CountRequests, prometheus.registry)
    if options.otlp_traces_endpoint:
        app.add_middleware(KeepTraceHeaders)
    for middleware in load_middleware(options.middleware):
        if inspect.isclass(middleware):
            app.add_middleware(middleware)  # type: ignore[arg-type]
        else:
            app.middleware("http")(middleware)
    if root := (options.root_path or "").strip("/"):
        app.add_middleware(SetRootPath, f"/{root}")
    return app


def load_middleware(names: Sequence[str]) -> list[Any]:
    found = []
    for name in names:
        try:
            found.append(pkgutil.resolve_name(name))
        except Exception as error:
            message = f"--middleware {name!r} failed to load: {type(error).__name__}: {error}"
            raise VLLMValidationError(message) from error
        if not (inspect.isclass(found[-1]) or inspect.iscoroutinefunction(found[-1])):
            checks.refuse("--middleware", name, "a class or an async function")
    return found


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


async def _on_http_error(request: Request, error: HTTPException) -> Response:
    message = str(error.detail)
    if isinstance(error.__cause__, ValueError):  # Such as bytes that aren't UTF-8.
        message = f"The body is not valid JSON: {error.__cause__}."
    response = error_response(APIError(error.status_code, message), request.scope)
    response.headers.update(error.headers or {})
    return response


async def _on_bad_body(request: Request, error: RequestValidationError) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        cause = f"{first['ctx']['error']} (character {first['loc'][-1]})"
        known = APIError(400, f"The body is not valid JSON: {cause}.", type="Bad Request")
    else:
        known = schema_error([{**each, "loc": each["loc"][1:]} for each in error.errors()])
    return error_response(known, request.scope)
