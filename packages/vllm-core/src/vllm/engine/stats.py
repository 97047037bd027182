"""Adds up several engines' statistics."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from vllm.engine.messages import DraftStats, EngineStats

AT_START = EngineStats(0, 0, 0.0, 0, 0, 0, 0, 0)


def combined(replicas: Collection[EngineStats]) -> EngineStats:
    """Their counts added up, and the mean of their caches' usage."""
    if len(replicas) == 1:
        return next(iter(replicas))
    columns = {x.name: [getattr(each, x.name) for each in replicas] for x in fields(EngineStats)}
    adapters, drafts = (list(filter(None, columns.pop(name))) for name in ("adapters", "drafts"))
    totals: dict[str, Any] = {name: sum(column) for name, column in columns.items()}
    totals["cache_usage"] /= len(replicas)
    if adapters:
        totals["adapters"] = tuple(sorted(set().union(*x)) for x in zip(*adapters, strict=True))
    if drafts:
        counts, guesses, kept = zip(*drafts, strict=True)
        by_position = list(map(sum, zip(*kept, strict=True)))
        totals["drafts"] = DraftStats(sum(counts), sum(guesses), by_position)
    return EngineStats(**totals)
