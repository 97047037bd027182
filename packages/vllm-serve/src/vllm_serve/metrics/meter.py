"""Follows requests through the engine, and tells the sinks."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

from vllm.api import AT_START, EngineStats, PreparedRequest, RequestOutput, combined
from vllm_serve.engine.wire import StepOutputs
from vllm_serve.metrics.stats import TRACE_HEADERS, FinishedRequest, StatsReport, StatsSink

logger = logging.getLogger("vllm.serve")


@dataclass(slots=True)
class _Progress:
    request: PreparedRequest
    trace_headers: Mapping[str, str] | None
    tokens: int = 0
    last_time: float = 0.0  # Of its latest token.
    reason: str | None = None
    replica: int = 0  # Known from its first token on.


class Meter:
    def __init__(self, replicas: int = 1) -> None:
        self.sinks: list[StatsSink] = []
        self.backlog = 0  # The prompt tokens of sequences that have no output yet.
        self._sequences: dict[int, _Progress] = {}
        self._stats = [AT_START] * replicas
        self._reports: dict[int, StatsReport] = {}  # Of the replicas that have news.
        self._started: list[_Progress] = []

    @property
    def sequences(self) -> int:
        """How many belong to unfinished requests."""
        return len(self._sequences)

    @property
    def stats(self) -> EngineStats:
        return combined(self._stats)

    def add(self, request: PreparedRequest) -> None:
        for sequence in request.engine_requests:
            self._sequences[sequence.id] = _Progress(request, TRACE_HEADERS.get())
            self.backlog += len(sequence.prompt)

    def step(self, step: StepOutputs) -> None:
        report, find, now = self._report(step.replica), self._sequences.get, step.time
        if computed := step.stats.computed_tokens - report.stats.computed_tokens:
            report.step_tokens.append(computed)
        report.stats = self._stats[step.replica] = step.stats
        previous: dict[float, int] = {}  # Most sequences had their last token at the same time.
        for output in step.outputs:
            if (progress := find(output.id)) is None:
                continue
            progress.tokens += (count := len(output.token_ids))
            report.generation_tokens += count
            if last := progress.last_time:
                previous[last] = previous.get(last, 0) + 1
            else:
                self.backlog -= len(progress.request.prompt_token_ids)
                progress.replica = step.replica
                if output.id == progress.request.engine_requests[0].id:
                    self._started.append(progress)
            progress.last_time = now
        report.inter_token_seconds += [(now - last, count) for last, count in previous.items()]

    def output(self, request: PreparedRequest, output: RequestOutput) -> None:
        for completion in output.outputs:
            if completion.finish_reason is not None:
                sequence = request.engine_requests[completion.index]
                self._sequences[sequence.id].reason = completion.finish_reason
        if output.finished:
            ended = [self._sequences.pop(sequence.id) for sequence in request.engine_requests]
            length = len(request.prompt_token_ids)
            self.backlog -= length * sum(not progress.last_time for progress in ended)
            finished = FinishedRequest(
                length,
                request.engine_requests[0].max_tokens,
                [progress.tokens for progress in ended],
                [progress.reason for progress in ended if progress.reason],
                request.metrics,
                request_id=request.request_id,
                params=request.params,
                cached_tokens=request.num_cached_tokens,
                trace_headers=ended[0].trace_headers,
                error=request.error,
            )
            self._report(ended[0].replica).finished.append(finished)

    def clear(self) -> None:
        """The engine has ended, and holds nothing."""
        self._sequences, self.backlog = {}, 0
        for replica, stats in enumerate(self._stats):
            idle = replace(stats, num_running=0, num_waiting=0, num_loading=0, cache_usage=0.0)
            self._report(replica).stats = self._stats[replica] = idle
        self.flush()

    def flush(self) -> None:
        while self._started:
            progress = self._started.pop()
            request, report = progress.request, self._report(progress.replica)
            report.prompt_tokens += len(request.prompt_token_ids)
            report.first_token_seconds.append(request.metrics.first_token_latency)
        reports, self._reports = self._reports, {}
        for sink in self.sinks.copy():
            try:
                for report in reports.values():
                    sink.record(report)
            except Exception:
                logger.exception("Going on without the statistics of %s.", type(sink).__name__)
                self.sinks.remove(sink)

    def _report(self, replica: int) -> StatsReport:
        if replica not in self._reports:
            self._reports[replica] = StatsReport(self._stats[replica], replica)
        return self._reports[replica]
