"""Ends a request's reasoning once its budget of tokens is spent."""

import numpy as np
import torch
from torch import Tensor

from vllm.ops.sampling import LOGIT_LIMIT
from vllm.platform import Platform
from vllm.sampler.logits_processor import LogitsProcessor, Targets
from vllm.scheduler.plan import Admission

_OPENS_WITHIN = 2  # Tokens, as a line break may come first. A later tag is part of the answer.


class ReasoningLimit(LogitsProcessor):
    """Follows the tags on the device, so that no step waits for the one before."""

    def __init__(self, platform: Platform, rows: int) -> None:
        self._platform = platform
        self._rules = np.zeros((rows, 4), np.int64)
        self._reasoning = torch.zeros(rows, dtype=torch.bool, device=platform.device)

    def admit(self, admission: Admission) -> bool:
        if (budget := admission.sampling.reasoning_budget) is None:
            return False
        length, window = admission.prompt_len, 0 if budget.opened else _OPENS_WITHIN
        rule = budget.start, budget.end, length + window, length + budget.tokens
        self._rules[admission.row] = rule
        output = admission.tokens[length:]
        opened = budget.opened or budget.start in output[:window]
        self._reasoning[admission.row].fill_(opened and budget.end not in output)
        return True

    def apply(self, logits: Tensor, targets: Targets) -> None:
        starts, ends, opens_before, limits = self._rules[targets.rows].T
        starts = np.where(targets.lengths < opens_before, starts, -1)
        table = np.stack([targets.indices, targets.rows, starts, ends, targets.lengths >= limits])
        self._indices, self._rows, self._starts, self._ends, spent = self._platform.upload(table)
        forced = self._reasoning[self._rows] & spent.bool()
        index = self._indices, self._ends
        logits[index] = logits[index].masked_fill(forced, LOGIT_LIMIT)

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        sampled = tokens[self._indices]
        opened = self._reasoning[self._rows] | (sampled == self._starts)
        self._reasoning[self._rows] = opened & (sampled != self._ends)
