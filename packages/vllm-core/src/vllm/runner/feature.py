"""How a feature takes part in a runner's steps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from vllm.layers.batch import Batch
from vllm.ops.staging import Staging
from vllm.platform import StepShape
from vllm.scheduler.plan import Admission, Spans, StepPlan, StepResult

if TYPE_CHECKING:
    from vllm.runner.runner import Runner


@dataclass(slots=True)
class Step:
    """A step on its way through a runner. Features set the fields that have defaults."""

    plan: StepPlan
    spans: Spans
    # A feature that changes which kernels run names itself, and the step uses that one's graphs.
    variant: "RunnerFeature | None" = None
    replayable: bool = True
    shape: StepShape = field(init=False)  # With its padding. It is set by the time of `stage`.
    samples: bool = True  # If not, no logits are computed.
    all_tokens: bool = False  # Whether the model must return every token's hidden state.
    draft_tokens: Callable[[], dict[int, list[int]]] = dict  # As `Executor.draft_tokens`.
    # Each adds to the step's result. Only these and `draft_tokens` may wait for the device.
    on_result: list[Callable[[StepResult], None]] = field(default_factory=list)


class RunnerFeature:
    """Adapters, an encoder, a draft model: anything that a step does besides run and sample.

    A feature keeps its state by row. The runner calls its features in order, and never calls a
    method that isn't overridden.
    """

    # At start-up, in this order.

    def staging_words(self, max_tokens: int) -> int:
        """The most that `stage` adds."""
        return 0

    def attach(self, runner: "Runner") -> None:
        """The model is loaded and can run, and the cache has yet to be sized."""

    def reserve_memory(self) -> object:
        """Take as much memory as its own work can. The result is held during the profile run."""

    def profile_plans(self, groups: int) -> Iterable[StepPlan]:
        """Its largest steps, for a cache of so many groups."""
        return ()

    def capture(self, runner: "Runner", shapes: Sequence[StepShape]) -> None:
        """Capture graphs of its own. `shapes` are those that the model has graphs for, if any.

        It is called again on waking, if the platform has dropped its graphs.
        """

    def forget(self) -> None:
        """Between steps: drop any results kept for reuse. The weights have changed, or sleep."""

    # In each step, in this order.

    def admit(self, admission: Admission) -> None:
        """A request takes over a row."""

    def begin(self, step: Step) -> None:
        """The block tables are up to date, and nothing is staged yet."""

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        """Add to what the model reads. Steps of one shape and variant must stage the same sizes.

        The dummy steps that graphs are captured from reach only this method.
        """

    def after_model(self, step: Step, hidden: Tensor) -> None:
        """See the final hidden states, which last until a model next runs."""

    def before_logits(self, hidden: Tensor, rows: np.ndarray | int) -> None:
        """Some hidden states, of `rows`, are about to go through the model's head."""

    def after_sampling(self, step: Step) -> None:
        """The step's tokens are in `Sampler.latest`."""


class FeatureHooks:
    """For each of a step's hooks, the features' methods that override it."""

    def __init__(self, features: Sequence[RunnerFeature]) -> None:
        def overrides(hook: Callable[..., None]) -> list[Callable[..., None]]:
            name = hook.__name__
            return [getattr(x, name) for x in features if getattr(type(x), name) is not hook]

        self.admit = overrides(RunnerFeature.admit)
        self.begin = overrides(RunnerFeature.begin)
        self.stage = overrides(RunnerFeature.stage)
        self.after_model = overrides(RunnerFeature.after_model)
        self.before_logits = overrides(RunnerFeature.before_logits)
        self.after_sampling = overrides(RunnerFeature.after_sampling)
