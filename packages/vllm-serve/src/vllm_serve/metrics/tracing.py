"""An OpenTelemetry span for each prompt, in the trace that its caller began."""

import os
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm.api import VERSION, checks
from vllm_serve.metrics.stats import TRACE_HEADERS, FinishedRequest, StatsReport

_PROTOCOL = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORT_SECONDS = 3  # Also the longest that a collector can delay the server's exit by, a batch.


class KeepTraceHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            TRACE_HEADERS.set(
                {x: headers[x] for x in ("traceparent", "tracestate") if x in headers}
            )
        await self._app(scope, receive, send)


def otlp_protocol() -> str:
    given = os.environ.get(_PROTOCOL) or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    return checks.choice(_PROTOCOL, given.strip(), ("grpc", "http/protobuf"))


class Tracer:
    """A stats sink. A span holds counts, settings and times, and none of a request's text."""

    def __init__(self, endpoint: str, model_name: str) -> None:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "vllm"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("vllm", VERSION)
        self._propagator, self._model_name = TraceContextTextMapPropagator(), model_name

    def record(self, report: StatsReport) -> None:
        from opentelemetry.trace import SpanKind, StatusCode

        for request in report.finished:
            times = request.metrics
            span = self._tracer.start_span(
                "llm_request",
                self._propagator.extract(request.trace_headers or {}),
                SpanKind.SERVER,
                start_time=int(times.arrival_time * 1e9),
            )
            if span.is_recording():
                span.set_attributes(self._attributes(request))
                if "error" in request.finish_reasons:
                    span.set_status(StatusCode.ERROR)
            span.end(int((times.finished_time or times.last_token_time) * 1e9))

    def close(self) -> None:
        self._provider.shutdown()

    def _attributes(self, request: FinishedRequest) -> dict[str, Any]:
        times, params = request.metrics, request.params
        values = {
            "request.id": request.request_id,
            "request.max_tokens": request.max_tokens,
            "request.n": params and params.n,
            "request.temperature": params and params.temperature,
            "request.top_p": params and params.top_p,
            "response.model": self._model_name,
            "response.finish_reasons": request.finish_reasons,
            "usage.prompt_tokens": request.prompt_tokens,
            "usage.completion_tokens": sum(request.generation_tokens),
            "usage.num_sequences": len(request.generation_tokens),
            "latency.e2e": (times.finished_time or times.last_token_time) - times.arrival_time,
        }
        if times.first_token_ts:
            values |= {
                "latency.time_in_queue": times.time_in_queue,
                "latency.time_to_first_token": times.first_token_latency,
                "latency.time_in_model_prefill": times.first_token_ts - times.scheduled_ts,
                "latency.time_in_model_decode": times.finished_ts - times.first_token_ts,
                "latency.time_in_model_inference": times.finished_ts - times.scheduled_ts,
            }
        return {f"gen_ai.{name}": value for name, value in values.items() if value is not None}


def _exporter(endpoint: str) -> Any:
    timeout = None if "OTEL_EXPORTER_OTLP_TRACES_TIMEOUT" in os.environ else _EXPORT_SECONDS
    if otlp_protocol() == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint, timeout=timeout)
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    plain = not endpoint.lower().startswith("https://")
    return over_grpc.OTLPSpanExporter(endpoint, insecure=plain, timeout=timeout)
