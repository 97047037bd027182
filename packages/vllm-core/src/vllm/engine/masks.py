"""Holds requests to their constraints: a bitmask before each sample, and the token after it.

Masks are computed on other threads while the device runs the step that needs them. If one is late,
the step goes on: that sample is dropped, and the request is held until its mask is ready. If its
own grammar was to blame, then for a while it joins a step only with its mask in hand.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from vllm.engine.executor import Executor
from vllm.engine.mask_workers import SLOW_SECONDS, MaskWorkers, Task, as_exception
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation.masks import draft_masks
from vllm.types.constraint import TokenConstraint
from vllm.types.messages import EngineOutput, EngineRequest

GRACE_SECONDS = 0.002  # How long the device may be left idle for a step's masks.
# For the odd slow mask it may idle longer: this share of the time, saved up to so many seconds.
_PATIENCE_SHARE, _MAX_PATIENCE_SECONDS = 0.05, 0.02
IDLE_SECONDS = 0.005  # With nothing to run, the longest wait for a mask before the caller's turn.
_SECONDS_EACH = 0.0002  # And for each of a step's masks, this long, as long as they keep coming.
BLAMELESS_SECONDS = GRACE_SECONDS  # A late mask that cost less was held up by something else.
_MIN_BATCH = 8  # Fewer sequences do as well with a thread each.
_BLOCKED_SECONDS = 0.0002  # A longer wait for a result shows that the device was still at work.


class _MaskTask(Task):
    def __init__(self, request: EngineRequest, constraint: TokenConstraint) -> None:
        self.id, self.constraint = request.id, constraint
        # A caller's functions may keep state, so none of their samples may be dropped.
        self.may_be_late = not request.sampling.logits_processors
        # For its next sample, then one after each draft token.
        self.masks = np.empty((0, 0), np.int32)
        self.tokens: list[int] = []  # Committed, and not yet given to the constraint.
        self.drafts: list[int] = []
        self.draft_errors: dict[int, Exception] = {}  # They count if that token is accepted.
        self.was_late = False
        self.times_late = 0
        self.masks_ahead_owed = 0  # Fast masks to compute ahead of their step, from now.

    def run(self) -> int:
        if drafts := self.drafts:
            self.drafts = []
            later, self.draft_errors = draft_masks(self.constraint, self.masks[0], drafts)
            self.masks = np.concatenate([self.masks[:1], later])
            return len(drafts)
        self.advance()
        self.fill()
        return 1

    def advance(self) -> None:
        for token in self.tokens:
            self.constraint.advance(token)

    def fill(self) -> None:
        self.constraint.fill_mask(self.masks[0])


class _Batch(Task):
    """Many sequences' next masks, for a step that waits for them all.

    Handing the interpreter's lock from thread to thread takes longer than most masks do.
    """

    members: list[_MaskTask]

    def __init__(self, members: list[_MaskTask], words: int) -> None:
        self.members, self._words = members, words

    def run(self) -> int:
        self._each(_MaskTask.advance)
        batches: dict[Any, list[TokenConstraint]] = defaultdict(list)
        for each in self.members:
            if each.error is None and (batcher := getattr(each.constraint, "batcher", None)):
                batches[batcher].append(each.constraint)
        for batcher, constraints in batches.items():
            batcher(constraints, self._words)
        self._each(_MaskTask.fill)
        return len(self.members)

    def _each(self, work: Callable[[_MaskTask], None]) -> None:
        for each in self.members:
            try:
                if each.error is None and not each.cancelled:
                    work(each)
            except BaseException as error:
                each.error = as_exception(error)


class MaskedStep(NamedTuple):
    masks: TokenMasks | None
    late: set[int]  # Requests whose samples have no mask, and must be dropped.
    held: list[_MaskTask]  # Those and the others that are held out of the following steps.
    waited: float  # For its masks, in seconds.
    causes: dict[int, Exception]  # Why the masks of some samples allow nothing.


class Constraints:
    """Those of the unfinished requests. One that raises ends its request."""

    def __init__(self, scheduler: Scheduler, vocab_size: int, recurrent: bool) -> None:
        self._recurrent = recurrent  # A dropped sample then costs many tokens, whatever the cause.
        self.wait_for_masks = False  # Whether steps wait for every mask.
        self._scheduler, self._words = scheduler, -(-vocab_size // 32)
        self._workers = MaskWorkers()
        self._sequences: dict[int, _MaskTask] = {}
        self._held: dict[int, _MaskTask] = {}  # Those that wait for nothing but their masks.
        self._overlap_seconds = 0.0  # A wait this long lately cost the device nothing.
        self._patience, self._patience_at = 0.0, -math.inf

    def __bool__(self) -> bool:
        return bool(self._sequences)

    def add(self, request: EngineRequest, constraint: TokenConstraint) -> None:
        self._sequences[request.id] = _MaskTask(request, constraint)

    def remove(self, request_id: int) -> None:
        if (sequence := self._sequences.pop(request_id, None)) is not None:
            sequence.cancelled = True
            self._held.pop(request_id, None)

    def clear(self) -> None:
        for request_id in list(self._sequences):
            self.remove(request_id)

    def release(self, outputs: list[EngineOutput]) -> None:
        """Before a step is planned: let in the requests whose masks are ready by now."""
        if not self._held:
            return
        self._workers.wait(self._held.values(), seconds=0)
        for sequence in [each for each in self._held.values() if not each.busy]:
            del self._held[sequence.id]
            if sequence.error is not None:
                outputs.append(self._fail(sequence))
                continue
            if sequence.was_late and (self._recurrent or sequence.cost > BLAMELESS_SECONDS):
                sequence.masks_ahead_owed = 4**sequence.times_late
                sequence.times_late += 1
            sequence.was_late = False
            sequence.masks_ahead_owed -= sequence.cost < SLOW_SECONDS
            self._scheduler.release(sequence.id, may_draft=not sequence.masks_ahead_owed)

    def wait_for_any(self) -> None:
        """For when no request can run."""
        self._workers.wait(self._held.values(), IDLE_SECONDS, first=True)

    def start(self, plan: StepPlan) -> None:
        """Begin on the first masks of the requests that `plan` admits."""
        sequences = filter(None, map(self._sequences.get, plan.ids))
        if new := [sequence for sequence in sequences if not sequence.masks.size]:
            for sequence in new:
                sequence.masks = np.empty((1, self._words), np.int32)
            self._workers.submit(new, urgent=self.wait_for_masks)

    def masks(self, plan: StepPlan, executor: Executor, outputs: list[EngineOutput]) -> MaskedStep:
        """For the constrained samples of `plan`, which is running. Failures join `outputs`."""
        samples: dict[_MaskTask, list[int]] = {}
        for index, request_id in enumerate(plan.sampled_ids()):
            if (sequence := self._sequences.get(request_id)) is not None:
                samples.setdefault(sequence, []).append(index)
        began = time.perf_counter()
        earned = _PATIENCE_SHARE * (began - self._patience_at)
        patience, self._patience_at = min(self._patience + earned, _MAX_PATIENCE_SECONDS), began
        due = began + self._overlap_seconds + GRACE_SECONDS
        late = self._wait(list(samples), due + patience)
        self._patience = max(0, patience - max(0, time.perf_counter() - due))
        drafted = {
            index: sequence
            for index, draft in plan.drafts.items()
            if draft.count
            and (sequence := self._sequences.get(plan.ids[index])) is not None
            and sequence.id not in late
            and sequence.error is None
        }
        if drafted:
            from_device = executor.draft_tokens()
            for index, sequence in drafted.items():
                sequence.drafts = plan.draft_tokens(index, from_device)
            self._workers.submit(drafted.values(), urgent=self.wait_for_masks)
            deadline = max(time.perf_counter(), began + self._overlap_seconds) + GRACE_SECONDS
            late |= self._wait(list(drafted.values()), deadline)
        waited = time.perf_counter() - began

        causes = {
            samples[sequence][1 + row]: error
            for sequence in drafted.values()
            if sequence.id not in late
            for row, error in sequence.draft_errors.items()
        }
        indices, rows, held = [], [], []
        for sequence, own in samples.items():
            if sequence.id in late:
                sequence.was_late, sequence.masks_ahead_owed = True, 1
            elif sequence.error is not None:
                outputs.append(self._fail(sequence))
                continue
            else:
                indices += own
                rows.append(sequence.masks[: len(own)])
            if sequence.masks_ahead_owed:
                self._scheduler.hold(sequence.id)
                held.append(sequence)
        masks = TokenMasks(np.array(indices, np.int32), np.concatenate(rows)) if rows else None
        return MaskedStep(masks, late, held, waited, causes)

    def check(self, step: MaskedStep, result: StepResult, blocked: float) -> None:
        """Before the step's commit. `blocked` is how long its result was waited for."""
        if blocked > _BLOCKED_SECONDS:
            self._overlap_seconds = step.waited + blocked
        else:  # Forget a prompt's long step at once, but not the slack that decoding has.
            self._overlap_seconds *= 0.5 if self._overlap_seconds > SLOW_SECONDS else 0.97
        if step.masks is not None:
            _fail_ruled_out(result, step.masks)
            result.errors.update(step.causes)
        self._held |= {each.id: each for each in step.held if not each.cancelled}

    def advance(self, outputs: list[EngineOutput]) -> None:
        """Take a step's tokens, and begin on the masks that follow them."""
        tokens: dict[_MaskTask, list[int]] = {}
        for output in outputs:
            if output.finish_reason is not None:
                self.remove(output.id)
            elif (sequence := self._sequences.get(output.id)) is not None:
                tokens.setdefault(sequence, []).extend(output.token_ids)
        for sequence, own in tokens.items():
            sequence.tokens = own
        unfinished = [sequence for sequence in tokens if not sequence.cancelled]
        if self.wait_for_masks and len(unfinished) >= _MIN_BATCH:
            self._workers.submit([_Batch(unfinished, self._words)], urgent=True)
        elif unfinished:
            self._workers.submit(unfinished, urgent=self.wait_for_masks)

    def _wait(self, sequences: list[_MaskTask], deadline: float) -> set[int]:
        """Returns the ids of those that are late."""
        if not self.wait_for_masks:
            self._workers.wait(sequences, deadline - time.perf_counter())
            self._wait_for_queue(sequences, deadline + _SECONDS_EACH * len(sequences))
        if needed := [each for each in sequences if self.wait_for_masks or not each.may_be_late]:
            self._workers.wait(needed, math.inf)
        return {sequence.id for sequence in sequences if sequence.busy}

    def _wait_for_queue(self, sequences: list[_MaskTask], deadline: float) -> None:
        """Quick masks may be late by their number alone. To drop them would only make more work."""
        count = math.inf
        while 0 < len(busy := [each for each in sequences if each.busy]) < count:
            count = len(busy)
            self._workers.wait(busy, min(GRACE_SECONDS, deadline - time.perf_counter()))

    def _fail(self, sequence: _MaskTask) -> EngineOutput:
        self._scheduler.abort(sequence.id)
        self.remove(sequence.id)
        return EngineOutput(sequence.id, [], "error", error=sequence.error)


def _fail_ruled_out(result: StepResult, masks: TokenMasks) -> None:
    """A token is sampled even if none is left. Make an error of each that breaks its mask."""
    sampled = np.array(result.tokens)[masks.indices]
    words = masks.bits[np.arange(len(sampled)), sampled >> 5]
    for index in masks.indices[(words >> (sampled & 31) & 1) == 0].tolist():
        problem = "The request's other limits rule out each token that its constraint allows."
        result.errors.setdefault(index, ValueError(problem))
