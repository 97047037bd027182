"""What happened lately, for whoever keeps statistics."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from vllm.api import EngineStats, RequestMetrics, SamplingParams

# Those of the HTTP request that is being answered.
TRACE_HEADERS: ContextVar[Mapping[str, str] | None] = ContextVar("trace_headers", default=None)


@dataclass(frozen=True, slots=True)
class FinishedRequest:
    prompt_tokens: int
    max_tokens: int
    generation_tokens: list[int]  # For each sequence.
    finish_reasons: list[str]  # Likewise.
    metrics: RequestMetrics
    request_id: str = ""
    params: SamplingParams | None = None
    cached_tokens: int = 0
    trace_headers: Mapping[str, str] | None = None
    error: Exception | None = None


@dataclass(slots=True)
class StatsReport:
    """All but `stats` cover the time since the last report."""

    stats: EngineStats
    engine: int = 0  # Which replica.
    prompt_tokens: int = 0
    generation_tokens: int = 0
    step_tokens: list[int] = field(default_factory=list)  # Computed by each step.
    first_token_seconds: list[float] = field(default_factory=list)
    inter_token_seconds: list[tuple[float, int]] = field(default_factory=list)  # And how often.
    finished: list[FinishedRequest] = field(default_factory=list)


class StatsSink(Protocol):
    def record(self, report: StatsReport) -> None:
        """Called on the event loop, about once a step, and never while the engine is idle."""
