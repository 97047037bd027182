"""Holds requests to their constraints: a mask before each draw, and the token after it."""

import numpy as np

from vllm.engine.constraint import TokenConstraint, fill_masks
from vllm.engine.executor import Executor
from vllm.engine.messages import EngineOutput
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation.masks import fill_later_masks


class Constraints(dict[int, TokenConstraint]):
    """By the id of each unfinished request that has one. One that raises ends its request."""

    def __init__(self, scheduler: Scheduler, vocab_size: int) -> None:
        self._scheduler, self._words = scheduler, -(-vocab_size // 32)

    def masks(
        self, plan: StepPlan, executor: Executor, outputs: list[EngineOutput]
    ) -> TokenMasks | None:
        """For the constrained draws of `plan`, which is running. Failures join `outputs`."""
        ids = plan.sampled_ids()
        index = [i for i, request_id in enumerate(ids) if request_id in self]
        masks = np.empty((len(index), self._words), np.int32)
        firsts = {row: ids[i] for row, i in enumerate(index) if not i or ids[i - 1] != ids[i]}
        rows = {row: self[request_id] for row, request_id in firsts.items()}
        errors = fill_masks(rows, masks)
        if len(rows) < len(index):  # Some requests have a draw after each of their guesses too.
            made = executor.guesses()
            by_id = {plan.ids[place]: plan.guesses(place, made) for place in plan.drafts}
            fill_later_masks(rows, {row: by_id.get(i, []) for row, i in firsts.items()}, masks)
        for row, error in errors.items():
            self._abort(firsts[row])
            outputs.append(EngineOutput(firsts[row], [], "error", error=error))
        return TokenMasks(np.array(index, np.int32), masks) if index else None

    def advance(self, outputs: list[EngineOutput]) -> None:
        for output in outputs:
            if output.finish_reason is not None:
                self.pop(output.id, None)
            elif (constraint := self.get(output.id)) is not None:
                try:
                    for token in output.token_ids:
                        constraint.advance(token)
                except Exception as error:
                    self._abort(output.id)
                    output.finish_reason, output.error = "error", error

    def _abort(self, request_id: int) -> None:
        self._scheduler.abort(request_id)
        self.pop(request_id, None)


def fail_ruled_out(result: StepResult, masks: TokenMasks) -> None:
    """A token is drawn even if none is left. Make an error of each that breaks its mask."""
    drawn = np.array(result.tokens)[masks.places]
    words = masks.bits[np.arange(len(drawn)), drawn >> 5]
    for place in masks.places[(words >> (drawn & 31) & 1) == 0].tolist():
        problem = "The request's other limits rule out each token that its constraint allows."
        result.errors.setdefault(place, ValueError(problem))
