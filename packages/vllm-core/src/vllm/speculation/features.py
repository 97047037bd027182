"""Speculative decoding's part in a runner."""

from collections.abc import Iterator, Sequence

from vllm.config import EngineConfig
from vllm.platform import StepShape
from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.runner import Runner
from vllm.runner.trial import EVERY_SAMPLING_OP, made_up_plan
from vllm.scheduler.plan import Admission, Draft, StepPlan
from vllm.speculation.drafter import Drafter
from vllm.speculation.planner import MOST_GUESSES
from vllm.types.messages import Sampling


class Verifying(RunnerFeature):
    """Makes room for steps with draft tokens, wherever those come from."""

    def __init__(self, config: EngineConfig) -> None:
        assert config.speculative_config is not None
        self._depth = min(
            config.speculative_config.num_speculative_tokens,
            config.step_tokens - 1,
            config.model_config.max_model_len - 1,
        )
        self._config = config

    def trial_plans(self, groups: int) -> Iterator[StepPlan]:
        if not (depth := self._depth):
            return
        requests = min(
            self._config.scheduler_config.max_num_seqs,
            self._config.step_tokens // (1 + depth),
            MOST_GUESSES // depth,
        )
        filtered = Sampling(top_p=0.5, temperature=1)
        for samplings in [EVERY_SAMPLING_OP] * requests, [filtered], [Sampling()]:
            plan = made_up_plan([1 + depth] * len(samplings), samplings, groups)
            for place in plan.rows:
                plan.given[place] = [0] * (1 + depth)
                plan.drafts[place] = Draft(depth, 1, [])
            yield plan


class Drafting(RunnerFeature):
    """Runs a draft model before each step that has draft tokens, and shows it every step."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def attach(self, runner: Runner) -> None:
        self._drafter.attach(runner.cache.draft_table, runner.max_tokens)

    def capture(self, runner: Runner, shapes: Sequence[StepShape]) -> None:
        self._drafter.record(shapes)

    def admit(self, admission: Admission) -> None:
        self._drafter.admit(admission)

    def begin(self, step: Step) -> None:
        if step.plan.drafts:
            step.draft_tokens = self._drafter.draft(step.plan)

    def after_sampling(self, step: Step) -> None:
        self._drafter.follow(step.plan)
