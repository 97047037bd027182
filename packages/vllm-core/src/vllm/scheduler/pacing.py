"""Limits prefill beside streamed decodes, to keep their inter-token latency low."""

import sys

from vllm.scheduler.request import RequestState

_BACKLOG_STEPS = 8  # A backlog of prompts is worked off at this share a step, or faster.
_TILE = 128  # A step that grows does so by this many tokens, as CUDA graphs and GEMM tiles do.
_UNBOUNDED = sys.maxsize


class Pacer:
    """While a streamed request decodes, bounds each step at `step_tokens`, unless that is 0.

    The bound gives way to a backlog, so that it never caps the rate at which prompts are served.
    """

    def __init__(self, step_tokens: int) -> None:
        self.limit = _UNBOUNDED  # On all tokens of the step being planned.
        self.room = _UNBOUNDED  # What prefill may still take of them.
        self._step_tokens = step_tokens
        self._queued_tokens = 0
        self._streams = 0  # Running requests that are streamed.
        self._prefilling: list[RequestState] = []
        self._decoding = self._backlog = 0  # As the step began.

    def enqueued(self, request: RequestState) -> None:
        self._queued_tokens += request.prompt_len

    def dequeued(self, request: RequestState) -> None:
        self._queued_tokens -= request.prompt_len

    def admitted(self, request: RequestState) -> None:
        self._streams += request.streamed
        self._prefilling.append(request)
        if self.limit != _UNBOUNDED and request.computed:  # A cached prefix was no backlog.
            self._backlog -= min(request.computed, request.prompt_len)
            before, self.limit = self.limit, self._limit()
            self.room = max(1, self.room - (before - self.limit))

    def evicted(self, request: RequestState) -> None:
        self._streams -= request.streamed

    def begin_step(self, running: int) -> None:
        self.limit = self.room = _UNBOUNDED
        prefilling = self._prefilling
        if prefilling:
            prefilling[:] = [
                x for x in prefilling if x.allocation and x.computed < len(x.tokens) - 1
            ]
        if not (self._step_tokens and self._streams and (prefilling or self._queued_tokens)):
            return
        if self._streams > sum(x.streamed for x in prefilling):
            self._decoding = running - len(prefilling)
            self._backlog = self._queued_tokens + sum(
                len(x.tokens) - x.computed for x in prefilling
            )
            self.limit = self._limit()
            self.room = self.limit - self._decoding

    def _limit(self) -> int:
        wanted = self._decoding + max(self._backlog // _BACKLOG_STEPS, -(-self._step_tokens // 2))
        return self._step_tokens if wanted <= self._step_tokens else -(-wanted // _TILE) * _TILE
