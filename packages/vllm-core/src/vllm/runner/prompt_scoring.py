"""Scores the prompts of requests that ask for `prompt_logprobs`."""

from torch import Tensor

from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.runner import Runner
from vllm.sampler.prompt_logprobs import PromptScorer
from vllm.scheduler.plan import Admission, StepResult


class PromptScoring(RunnerFeature):
    def attach(self, runner: Runner) -> None:
        self._scorer = PromptScorer(runner.logits, runner.sampler.logprobs)

    def admit(self, admission: Admission) -> None:
        self._scorer.admit(admission)

    def begin(self, step: Step) -> None:
        if self._scorer.wants(step.plan):
            step.all_tokens = True

    def after_model(self, step: Step, hidden: Tensor) -> None:
        if not (step.all_tokens and (waits := self._scorer.score(step.plan, hidden))):
            return

        def add_scores(result: StepResult) -> None:
            result.prompt_logprobs.update({index: wait() for index, wait in waits.items()})

        step.on_result.append(add_scores)
