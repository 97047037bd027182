"""Logprobs of a prompt's own tokens."""

from collections.abc import Callable
from itertools import accumulate

import numpy as np
from torch import Tensor

from vllm.sampler.logprobs import Logprobs, Scores
from vllm.scheduler.plan import Admission, StepPlan


class PromptScorer:
    def __init__(self, head: Callable[[Tensor, int], Tensor], logprobs: Logprobs) -> None:
        """`head` takes hidden states and their row."""
        self._head, self._logprobs = head, logprobs
        self._prompts: dict[int, Admission] = {}  # By row, until scored to the end.

    def admit(self, admission: Admission) -> None:
        self._prompts.pop(admission.row, None)
        has_output = len(admission.tokens) > admission.prompt_len
        if admission.sampling.prompt_logprobs is not None and not has_output:
            self._prompts[admission.row] = admission

    def wants(self, plan: StepPlan) -> bool:
        return bool(self._prompts) and not self._prompts.keys().isdisjoint(plan.rows)

    def score(self, plan: StepPlan, hidden: Tensor) -> dict[int, Scores]:
        """By index in the plan."""
        if not self.wants(plan):
            return {}
        scores = {}
        for index, offset in enumerate(accumulate(plan.counts[:-1], initial=0)):
            if (prompt := self._prompts.get(plan.rows[index])) is None:
                continue
            following = prompt.tokens[plan.starts[index] + 1 :][: plan.counts[index]]
            states = hidden[offset : offset + len(following)]
            scores[index] = self._score(states, following, prompt)
            if plan.samples[index]:
                del self._prompts[prompt.row]
        return scores

    def _score(self, hidden: Tensor, following: list[int], prompt: Admission) -> Scores:
        top, row = prompt.sampling.prompt_logprobs or 0, prompt.row
        tokens = self._logprobs.platform.upload(np.array(following, np.int32))
        tops, extras = [top] * len(following), [()] * len(following)
        return self._logprobs.score(
            lambda part: self._head(hidden[part], row), tokens, tops, extras
        )
