"""What happened lately, for whoever keeps statistics."""

from dataclasses import dataclass, field
from typing import Protocol

from vllm.api import EngineStats, RequestMetrics


@dataclass(frozen=True, slots=True)
class FinishedRequest:
    prompt_tokens: int
    max_tokens: int
    generation_tokens: list[int]  # For each sequence.
    finish_reasons: list[str]  # Likewise.
    metrics: RequestMetrics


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
