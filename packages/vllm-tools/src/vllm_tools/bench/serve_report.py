"""From requests' timings to the figures of `vllm bench serve`."""

from collections import Counter
from typing import Any

import numpy as np

from vllm.api import checks
from vllm_tools.bench.load import Timing

_LATENCIES = {
    "ttft": "Time to first token",
    "tpot": "Time per output token, after the first",
    "itl": "Inter-token latency, between events",
    "e2el": "End-to-end latency",
}
_TOTALS = {
    "completed": "Successful requests",
    "failed": "Failed requests",
    "duration": "Benchmark duration (s)",
    "total_input_tokens": "Total input tokens",
    "total_cached_tokens": "Of those, cached",
    "total_output_tokens": "Total generated tokens",
    "total_events": "Events that carried them",
    "request_throughput": "Request throughput (req/s)",
    "request_goodput": "Request goodput (req/s)",
    "output_throughput": "Output token throughput (tok/s)",
    "total_token_throughput": "Total token throughput (tok/s)",
}


class Summary:
    """Takes the flags' text, and so checks it before anything is sent."""

    def __init__(self, metrics: str, percentiles: str, goodput: list[str]) -> None:
        self._metrics = [
            checks.choice("--percentile-metrics", name.strip(), _LATENCIES)
            for name in metrics.split(",")
        ]
        self._percentiles = [
            _number("--metric-percentiles", x, 100) for x in percentiles.split(",")
        ]
        self._bounds = {
            checks.choice("--goodput", name, ("ttft", "tpot", "e2el")): _number(
                "--goodput", ms, 1e12
            )
            for name, _, ms in (pair.partition(":") for pair in goodput)
        }

    def of(self, timings: list[Timing], seconds: float) -> dict[str, Any]:
        good = [timing for timing in timings if not timing.error]
        latencies = [_milliseconds(timing) for timing in good]
        read = sum(timing.usage["prompt_tokens"] for timing in good)
        written = sum(timing.usage["completion_tokens"] for timing in good)
        details = [x for timing in good if (x := timing.usage.get("prompt_tokens_details"))]
        in_bounds = sum(
            all(x <= limit for name, limit in self._bounds.items() for x in each[name])
            for each in latencies
        )
        result: dict[str, Any] = {
            "completed": len(good),
            "failed": len(timings) - len(good),
            "duration": seconds,
            "total_input_tokens": read,
            "total_cached_tokens": sum(x["cached_tokens"] for x in details) if details else None,
            "total_output_tokens": written,
            "total_events": sum(len(timing.events) for timing in good),
            "request_throughput": len(good) / seconds,
            "request_goodput": in_bounds / seconds if self._bounds else None,
            "output_throughput": written / seconds,
            "total_token_throughput": (read + written) / seconds,
            "errors": dict(Counter(timing.error for timing in timings if timing.error)),
        }
        for name in self._metrics:
            if len(values := np.concatenate([[], *(each[name] for each in latencies)])):
                figures = {"mean": values.mean(), "median": np.median(values), "std": values.std()}
                figures |= {f"p{p:g}": np.percentile(values, p) for p in self._percentiles}
                result |= {f"{figure}_{name}_ms": float(x) for figure, x in figures.items()}
        return result


def table(result: dict[str, Any]) -> str:
    def row(label: str, value: float) -> str:
        return f"{label + ':':40} {value:{'d' if isinstance(value, int) else '.2f'}}"

    lines = [row(label, result[key]) for key, label in _TOTALS.items() if result[key] is not None]
    for name, title in _LATENCIES.items():
        keys = [key for key in result if key.endswith(f"_{name}_ms") and key[:3] != "std"]
        lines += [f"--- {title}"] if keys else []
        lines += [row(f"{k.split('_')[0].title()} {name.upper()} (ms)", result[k]) for k in keys]
    worst = Counter(result["errors"]).most_common(3)
    return "\n".join([*lines, *(f"{count} failed: {error}" for error, count in worst)])


def _milliseconds(timing: Timing) -> dict[str, Any]:
    events = 1000 * (np.array(timing.events) - timing.sent)
    later = timing.usage["completion_tokens"] - 1
    tpot = [(events[-1] - events[0]) / later] if later > 0 else []
    return {"ttft": events[:1], "tpot": tpot, "itl": np.diff(events), "e2el": events[-1:]}


def _number(flag: str, text: str, limit: float) -> float:
    try:
        value = float(text)
    except ValueError:
        checks.refuse(flag, text, "a number")
    return checks.number(flag, value, 0, limit)
