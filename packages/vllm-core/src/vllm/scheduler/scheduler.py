"""Decides what each step computes."""

import itertools
import math
import os
import time
from bisect import insort
from collections.abc import Collection, Sequence
from functools import partial
from operator import attrgetter

from vllm.cache.manager import CacheManager
from vllm.cache.spec import CacheLayout
from vllm.config import SchedulerConfig
from vllm.exceptions import NumericalError
from vllm.scheduler.adapter_queue import AdapterQueue
from vllm.scheduler.drafts import DraftPlanner
from vllm.scheduler.events import CacheEvents
from vllm.scheduler.pacing import Pacer
from vllm.scheduler.plan import Admission, StepPlan, StepResult
from vllm.scheduler.policy import POLICIES, WaitingQueue
from vllm.scheduler.request import RequestState
from vllm.scheduler.rope import RopeTurns
from vllm.scheduler.transfers import TransferPlanner
from vllm.types.adapters import Adapter
from vllm.types.encoder_input import atomic_input_at
from vllm.types.messages import EngineOutput, EngineRequest, EngineStats


class Scheduler:
    """Continuous batching, with chunked prefill and preemption by recomputation.

    There is no prefill or decode phase: each step moves `computed` toward the last token.

    With one stage, a plan may be made while the one before it is still uncommitted, unless that
    has draft tokens: where its requests go on from isn't known until then.

    In a pipeline, any number may be uncommitted. The last stage samples a token and the first one
    reads it, so a request is skipped until its token is committed, and the running ones are spread
    over as many steps as there are stages.
    """

    def __init__(
        self,
        config: SchedulerConfig,
        layout: CacheLayout,
        prefix_caching: bool,
        adapter_slots: int = 0,
        stages: int = 1,
        drafts: DraftPlanner | None = None,
    ) -> None:
        self._layout, self._stages, self._drafts = layout, stages, drafts
        self._budget = config.step_tokens(layout.max_model_len)
        self._chunking = config.enable_chunked_prefill
        self._pacer = Pacer(config.streaming_step_tokens if self._chunking else 0)
        self._order = POLICIES[config.policy]
        self._arrivals = itertools.count()
        self._cache = CacheManager(layout, prefix_caching)
        self._rope = RopeTurns(layout.rope_original_length) if layout.rope_original_length else None
        self._requests: dict[int, RequestState] = {}
        self._adapters = AdapterQueue(adapter_slots)
        self._waiting = self._adapters if adapter_slots else WaitingQueue()
        self._running: list[RequestState] = []  # By their order.
        self._free_rows = list(reversed(range(layout.rows or config.max_num_seqs)))
        # Request ids. Their last token is not the one that their row sampled on the device.
        self._needs_input_ids: set[int] = set()
        self._retrying: set[int] = set()  # After non-finite logits. Tokens in flight are dropped.
        self._rewound: set[int] = set()  # Their rows have counted a sample that was dropped.
        self._prefix_queries = self._prefix_hits = self._preemptions = 0
        self._steps = self._computed_tokens = self._external_hits = 0
        self.transfers: TransferPlanner | None = None
        self.events: CacheEvents | None = None
        self.exported: list[EngineOutput] = []  # First and last outputs, for another to decode.

    def record_events(self) -> None:
        """Before the first request, and before `connect`."""
        self.events = events = CacheEvents(self._layout)
        self._cache.on_cache = events.cached
        for group in range(len(self._layout.groups)):
            self._cache.pools[group].on_evict = partial(events.evicted, group)

    def connect(self, ranks: int) -> TransferPlanner:
        """Use a cache connector, of which each rank has one."""
        self.transfers = TransferPlanner(self._cache, ranks, self.events, self._blocks_arrived)
        return self.transfers

    def add(
        self, request: EngineRequest, adapter: Adapter | None = None, beside: tuple[int, ...] = ()
    ) -> tuple[int, ...]:
        """Returns its order. A later request that is added `beside` that is served right after."""
        if request.id in self._requests:
            raise ValueError(f"The id {request.id} belongs to an unfinished request.")
        if not 0 < len(request.prompt) <= self._layout.max_model_len:
            raise ValueError(
                f"A prompt must have 1 to {self._layout.max_model_len} tokens, "
                f"not {len(request.prompt)}."
            )
        arrival = next(self._arrivals)
        order = (*beside, arrival) if beside else self._order(request, arrival)
        self._requests[request.id] = queued = RequestState(request, order, self._layout, adapter)
        if self.events is not None:
            self.events.watch(queued)
        self._enqueue(queued)
        return order

    def resume(self, request_id: int, token: int) -> None:
        """Have a beam, which `commit` keeps at its end, go on from `token` instead of its last."""
        request = self._requests[request_id]
        request.tokens[-1] = token
        request.max_len += 1
        self._needs_input_ids.add(request_id)
        if request.allocation is not None:
            self._cache.cache_blocks(request.allocation, request.computed)

    def hold(self, request_id: int) -> None:
        """Leave a request out of every plan until `release`. It can still be preempted."""
        request = self._requests[request_id]
        if request.allocation is None:
            self._dequeue(request)
        request.held = True

    def release(self, request_id: int, may_draft: bool = True) -> None:
        request = self._requests[request_id]
        request.held, request.may_draft = False, may_draft
        if request.allocation is None:
            self._enqueue(request)

    def abort(self, request_id: int) -> None:
        if (request := self._requests.pop(request_id, None)) is None:
            return
        self._needs_input_ids.discard(request_id)
        self._retrying.discard(request_id)
        if self._drafts is not None:
            self._drafts.forget(request_id)
        if request.allocation is None:
            self._dequeue(request)
        else:
            self._free(request)
        if self.events is not None:
            self.events.unwatch(request)

    def has_requests(self) -> bool:
        return bool(self._requests)

    def schedule(self) -> StepPlan | None:
        plan = StepPlan(
            admissions=[],
            new_blocks=[[] for _ in self._layout.groups],
            ids=[],
            rows=[],
            starts=[],
            counts=[],
            samples=[],
            state_moves=[],
        )
        budget, preemptions = self._budget, self._preemptions
        if self._rope is not None:
            self._rope.begin_step()
            for request in list(filter(self._rope.outgrown, self._running)):
                self._free(request)
                self._enqueue(request)
        self._pacer.begin_step(len(self._running))
        pipelined = self._stages > 1
        for request in self._running:  # Preemption shortens the list from its far end.
            length = len(request.tokens) + request.pending
            if length >= request.max_len or request.held:  # At `max_len`, its last is on the way.
                continue
            if pipelined and (
                request.pending or len(plan.ids) * self._stages >= len(self._running)
            ):
                continue
            if length - request.computed == 1 or request.rolled_back:  # Decode.
                budget -= self._schedule_tokens(request, length, budget, plan)
            elif self._pacer.room:
                budget -= self._prefill(request, budget, plan)
            if not budget:
                break
        if self.transfers is not None and self.transfers.starved:
            self.transfers.starved, preemptions = False, -1  # Admit none, as after a preemption.
        while budget and self._waiting and self._free_rows and preemptions == self._preemptions:
            if (first := self._waiting.first() if self._pacer.room else None) is None:
                break
            if not self._admit(first, budget, plan):
                if not first.loading:
                    break
                self._waiting.remove(first)
                self._pacer.dequeued(first)
                continue
            if not (count := self._prefill(first, budget, plan)):
                break  # It must wait for its turn, and then it has the whole budget.
            budget -= count
        if not plan.ids:
            return None
        if self._rewound:
            self._readmit(plan)
        if self._needs_input_ids or pipelined:
            self._send_input_ids(plan)
        tokens = self._budget - budget
        if self._drafts is not None:
            room = min(self._budget, self._pacer.limit) - tokens
            self._drafts.add_drafts(plan, self._requests, self._cache, room)
            tokens = sum(plan.counts)
        self._cache.finish_step(plan.state_moves)
        self._steps += 1
        self._computed_tokens += tokens
        return plan

    def commit(
        self, plan: StepPlan, result: StepResult, dropped: Collection[int] = ()
    ) -> list[EngineOutput]:
        """Take in a step's tokens. Those of requests that have ended since are dropped.

        So are those of `dropped`, which have been held since the plan was made. They resample.
        """
        requests, outputs = self._requests, []
        for rewound in filter(None, map(requests.get, dropped)):
            self._rewind(rewound)
        for index, scores in result.prompt_logprobs.items():
            scored = requests.get(plan.ids[index])
            if scored is not None and scored.prompt_logprobs is not None:
                scored.prompt_logprobs[plan.starts[index] :] = scores
                if any(math.isnan(each.logprobs[0]) for each in scores):
                    self._discard_blocks(scored)
                    self.abort(scored.id)
                    outputs.append(EngineOutput(scored.id, [], "error", error=NumericalError()))
        owners = self._sample_owners(plan, result, dropped)
        if result.errors or self._retrying:
            owners = self._retry_non_finite(owners, result)
        for index, request_id in enumerate(owners):
            if request_id is None or (request := requests.get(request_id)) is None:
                continue
            token, tokens = result.tokens[index], request.tokens
            output = EngineOutput(request_id, [token])
            outputs.append(output)
            if len(tokens) == request.prompt_len:
                request.describe_prompt(output, result.pooled[index] if result.pooled else None)
                if request.exports:
                    self.exported.append(output)
            tokens.append(token)
            request.pending -= 1
            if index in result.logprobs:
                output.logprobs = [result.logprobs[index]]
            if index in result.errors:
                output.token_ids, output.logprobs = [], None
                output.finish_reason, output.error = "error", result.errors[index]
            elif token in request.sampling.stop_token_ids:
                output.finish_reason = "stop"
            elif len(tokens) >= request.max_len:
                output.finish_reason = "length"
            else:
                continue
            if request.exports and output.first is None:
                self.exported.append(output)
            if not request.is_beam:
                self.abort(request_id)
        return outputs

    def stats(self) -> EngineStats:
        loading = self.transfers.num_waiting if self.transfers else 0
        return EngineStats(
            num_running=len(self._running),
            num_waiting=len(self._waiting) + loading,
            cache_usage=self._cache.usage(),
            prefix_queries=self._prefix_queries,
            prefix_hits=self._prefix_hits,
            preemptions=self._preemptions,
            steps=self._steps,
            computed_tokens=self._computed_tokens,
            adapters=self._adapters.names() if self._waiting is self._adapters else None,
            drafts=self._drafts.stats() if self._drafts else None,
            num_loading=loading,
            external_hits=self._external_hits,
            connector=self.transfers.counters() if self.transfers else None,
        )

    def reset_prefix_cache(self) -> bool:
        if not self._running:
            self.drop_prefixes(preempt=False)
        return not self._running

    def drop_prefixes(self, preempt: bool) -> None:
        """Let no later request reuse anything computed so far. No plan may be uncommitted."""
        while preempt and self._running:
            self._preempt()
        for request in self._running:  # What they add depends on their old blocks.
            request.block_hashes.restart(os.urandom(16))
        self._cache.reset_prefix_cache()
        if self.events is not None:
            self.events.cleared()

    def _sample_owners(
        self, plan: StepPlan, result: StepResult, dropped: Collection[int]
    ) -> Sequence[int | None]:
        """For each of a step's sampled tokens, its request's id, or None if it is dropped."""
        if self._drafts is None:
            ids: Sequence[int | None] = plan.sampled_ids()
        else:
            ids = self._drafts.accept(plan, result, self._requests, self._cache, dropped)
            drafted = (plan.ids[index] for index in plan.drafts)
            self._needs_input_ids.update(each for each in drafted if each in self._requests)
        return [None if each in dropped else each for each in ids] if dropped else ids

    def _blocks_arrived(self, request: RequestState) -> None:
        if self._requests.get(request.id) is request:
            self._enqueue(request)

    def _enqueue(self, request: RequestState) -> None:
        if not (request.held or request.loading):
            self._waiting.add(request)
            self._pacer.enqueued(request)

    def _dequeue(self, request: RequestState) -> None:
        if not (request.held or request.loading):
            self._waiting.remove(request)
            self._pacer.dequeued(request)

    def _rewind(self, request: RequestState) -> None:
        """Have a request compute its last token again, and sample again."""
        request.pending -= 1
        if request.allocation is None:
            return
        if self._layout.state_slots:  # A recurrent state can only go back to a snapshot.
            self._free(request)
        else:
            request.computed -= 1
            self._rewound.add(request.id)

    def _readmit(self, plan: StepPlan) -> None:
        """Set up the rows of rewound requests anew. They keep their blocks."""
        for request_id in [each for each in plan.ids if each in self._rewound]:
            self._rewound.remove(request_id)
            request = self._requests[request_id]
            self._add_admission(request, plan)
            if request.adapter is not None:  # It had taken its slot already.
                self._adapters.release_slot(request.adapter)

    def _retry_non_finite(
        self, owners: Sequence[int | None], result: StepResult
    ) -> list[int | None]:
        """Compute a request whose output isn't finite once more, from no cached block.

        In attention, a NaN reaches the tokens before it in its step, as 0 * NaN is NaN. So the
        cause may be another request with the same prefix, or a draft token that was rejected.
        """
        remaining = list(owners)
        for index, request_id in enumerate(owners):
            if request_id is None or (request := self._requests.get(request_id)) is None:
                continue
            if request_id not in self._retrying and isinstance(
                result.errors.get(index), NumericalError
            ):
                self._discard_blocks(request)
                if not request.retried:
                    request.retried = True
                    self._retrying.add(request_id)
            if request_id in self._retrying:
                request.pending -= 1
                remaining[index] = None
        return remaining

    def _discard_blocks(self, request: RequestState) -> None:
        """Send a request back to wait, and let no later one reuse what it has computed or read."""
        if request.allocation is not None:
            self._free(request)
            self._enqueue(request)
        self._cache.evict_prefix(request.block_hashes, len(request.tokens))
        if self.transfers is not None:
            self.transfers.forget(request.block_hashes, len(request.tokens))

    def _admit(self, request: RequestState, budget: int, plan: StepPlan) -> bool:
        """Give a waiting request a row, if all of its tokens will fit in the cache."""
        if request.pending:  # Preempted with a token on the way.
            return False
        length, row = len(request.tokens), self._free_rows[-1]
        if self._rope is not None and self._rope.outgrown(request):
            request.is_long = True
            request.block_hashes.restart(b"long")
        cache, hashes, reusable = self._cache, request.block_hashes, request.reusable_length()
        cached = cache.longest_hit(hashes, reusable)
        while cut := atomic_input_at(request.encoder_inputs, cached):
            cached = cache.longest_hit(hashes, reusable := cut.start)
        if (transfers := self.transfers) is not None and (
            transfers.num_waiting >= len(self._free_rows)  # Those will need the rows.
            or transfers.must_wait(request, cached, reusable, self._budget)
        ):
            return False
        if not self._chunking and length - cached > budget:
            return False
        if cache.states is not None and cache.states.is_coming(hashes, cached, reusable):
            return False  # Its hit will be longer in the next step.
        branches = cache.branches(hashes, cached, length, request.message_ends)
        request.allocation = cache.allocate(
            row, hashes, cached, length, self._budget, branches, plan.new_blocks
        )
        if request.allocation is None:
            return False
        request.computed, request.rolled_back, request.loads = cached, False, 0
        self._needs_input_ids.discard(request.id)
        self._retrying.discard(request.id)
        if request.scheduled_time is None:
            request.scheduled_time, request.cached_tokens = time.monotonic(), cached
            self._prefix_queries += length
            self._prefix_hits += min(cached, request.own_hit)
            self._external_hits += max(cached - request.own_hit, 0)
        self._free_rows.pop()
        self._dequeue(request)
        insort(self._running, request, key=attrgetter("order"))
        self._pacer.admitted(request)
        self._add_admission(request, plan)
        return True

    def _add_admission(self, request: RequestState, plan: StepPlan) -> None:
        assert request.allocation is not None
        row, tokens, slot = request.allocation.row, request.tokens.copy(), None
        if request.adapter is not None:
            slot = self._adapters.take_slot(request.adapter)
        plan.admissions.append(
            Admission(
                row, tokens, request.prompt_len, request.sampling, request.encoder_inputs, slot
            )
        )

    def _prefill(self, request: RequestState, budget: int, plan: StepPlan) -> int:
        start, count = request.computed, min(budget, self._pacer.room)
        if cut := atomic_input_at(request.encoder_inputs, start + count):
            # Stop before it. If it comes first, it may overrun the pacer's room, or else it waits.
            count = (cut.start if cut.start > start else cut.end) - start
            if count > budget:
                return 0
        count = self._schedule_tokens(request, len(request.tokens), count, plan)
        self._pacer.room = max(self._pacer.room - count, 0)
        return count

    def _schedule_tokens(
        self, request: RequestState, length: int, budget: int, plan: StepPlan
    ) -> int:
        """Put a running request's next tokens in the plan, and return how many."""
        allocation, start = request.allocation, request.computed
        assert allocation is not None
        # A plan that admits a request must have tokens, or it would be dropped.
        if self._rope and not self._rope.join(request, bool(plan.admissions and not plan.ids)):
            return 0
        end, states = min(length, start + budget), self._cache.states
        # Prompts that are scored never take a hit, so theirs are not worth another step.
        if states and end - start > 1 and self._chunking and request.prompt_logprobs is None:
            early = states.step_end(allocation.row, start, end)
            end = end if atomic_input_at(request.encoder_inputs, early) else early
        if end > allocation.capacity:
            while not self._cache.extend(allocation, start, end, plan.new_blocks):
                if self.transfers is not None and self.transfers.num_pinned:
                    self.transfers.starved = True  # Sooner wait for those blocks than preempt.
                    return 0
                if self._preempt() is request:
                    return 0
        if states:
            states.advance(allocation.row, start, end)
        if end - start > 1:
            self._cache.cache_blocks(allocation, end)
        request.computed = end
        request.pending += end == length
        plan.ids.append(request.id)
        plan.rows.append(allocation.row)
        plan.starts.append(start)
        plan.counts.append(end - start)
        plan.samples.append(end == length)
        return end - start

    def _send_input_ids(self, plan: StepPlan) -> None:
        """Send the tokens that the first stage's rows don't have."""
        for index, request_id in enumerate(plan.ids):
            if self._stages > 1 or request_id in self._needs_input_ids:
                if plan.samples[index]:
                    self._needs_input_ids.discard(request_id)
                request = self._requests[request_id]
                if request.computed > request.prompt_len:
                    plan.input_ids[index] = request.tokens[plan.starts[index] : request.computed]

    def _preempt(self) -> RequestState:
        """Preempt the running request that is last in order. It is not in the plan being made."""
        request = self._running[-1]
        self._free(request)
        self._enqueue(request)
        self._preemptions += 1
        return request

    def _free(self, request: RequestState) -> None:
        allocation, request.allocation = request.allocation, None
        assert allocation is not None
        length = min(request.computed, len(request.tokens))
        self._cache.cache_blocks(allocation, length)
        if self.transfers is not None:
            self.transfers.store(allocation, length)
        self._cache.free(allocation)
        if request.adapter is not None:
            self._adapters.release_slot(request.adapter)
        self._pacer.evicted(request)
        self._rewound.discard(request.id)
        self._free_rows.append(allocation.row)
        self._running.remove(request)
