"""Adds draft tokens to the steps that the scheduler plans, and accepts those that match."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress

from vllm.cache.manager import CacheManager
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.plugins.kinds import PROPOSERS
from vllm.scheduler.drafts import DraftPlanner
from vllm.scheduler.plan import Draft, StepPlan, StepResult
from vllm.scheduler.request import RequestState
from vllm.speculation.adaptive import AcceptanceRate, DraftCosts
from vllm.speculation.proposer import Proposer
from vllm.types.messages import DraftStats

MAX_DRAFT_TOKENS = 512  # In one step. It bounds the logits' memory.


@dataclass(slots=True)
class _DraftState:
    proposer: Proposer | None  # None for a draft model, which runs on the device.
    num_sent: int  # How many of the request's tokens the device has been sent.
    acceptance_rates: dict[int, AcceptanceRate] = field(default_factory=dict)  # By bucket.
    bucket: int = 0  # The confidence bucket of its latest draft.


class Speculator(DraftPlanner):
    def __init__(self, config: EngineConfig, layout: CacheLayout) -> None:
        assert config.speculative_config is not None
        self._config, self._rows = config.speculative_config, config.scheduler_config.max_num_seqs
        self._proposer_class = PROPOSERS.load(self._config.method)
        self._rope_length = layout.rope_original_length
        self._states: dict[int, _DraftState | None] = {}  # None if it gets no draft tokens.
        self._costs = DraftCosts()
        # By bucket: what a new request starts from.
        self._mean_rates: defaultdict[int, AcceptanceRate] = defaultdict(AcceptanceRate)
        self._in_flight, self._since = 0, 0.0  # Steps, and from when the oldest is timed.
        self._num_drafts = self._num_draft_tokens = 0
        self._accepted_per_position = [0] * self._config.num_speculative_tokens

    def exclude(self, request_id: int) -> None:
        self._states[request_id] = None

    def forget(self, request_id: int) -> None:
        self._states.pop(request_id, None)

    def stats(self) -> DraftStats:
        return DraftStats(
            self._num_drafts, self._num_draft_tokens, self._accepted_per_position.copy()
        )

    def add_drafts(
        self, plan: StepPlan, requests: Mapping[int, RequestState], cache: CacheManager, room: int
    ) -> None:
        if not self._in_flight:  # What the caller did since the last step is no part of this one.
            self._since = time.perf_counter()
        self._in_flight += 1
        config, batch_size = self._config, len(plan.ids)
        cost = self._costs.per_token(batch_size) if config.adaptive else -1
        if cost < 1 and batch_size < config.disable_by_batch_size:
            self._fill(plan, requests, cache, min(room, MAX_DRAFT_TOKENS), cost)
        if cache.states is not None:
            for index, request in enumerate(map(requests.__getitem__, plan.ids)):
                if request.rolled_back:
                    request.rolled_back = not plan.samples[index]
                    if index not in plan.drafts:  # A draft model must still learn its tokens.
                        self._add_draft(plan, index, request, [])

    def _fill(
        self,
        plan: StepPlan,
        requests: Mapping[int, RequestState],
        cache: CacheManager,
        room: int,
        cost: float,
    ) -> None:
        max_depth = min(self._config.num_speculative_tokens, max(1, room // len(plan.ids)))
        admitted = {admission.row for admission in plan.admissions}
        for index, request_id in enumerate(plan.ids):
            request, row, start = requests[request_id], plan.rows[index], plan.starts[index]
            decoding = plan.samples[index] and (plan.counts[index] == 1 or request.rolled_back)
            if not decoding or start < request.prompt_len:
                continue
            if not request.may_draft or row in admitted:
                continue
            end = request.computed
            max_tokens = min(max_depth, room, request.max_len - end - 1)
            if self._rope_length and not request.is_long:
                max_tokens = min(max_tokens, self._rope_length - end)
            if cache.states is not None:
                max_tokens = cache.states.draft_room(row, end, max_tokens)
            if max_tokens <= 0 or (state := self._state(request)) is None:
                continue
            draft_tokens = self._propose(request, state, end - 1, max_tokens, cost)
            allocation = request.allocation
            assert allocation is not None
            if end + len(draft_tokens) > allocation.capacity:
                cache.extend(allocation, start, end + len(draft_tokens), plan.new_blocks)
            if draft_tokens := draft_tokens[: allocation.capacity - end]:
                if cache.states is not None:
                    cache.states.keep_rollback(row, end - start)
                self._add_draft(plan, index, request, draft_tokens)
                room -= len(draft_tokens)

    def _state(self, request: RequestState) -> _DraftState | None:
        if request.id not in self._states:
            sampling = request.sampling  # These must see each token before the next is sampled.
            stepwise = sampling.logits_processors or sampling.bad_words or sampling.reasoning_budget
            if stepwise or request.is_beam:
                return None
            cls = self._proposer_class
            proposer = None if cls.runs_model else cls(self._config.options)
            self._states[request.id] = _DraftState(proposer, request.prompt_len)
        return self._states[request.id]

    def _propose(
        self, request: RequestState, state: _DraftState, start: int, max_tokens: int, cost: float
    ) -> list[int]:
        """The draft tokens that are worth their cost, to follow the token at `start`."""
        assert request.allocation is not None
        if (proposer := state.proposer) is None:
            # Placeholders for tokens that stay on the device, as in `Drafter.pending`.
            first = -1 - request.allocation.row
            draft_tokens = [first - self._rows * (1 + depth) for depth in range(max_tokens)]
        else:
            # If its last token is still on the device, the first proposal stands for that one.
            skip = start == len(request.tokens)
            proposed = proposer.propose(request.tokens, skip + max_tokens)
            draft_tokens = proposed[skip : skip + max_tokens]
            state.bucket = proposer.confidence_bucket
        if not draft_tokens:
            return []
        if (bucket := state.bucket) not in state.acceptance_rates:
            state.acceptance_rates[bucket] = AcceptanceRate(self._mean_rates[bucket].value)
        length = state.acceptance_rates[bucket].draft_length(cost, len(draft_tokens))
        return draft_tokens[:length]

    def _add_draft(
        self, plan: StepPlan, index: int, request: RequestState, draft_tokens: list[int]
    ) -> None:
        state, tokens = self._states[request.id], request.tokens
        assert state is not None
        # With async scheduling, its last token may still be on the device.
        own = tokens[plan.starts[index] : request.computed] or [-1 - plan.rows[index]]
        plan.drafts[index] = Draft(len(draft_tokens), state.num_sent, tokens[state.num_sent :])
        plan.input_ids[index] = own + draft_tokens
        plan.counts[index] += len(draft_tokens)
        state.num_sent = len(tokens)

    def accept(
        self,
        plan: StepPlan,
        result: StepResult,
        requests: Mapping[int, RequestState],
        cache: CacheManager,
        dropped: Collection[int],
    ) -> Sequence[int | None]:
        """Each sampled token counts, up to the first that differs from its draft token."""
        self._time_step(plan)
        if not plan.drafts:
            return plan.sampled_ids()
        owners: list[int | None] = []
        for index, request_id in compress(enumerate(plan.ids), plan.samples):
            draft_tokens = plan.draft_tokens(index, result.draft_tokens)
            num_accepted, first = 0, len(owners)
            for token in draft_tokens:
                if result.tokens[first + num_accepted] != token:
                    break
                num_accepted += 1
            owners += [request_id] * (1 + num_accepted)
            owners += [None] * (len(draft_tokens) - num_accepted)
            if draft_tokens and request_id in requests and request_id not in dropped:
                self._record_accepted(request_id, len(draft_tokens), num_accepted)
                _move_on(requests[request_id], cache, len(draft_tokens), num_accepted)
        return owners

    def _time_step(self, plan: StepPlan) -> None:
        self._in_flight -= 1
        before, self._since = self._since, time.perf_counter()
        num_draft = sum(draft.count for draft in plan.drafts.values())
        # Tokens that are computed again after a rollback are part of what draft tokens cost.
        others = sum(plan.counts) - sum(plan.counts[index] - 1 for index in plan.drafts)
        if others == len(plan.ids) and (num_draft or not plan.drafts) and not plan.admissions:
            self._costs.observe(len(plan.ids), num_draft, self._since - before)

    def _record_accepted(self, request_id: int, num_draft: int, num_accepted: int) -> None:
        state = self._states[request_id]
        assert state is not None
        rate, mean = state.acceptance_rates[state.bucket], self._mean_rates[state.bucket]
        rate.observe(num_draft, num_accepted)
        mean.value += (rate.value - mean.value) / 16
        self._num_drafts += 1
        self._num_draft_tokens += num_draft
        for position in range(num_accepted):
            self._accepted_per_position[position] += 1


def _move_on(request: RequestState, cache: CacheManager, num_draft: int, num_accepted: int) -> None:
    request.pending += num_accepted
    if cache.states is not None and request.allocation is not None:
        rejected = num_accepted < num_draft
        cache.states.settle(request.allocation.row, roll_back=rejected)
        request.rolled_back = rejected and num_accepted > 0
    if not request.rolled_back:
        request.computed += num_accepted
