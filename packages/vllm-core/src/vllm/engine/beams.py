"""Beam search, with Transformers' rules for scoring and stopping.

The scheduler sees each beam as a request for one more token. A beam's likeliest child goes on in
its place. Its other children are new requests, which find its full blocks in the prefix cache.
"""

from __future__ import annotations

import heapq
import itertools
import uuid
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm.config import EngineConfig
from vllm.scheduler.scheduler import Scheduler
from vllm.types.adapters import Adapter
from vllm.types.messages import EngineOutput, EngineRequest, FirstOutput, Sampling, TokenLogprobs


@dataclass(slots=True)
class _Beam:
    """A node in the tree of outputs."""

    score: float = 0.0  # The sum of its tokens' logprobs.
    parent: _Beam | None = None
    last: TokenLogprobs | None = None
    id: int = 0  # Of the request that scores its next token.
    next_logprobs: TokenLogprobs | None = None  # That request's answer.

    def path(self) -> list[TokenLogprobs]:
        beam, path = self, []
        while beam.parent and beam.last:
            path.append(beam.last)
            beam = beam.parent
        return path[::-1]

    def tokens(self) -> list[int]:
        return [position.token_ids[0] for position in self.path()]


class _Hypothesis(NamedTuple):
    score: float  # With the length penalty.
    beam: _Beam
    reason: str


class _SearchState:
    def __init__(self, request: EngineRequest, adapter: Adapter | None, vocab_size: int) -> None:
        assert request.search is not None
        self.request, self.adapter, self.rules = request, adapter, request.search
        # Enough that a full set of beams goes on, even if each one's best tokens all stop it.
        self._candidates = self.rules.width * max(2, 1 + len(request.sampling.stop_token_ids))
        own = self.rules.width + len(request.sampling.stop_token_ids)
        self.top = min(max(own, request.sampling.logprobs or 0), vocab_size)
        self.beams = [_Beam()]
        self.results: list[_Hypothesis] = []
        self.length = 0
        self.first: FirstOutput | None = None
        self.order: tuple[int, ...] = ()

    def advance(self) -> None:
        """Once each beam has its logprobs, replace the beams by their best children, if any."""
        self.length += 1
        width, continuing = self.rules.width, []
        for rank, child in enumerate(self._children()):
            assert child.last
            stopped = child.last.token_ids[0] in self.request.sampling.stop_token_ids
            if not stopped and self.length < self.request.max_tokens:
                continuing.append(child)
            elif rank < width:
                score = child.score / self.length**self.rules.length_penalty
                self.results.append(_Hypothesis(score, child, "stop" if stopped else "length"))
        self.results = heapq.nlargest(width, self.results, key=lambda result: result.score)
        self.beams = (
            continuing[:width] if continuing and self._may_improve(continuing[0].score) else []
        )

    def _children(self) -> list[_Beam]:
        sampling = self.request.sampling
        banned = sampling.stop_token_ids if self.length <= sampling.min_tokens else ()
        choices = (
            (beam.score + beam.next_logprobs.logprobs[i], beam, beam.next_logprobs, i)
            for beam in self.beams
            if beam.next_logprobs
            for i in range(1, 1 + self.top)
            if beam.next_logprobs.token_ids[i] not in banned
        )
        best = heapq.nlargest(self._candidates, choices, key=lambda choice: choice[0])
        shown = slice(1, 1 + (sampling.logprobs or 0))
        children = []
        for score, parent, logprobs, i in best:
            chosen_then_top = (column[i : i + 1] + column[shown] for column in logprobs)
            children.append(_Beam(score, parent, TokenLogprobs._make(chosen_then_top)))
        return children

    def _may_improve(self, best: float) -> bool:
        rules = self.rules
        if len(self.results) < rules.width:
            return True
        if rules.early_stopping is True:
            return False
        use_max_length = rules.early_stopping == "never" and rules.length_penalty > 0
        length = self.request.max_tokens if use_max_length else self.length
        return best / length**rules.length_penalty > self.results[-1].score

    def outputs(self) -> list[EngineOutput]:
        if len(self.results) < len(self.rules.ids):
            error = ValueError("The vocabulary has too few tokens for a beam search this wide.")
            return [EngineOutput(self.request.id, [], "error", error=error)]
        return [
            EngineOutput(request_id, beam.tokens(), reason, beam.path(), self.first)
            for request_id, (_, beam, reason) in zip(self.rules.ids, self.results, strict=False)
        ]


class Beams:
    """An engine's searches. Their beams have negative ids, which no other request may have."""

    def __init__(self, scheduler: Scheduler, config: EngineConfig) -> None:
        self._scheduler, self._config = scheduler, config
        self._ids = itertools.count(-1, -1)
        self._searches: dict[int, _SearchState] = {}  # By the id of the first request.
        self.steps: dict[int, tuple[_SearchState, _Beam]] = {}  # The beams that the scheduler has.

    def add(self, request: EngineRequest, adapter: Adapter | None) -> None:
        assert request.search is not None
        if request.id != request.search.ids[0]:
            return
        if not self._config.cache_config.enable_prefix_caching:  # Only its own beams may share.
            request = replace(request, cache_salt=uuid.uuid4().hex)
        search = _SearchState(request, adapter, self._config.model_config.vocab_size)
        search.order = self._start(search, search.beams[0])
        self._searches[request.id] = search

    def abort(self, request_id: int) -> None:
        if (search := self._searches.pop(request_id, None)) is not None:
            for beam in search.beams:
                self._drop(beam)

    def take(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """A step's outputs, with those of beams replaced by the results of searches that end."""
        passed, updated, failed = [], {}, {}
        for output in outputs:
            if output.id not in self.steps:
                passed.append(output)
                continue
            search, beam = self.steps[output.id]
            if output.error is not None:
                failed[search.request.id] = output.error
                continue
            assert output.logprobs
            beam.next_logprobs, search.first = output.logprobs[0], search.first or output.first
            updated[search.request.id] = search
        for request_id, error in failed.items():
            updated.pop(request_id, None)
            self.abort(request_id)
            passed.append(EngineOutput(request_id, [], "error", error=error))
        for search in updated.values():
            if all(beam.next_logprobs for beam in search.beams):
                passed += self._advance(search)
                continue
            for beam in search.beams:  # The others may be waiting for these rows and blocks.
                if beam.next_logprobs:
                    self._drop(beam)
        return passed

    def _advance(self, search: _SearchState) -> list[EngineOutput]:
        parents = search.beams
        search.advance()
        for child in search.beams:
            assert child.parent and child.last
            if child.parent.id in self.steps:
                child.id, child.parent.id = child.parent.id, 0
                self.steps[child.id] = search, child
                self._scheduler.resume(child.id, child.last.token_ids[0])
            else:
                self._start(search, child)
        for parent in parents:
            parent.next_logprobs = None
            self._drop(parent)
        if search.beams:
            return []
        return self._searches.pop(search.request.id).outputs()

    def _start(self, search: _SearchState, beam: _Beam) -> tuple[int, ...]:
        request, beam.id = search.request, next(self._ids)
        scored = None if beam.parent else request.sampling.prompt_logprobs
        step = replace(
            request,
            id=beam.id,
            prompt=request.prompt + beam.tokens(),
            max_tokens=1,
            sampling=Sampling(logprobs=search.top, prompt_logprobs=scored),
        )
        order = self._scheduler.add(step, search.adapter, search.order)
        self.steps[beam.id] = search, beam
        return order

    def _drop(self, beam: _Beam) -> None:
        if self.steps.pop(beam.id, None):
            self._scheduler.abort(beam.id)
