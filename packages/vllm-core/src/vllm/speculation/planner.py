"""Adds guesses to the steps that the scheduler plans, and keeps those that prove right."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from vllm.cache.manager import CacheManager
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.engine.messages import DraftStats
from vllm.plugins.kinds import PROPOSERS
from vllm.scheduler.drafts import DraftPlanner
from vllm.scheduler.plan import Draft, StepPlan, StepResult
from vllm.scheduler.request import Request
from vllm.speculation.backoff import Chance, Prices
from vllm.speculation.proposer import Proposer

MOST_GUESSES = 512  # In one step. It bounds the logits' memory.


@dataclass(slots=True)
class _Guesser:
    proposer: Proposer | None  # None if a model on the device guesses.
    told: int  # How many of the request's tokens the device has been sent.
    chances: dict[int, Chance] = field(default_factory=dict)  # By grade.
    grade: int = 0  # Of its latest guesses.


class Speculator(DraftPlanner):
    def __init__(self, config: EngineConfig, layout: CacheLayout) -> None:
        assert config.speculative_config is not None
        self._config, self._rows = config.speculative_config, config.scheduler_config.max_num_seqs
        self._kind = PROPOSERS.load(self._config.method)
        self._rope_length = layout.rope_original_length
        self._guessers: dict[int, _Guesser | None] = {}  # None for a request that gets no guesses.
        self._prices = Prices()
        self._usual: defaultdict[int, Chance] = defaultdict(Chance)  # What a request starts from.
        self._in_flight, self._since = 0, 0.0  # Steps, and from when the oldest is timed.
        self._drafts = self._guesses = 0
        self._kept = [0] * self._config.num_speculative_tokens  # By position in the draft.

    def exclude(self, request_id: int) -> None:
        self._guessers[request_id] = None

    def forget(self, request_id: int) -> None:
        self._guessers.pop(request_id, None)

    def stats(self) -> DraftStats:
        return DraftStats(self._drafts, self._guesses, self._kept.copy())

    def add_drafts(
        self, plan: StepPlan, requests: Mapping[int, Request], cache: CacheManager, room: int
    ) -> None:
        if not self._in_flight:  # What the caller did since the last step is no part of this one.
            self._since = time.perf_counter()
        self._in_flight += 1
        config, load = self._config, len(plan.ids)
        price = self._prices.of(load) if config.adaptive else -1
        if price >= 1 or load >= config.disable_by_batch_size:
            return
        room = min(room, MOST_GUESSES)
        deepest = min(self._config.num_speculative_tokens, max(1, room // len(plan.ids)))
        admitted = {admission.row for admission in plan.admissions}
        for place, request_id in enumerate(plan.ids):
            request, start = requests[request_id], plan.starts[place]
            most = min(deepest, room, request.max_len - start - 2)
            if self._rope_length and not request.is_long:
                most = min(most, self._rope_length - start - 1)
            decoding = plan.samples[place] and plan.counts[place] == 1
            if most <= 0 or not decoding or start < request.prompt_len:
                continue
            if not request.may_draft or plan.rows[place] in admitted:
                continue
            guesser = self._guesser(request)
            if guesser and (guesses := self._guess(request, guesser, start, most, price)):
                room -= self._add_draft(plan, place, request, guesser, guesses, cache)

    def _guesser(self, request: Request) -> _Guesser | None:
        if request.id not in self._guessers:
            sampling = request.sampling  # These must see each token before the next is drawn.
            stepwise = sampling.logits_processors or sampling.bad_words or sampling.reasoning_budget
            if stepwise or request.is_beam:
                return None
            proposer = None if self._kind.runs_model else self._kind(self._config.options)
            self._guessers[request.id] = _Guesser(proposer, request.prompt_len)
        return self._guessers[request.id]

    def _guess(
        self, request: Request, guesser: _Guesser, start: int, most: int, price: float
    ) -> list[int]:
        """Those that are worth their price, to follow the token at `start`."""
        assert request.lease is not None
        if (proposer := guesser.proposer) is None:
            guesses = [-1 - request.lease.row - self._rows * (1 + depth) for depth in range(most)]
        else:
            unseen = start == len(request.tokens)
            guesses = proposer.guess(request.tokens, unseen + most)[unseen : unseen + most]
            guesser.grade = proposer.grade
        if not guesses:
            return []
        if (grade := guesser.grade) not in guesser.chances:
            guesser.chances[grade] = Chance(self._usual[grade].value)
        return guesses[: guesser.chances[grade].worthwhile(price, len(guesses))]

    def _add_draft(
        self,
        plan: StepPlan,
        place: int,
        request: Request,
        guesser: _Guesser,
        guesses: list[int],
        cache: CacheManager,
    ) -> int:
        lease, tokens, start = request.lease, request.tokens, plan.starts[place]
        assert lease is not None
        unseen = start == len(tokens)  # With overlap, its last token may still be on the device.
        if (end := start + 1 + len(guesses)) > lease.capacity:
            cache.extend(lease, start, end, plan.new_blocks)
        if count := len(guesses := guesses[: lease.capacity - start - 1]):
            plan.drafts[place] = Draft(count, guesser.told, tokens[guesser.told :])
            plan.given[place] = [-1 - lease.row if unseen else tokens[-1], *guesses]
            plan.counts[place] += count
            guesser.told = len(tokens)
        return count

    def accept(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Mapping[int, Request],
        dropped: Collection[int],
    ) -> Sequence[int | None]:
        """Each draw counts, up to the first that differs from the guess made for it."""
        self._time(plan)
        if not plan.drafts:
            return plan.sampled_ids()
        takers: list[int | None] = []
        for place, request_id in compress(enumerate(plan.ids), plan.samples):
            guesses = plan.guesses(place, result.guesses)
            kept, first = 0, len(takers)
            while kept < len(guesses) and result.tokens[first + kept] == guesses[kept]:
                kept += 1
            takers += [request_id] * (1 + kept) + [None] * (len(guesses) - kept)
            if guesses and request_id in requests and request_id not in dropped:
                self._keep(requests[request_id], len(guesses), kept)
        return takers

    def _time(self, plan: StepPlan) -> None:
        self._in_flight -= 1
        before, self._since = self._since, time.perf_counter()
        guesses = sum(draft.count for draft in plan.drafts.values())
        if sum(plan.counts) == len(plan.ids) + guesses and not plan.admissions:
            self._prices.observe(len(plan.ids), guesses, self._since - before)

    def _keep(self, request: Request, guessed: int, kept: int) -> None:
        request.computed += kept
        request.pending += kept
        guesser = self._guessers[request.id]
        assert guesser is not None
        chance, usual = guesser.chances[guesser.grade], self._usual[guesser.grade]
        chance.observe(guessed, kept)
        usual.value += (chance.value - usual.value) / 16
        self._drafts += 1
        self._guesses += guessed
        for position in range(kept):
            self._kept[position] += 1
