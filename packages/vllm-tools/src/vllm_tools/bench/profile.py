"""Where the time of some steps goes."""

import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from vllm.api import LLMEngine, Profiler

_ROWS = 20


def record(engine: LLMEngine, skip: int, max_steps: int, trace: Path | None) -> dict[str, Any]:
    """Run `skip` steps of the engine's requests, and profile the next ones."""
    import torch

    def run(steps: int) -> int:
        first = engine.stats().steps
        while engine.stats().steps < first + steps and engine.has_unfinished_requests():
            engine.step()
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        return engine.stats().steps - first

    run(skip)
    profiler = Profiler()
    profiler.start()
    start = time.perf_counter()
    steps = run(max_steps)
    wall = (time.perf_counter() - start) * 1e6
    recording = profiler.stop()
    if trace is not None:
        trace.parent.mkdir(parents=True, exist_ok=True)
        recording.export_chrome_trace(str(trace))

    events = [event for event in recording.events() if not event.is_user_annotation]
    on_device = [event for event in events if event.device_type != torch.profiler.DeviceType.CPU]
    spent: dict[str, float] = defaultdict(float)
    calls: Counter[str] = Counter()
    events = sorted(on_device or events, key=lambda event: event.time_range.end)
    spans = [(event.time_range.start, event.time_range.end) for event in events]
    times = own_times(spans) if on_device else [event.self_cpu_time_total for event in events]
    for event, own in zip(events, times, strict=True):
        spent[event.name] += own
        calls[event.name] += 1
    return {
        "first_step": skip,
        "steps": steps,
        "wall_ms": wall / 1e3,
        "measured": "device kernels" if on_device else "PyTorch ops",
        "busy_share": _covered(spans) / wall,
        "kernels": [
            {"name": k, "ms": us / 1e3, "calls": calls[k]}
            for k, us in sorted(spent.items(), key=lambda item: -item[1])
        ],
    }


def table(result: dict[str, Any]) -> str:
    steps, wall = max(result["steps"], 1), result["wall_ms"]
    lines = [
        f"  {result['steps']} steps from step {result['first_step']}: {wall / steps:.3f} ms a step,"
        f" of which {result['busy_share']:.1%} is in {result['measured']}",
        f"  {'share':>6} {'ms/step':>8} {'calls/step':>10} {'us/call':>9}  name",
    ]
    for row in result["kernels"][:_ROWS]:
        ms, calls = row["ms"], row["calls"]
        lines.append(
            f"  {ms / wall:6.1%} {ms / steps:8.3f} {calls / steps:10.1f} {ms * 1e3 / calls:9.1f}  "
            f"{row['name']:.80}"
        )
    return "\n".join(lines)


def own_times(spans: list[tuple[float, float]]) -> list[float]:
    """For spans in order of their ends. A kernel that starts early waits for the one before it."""
    before = [-float("inf"), *(end for _, end in spans)]
    return [end - max(start, free) for (start, end), free in zip(spans, before, strict=False)]


def _covered(spans: list[tuple[float, float]]) -> float:
    """The length of their union: kernels may overlap, and ops nest."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
