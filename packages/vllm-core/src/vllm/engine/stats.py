"""Adds up several engines' statistics."""

from collections.abc import Collection
from dataclasses import fields
from typing import Any

from vllm.types.messages import DraftStats, EngineStats

AT_START = EngineStats(
    num_running=0,
    num_waiting=0,
    cache_usage=0.0,
    prefix_queries=0,
    prefix_hits=0,
    preemptions=0,
    steps=0,
    computed_tokens=0,
)


def combined(replicas: Collection[EngineStats]) -> EngineStats:
    """Their counts added up, and the mean of their caches' usage."""
    if len(replicas) == 1:
        return next(iter(replicas))
    columns = {x.name: [getattr(each, x.name) for each in replicas] for x in fields(EngineStats)}
    adapters, drafts = (list(filter(None, columns.pop(name))) for name in ("adapters", "drafts"))
    counters = list(filter(None, columns.pop("connector")))
    totals: dict[str, Any] = {name: sum(column) for name, column in columns.items()}
    if counters:
        totals["connector"] = {name: sum(x[name] for x in counters) for name in counters[0]}
    totals["cache_usage"] /= len(replicas)
    if adapters:
        totals["adapters"] = tuple(sorted(set().union(*x)) for x in zip(*adapters, strict=True))
    if drafts:
        num_drafts, num_draft_tokens, accepted = zip(*drafts, strict=True)
        by_position = list(map(sum, zip(*accepted, strict=True)))
        totals["drafts"] = DraftStats(sum(num_drafts), sum(num_draft_tokens), by_position)
    return EngineStats(**totals)
