"""Runs a model's steps on any device."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.config.environment import refuse_batch_invariance, wants_batch_invariance
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.ops.base import OpBinder
from vllm.ops.dense import PendingTokensOp
from vllm.ops.staging import STAGING_SLACK, Staging
from vllm.platform import Platform, StepShape
from vllm.runner.batch import BatchBuilder
from vllm.runner.cache import DeviceCache
from vllm.runner.feature import FeatureHooks, RunnerFeature, Step
from vllm.runner.graphs import CapturedGraphs, max_padded_tokens, shapes_to_capture
from vllm.runner.peers import Peers
from vllm.runner.profile_run import dummy_plan, profile_plans
from vllm.sampler.sampler import Sampler, SamplingMetadata
from vllm.scheduler.plan import Spans, StepPlan, StepResult, TokenMasks
from vllm.types.messages import Sampling

logger = logging.getLogger(__name__)

F = TypeVar("F", bound=RunnerFeature)

_NO_GRAPHS = CapturedGraphs({})


class Runner:
    """Stages a step, runs or replays the model, and samples. All else is a `RunnerFeature`.

    A request keeps one row from its admission on.
    """

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        ops: OpBinder,
        *,
        model: CausalLM,
        cache: DeviceCache,
        sampler: Sampler,
        features: Sequence[RunnerFeature],
        peers: Peers,
        draft_model: CausalLM | None = None,
    ) -> None:
        """Also sizes the cache and captures the graphs."""
        self.model, self.cache, self.sampler = model, cache, sampler
        self.draft_model, self._ops = draft_model, ops
        self.max_tokens = max_padded_tokens(config, platform)  # In a step, with its padding.
        self._config, self._platform, self._peers = config, platform, peers
        self._features, self._hooks = features, FeatureHooks(features)
        self._fill_pending = ops.bind(PendingTokensOp())
        self._builder = BatchBuilder(config, cache.tables, cache.states)
        self._graphs: dict[RunnerFeature | None, CapturedGraphs] = {}  # By variant.
        self._to_sample: tuple[Tensor, SamplingMetadata] | None = None

        words = self._builder.staging_words(self.max_tokens) + sampler.staging_words()
        words += sum(feature.staging_words(self.max_tokens) for feature in features)
        self._staging = Staging(platform, words + STAGING_SLACK)
        for feature in features:
            feature.attach(self)
        self.kernels = list(ops.choices)
        self._allocate_cache()
        if wants_batch_invariance():
            self._check_batch_invariance()
        self._capture_all()

    def feature(self, kind: type[F]) -> F | None:
        return next((each for each in self._features if isinstance(each, kind)), None)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        plan, hooks = self._peers.own_part(plan), self._hooks
        for admission in plan.admissions:
            self.sampler.admit(admission)
            self._builder.admit(admission)
            for admit in hooks.admit:
                admit(admission)
        self.cache.update(plan.new_blocks)
        self._step = step = Step(plan, Spans.of(plan))
        for begin in hooks.begin:
            begin(step)

        tokens = sum(plan.counts)
        graphs = self._graphs.get(step.variant, _NO_GRAPHS)
        single = tokens == len(plan.rows)
        shape = graphs.fit(StepShape(tokens, single, bool(plan.drafts) and not single))
        batch = self._stage(step, shape)
        replay = graphs.replays.get(shape) if step.replayable else None
        hidden = metadata = sampled_tokens = None
        if replay and plan.drafts:  # The device is idle, so it starts before sampling is staged.
            self._staging.flush(more=True)
            hidden = replay()
        if step.samples and any(plan.samples):
            metadata, sampled_tokens = self.sampler.stage_step(
                plan, step.spans, batch, self._staging
            )
        self._staging.flush()

        if hidden is None:
            batch.logits_indices = None if step.all_tokens else sampled_tokens
            hidden = replay() if replay else self._run_model(batch)
        for after_model in hooks.after_model:
            after_model(step, hidden)
        self._to_sample = None
        if metadata is not None:
            if sampled_tokens is not None and not batch.narrowed:
                hidden = hidden.index_select(0, sampled_tokens)
            self._to_sample = self.logits(hidden[: len(metadata.rows)], metadata.rows), metadata

    def draft_tokens(self) -> dict[int, list[int]]:
        """As `Executor.draft_tokens`."""
        return self._step.draft_tokens()

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        step, to_sample, self._to_sample = self._step, self._to_sample, None
        wait = self.sampler.sample(*to_sample, masks) if to_sample else partial(StepResult, [])
        for after_sampling in self._hooks.after_sampling:
            after_sampling(step)
        if not step.on_result and not step.plan.drafts:
            return wait

        def finish() -> StepResult:
            result = wait()
            result.draft_tokens.update(step.draft_tokens())
            for add_to in step.on_result:
                add_to(result)
            return result

        return finish

    def logits(self, hidden: Tensor, rows: np.ndarray | int) -> Tensor:
        """`rows` has the row of each hidden state, or the one of them all."""
        for before_logits in self._hooks.before_logits:
            before_logits(hidden, rows)
        return self.model.logits(hidden)

    def _stage(self, step: Step, shape: StepShape) -> Batch:
        step.shape = shape
        batch = self._builder.build(step.plan, step.spans, shape, self._staging)
        for stage in self._hooks.stage:
            stage(step, batch, self._staging)
        return batch

    def _run_model(self, batch: Batch) -> Tensor:
        staged = batch.token_ids
        batch.token_ids = self._fill_pending(staged, self.sampler.latest)
        try:
            return self.model(batch)
        finally:
            batch.token_ids = staged

    def forget(self) -> None:
        """As `RunnerFeature.forget`."""
        for feature in self._features:
            feature.forget()

    # The rest runs only at start-up, or on waking.

    @torch.inference_mode()
    def capture_again(self) -> None:
        """After the platform has dropped its graphs. No request may have a row."""
        self._graphs.clear()
        (blank,) = dummy_plan([1], [Sampling()], groups=0).admissions
        for (
            admit
        ) in self._hooks.admit:  # Or a graph might hold something of the row's last request.
            admit(blank)
        self._capture_all()

    @torch.inference_mode()
    def probe(self, tokens: int) -> None:
        """Run a dummy prompt through the model, and each of its tokens through the head."""
        self.model.logits(self._run_model(self._dummy_batch(tokens, StepShape(tokens, False))))

    def can_capture(self, ops: OpBinder, prefill: bool = False) -> bool:
        """Whether a graph may hold the kernels of `ops`. Every rank must ask equally often."""
        return self._peers.all_can_capture(ops.capturable and self.cache.capturable(prefill))

    @torch.inference_mode()
    def capture(self, shapes: Sequence[StepShape], variant: RunnerFeature | None = None) -> None:
        if not shapes:
            return
        started, replays = time.monotonic(), {}
        for shape in shapes:
            batch = self._dummy_batch(1, shape, variant)
            if (replay := self._platform.capture(partial(self._run_model, batch))) is None:
                break
            replays[shape] = replay
        self._graphs[variant] = CapturedGraphs(replays)
        logger.info("Captured %d graphs in %.1f s.", len(replays), time.monotonic() - started)

    def _dummy_batch(
        self, tokens: int, shape: StepShape, variant: RunnerFeature | None = None
    ) -> Batch:
        plan = dummy_plan([tokens], [Sampling()], groups=0)
        self._builder.admit(plan.admissions[0])
        batch = self._stage(Step(plan, Spans.of(plan), variant), shape)
        self._staging.flush()
        return batch

    def _allocate_cache(self) -> None:
        budget = self._platform.cache_budget(self._config.cache_config, self._profile_run)
        layout = self._peers.cache_layout(self._config, self.cache, budget)
        original_length = self.model._rope_tables.original_length
        self.cache.allocate(replace(layout, rope_original_length=original_length))

    @torch.inference_mode()
    def _profile_run(self) -> None:
        _held = [feature.reserve_memory() for feature in self._features]
        groups = len(self.cache.tables)
        config = self._config
        if not self.cache.batches:
            alone = replace(config.scheduler_config, max_num_seqs=1)
            config = replace(config, scheduler_config=alone)
        plans = list(profile_plans(config, groups))
        plans += [(plan, None) for each in self._features for plan in each.profile_plans(groups)]
        for plan, masks in plans:
            self.forward(plan)
            self.sample(masks)()

    @torch.inference_mode()
    def _check_batch_invariance(self) -> None:
        for op, _, kernel in (line.partition(": ") for line in self.kernels):
            if kernel.startswith("reference"):
                why = kernel.removeprefix("reference")
                refuse_batch_invariance(
                    f"{op} has no kernel for that, only its PyTorch reference{why}"
                )
        backend = self._config.device_config.attention_backend
        if backend and backend not in self._platform.attention_backends:
            refuse_batch_invariance(f"the attention backend {backend!r} doesn't promise that")
        batch = self._dummy_batch(1, StepShape(1, True))
        if what := self._platform.batch_variance(lambda: self.model.logits(self._run_model(batch))):
            refuse_batch_invariance(f"the model uses {what}")

    def _capture_all(self) -> None:
        ops, shapes = self._ops, shapes_to_capture(self._config, self._platform)
        if not self.can_capture(ops, prefill=True):
            shapes = [shape for shape in shapes if shape.decode_only or shape.verifying]
        if not self.can_capture(ops):
            shapes = []
        self.capture(shapes)
        for feature in self._features:
            feature.capture(self, shapes)
