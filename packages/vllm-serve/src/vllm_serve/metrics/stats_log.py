"""A line in the log for each interval in which the engine worked."""

import asyncio
import logging
import time

from vllm.api import EngineStats, combined
from vllm_serve.metrics.stats import StatsReport

logger = logging.getLogger("vllm.serve")

_SECONDS = 10


class StatsLog:
    def __init__(self) -> None:
        self._waiting_in: asyncio.AbstractEventLoop | None = None
        self._stats: dict[int, EngineStats] = {}  # By replica.
        self._read = self._written = 0

    def record(self, report: StatsReport) -> None:
        if report.step_tokens and (loop := asyncio.get_running_loop()) is not self._waiting_in:
            self._waiting_in, self._since = loop, time.monotonic()
            loop.call_later(_SECONDS, self._log)
        self._read += report.prompt_tokens
        self._written += report.generation_tokens
        self._stats[report.engine] = report.stats

    def _log(self) -> None:
        self._waiting_in, seconds = None, time.monotonic() - self._since
        stats = combined(self._stats.values())
        _, draft_tokens, accepted = stats.drafts or (0, 0, [])
        logger.info(
            "Avg prompt throughput: %.1f tokens/s, Avg generation throughput: %.1f tokens/s, "
            "Running: %d reqs, Waiting: %d reqs, KV cache usage: %.1f%%, "
            "Prefix cache hit rate: %.1f%%%s",
            self._read / seconds,
            self._written / seconds,
            stats.num_running,
            stats.num_waiting,
            100 * stats.cache_usage,
            100 * stats.prefix_hits / max(stats.prefix_queries, 1),
            f", Draft acceptance rate: {sum(accepted) / draft_tokens:.1%}" if draft_tokens else "",
        )
        self._read = self._written = 0
