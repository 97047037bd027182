"""The engine's counters, under their Prometheus names."""

from dataclasses import dataclass

from vllm.types.messages import EngineStats


@dataclass
class Metric:
    name: str
    labels: dict[str, str]
    value: float


class Counter(Metric):
    """A count since the engine started."""


class Gauge(Metric):
    """A level now."""


@dataclass
class Vector(Metric):
    """Counts, of which `value` is the sum."""

    values: list[int]


def engine_metrics(stats: EngineStats, model: str) -> list[Metric]:
    rows: list[tuple[type[Metric], str, float]] = [
        (Gauge, "num_requests_running", stats.num_running),
        (Gauge, "num_requests_waiting", stats.num_waiting),
        (Gauge, "kv_cache_usage_perc", stats.cache_usage),
        (Counter, "prefix_cache_queries", stats.prefix_queries),
        (Counter, "prefix_cache_hits", stats.prefix_hits),
        (Counter, "num_preemptions", stats.preemptions),
    ]
    labels, by_position = {"model_name": model}, []
    if stats.drafts is not None:
        drafts, draft_tokens, accepted = stats.drafts
        counts = {"drafts": drafts, "draft_tokens": draft_tokens, "accepted_tokens": sum(accepted)}
        rows += [(Counter, f"spec_decode_num_{name}", count) for name, count in counts.items()]
        name = "vllm:spec_decode_num_accepted_tokens_per_pos"
        by_position.append(Vector(name, labels, sum(accepted), accepted))
    return [*(kind(f"vllm:{name}", labels, value) for kind, name, value in rows), *by_position]
