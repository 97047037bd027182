"""Speculative decoding's part in a runner."""

from collections.abc import Iterator, Sequence

from vllm.config import EngineConfig
from vllm.platform import StepShape
from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.profile_run import EVERY_SAMPLING_OP, dummy_plan
from vllm.runner.runner import Runner
from vllm.scheduler.plan import Admission, Draft, StepPlan
from vllm.speculation.drafter import Drafter
from vllm.speculation.planner import MAX_DRAFT_TOKENS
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

    def profile_plans(self, groups: int) -> Iterator[StepPlan]:
        if not (depth := self._depth):
            return
        requests = min(
            self._config.scheduler_config.max_num_seqs,
            self._config.step_tokens // (1 + depth),
            MAX_DRAFT_TOKENS // depth,
        )
        filtered = Sampling(top_p=0.5, temperature=1)
        for samplings in [EVERY_SAMPLING_OP] * requests, [filtered], [Sampling()]:
            plan = dummy_plan([1 + depth] * len(samplings), samplings, groups)
            for index in plan.rows:
                plan.input_ids[index] = [0] * (1 + depth)
                plan.drafts[index] = Draft(depth, 1, [])
            yield plan


class Drafting(RunnerFeature):
    """Runs a draft model before each step that has draft tokens, and shows it every step."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    def attach(self, runner: Runner) -> None:
        self._drafter.attach(runner.cache.draft_table, runner.max_tokens)

    def capture(self, runner: Runner, shapes: Sequence[StepShape]) -> None:
        self._drafter.capture(shapes)

    def admit(self, admission: Admission) -> None:
        self._drafter.admit(admission)

    def begin(self, step: Step) -> None:
        if step.plan.drafts:
            step.draft_tokens = self._drafter.draft(step.plan)

    def after_sampling(self, step: Step) -> None:
        self._drafter.follow(step.plan)
