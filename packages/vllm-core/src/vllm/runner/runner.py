"""Runs a model's steps on any device."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm.cache.sizing import plan_cache
from vllm.config import EngineConfig
from vllm.config.environment import refuse_batch_invariance, wants_batch_invariance
from vllm.engine.messages import Sampling
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM, build_model
from vllm.lora.device import PROBE_TOKENS, DeviceAdapters
from vllm.ops.base import OpBinder
from vllm.ops.dense import PendingTokensOp
from vllm.platform import Platform, StepShape
from vllm.plugins.hooks import offered_kernels
from vllm.runner.batch import BatchBuilder, Spans
from vllm.runner.cache import DeviceCache
from vllm.runner.graphs import Recordings, most_tokens, shapes_to_record
from vllm.runner.images import load_images
from vllm.runner.pooler import Pooler
from vllm.runner.rope import load_rope_switch
from vllm.runner.staging import STAGING_SLACK, Staging
from vllm.runner.trial import made_up_plan, trial_plans
from vllm.sampler.prompt_logprobs import PromptScorer
from vllm.sampler.sampler import Sampler
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks
from vllm.speculation.drafter import load_drafter
from vllm.speculation.verifier import Verifier

logger = logging.getLogger(__name__)


class Runner:
    """A request keeps one row from its admission on, and each feature keeps state by row."""

    guesses: Callable[[], dict[int, list[int]]]  # As `Executor.guesses`.

    def __init__(self, config: EngineConfig, platform: Platform, first_stage: bool = True) -> None:
        self._config, self._platform = config, platform
        kernels = offered_kernels(platform)
        ops = OpBinder(platform, kernels)
        self._model = model = self._build_model(ops)
        self._fill_pending = ops.bind(PendingTokensOp())
        self._sampler = (Verifier if config.speculative_config else Sampler)(config, platform, ops)
        self._scorer = PromptScorer(self._logits, self._sampler.logprobs)

        # Each of these is None unless the model or the config calls for it.
        self._drafter = drafter = load_drafter(
            config, platform, ops, model, self._sampler, first_stage
        )
        self._images = load_images(config, platform, model)
        self._pooler = Pooler(config, platform, model) if config.model_config.pooling else None
        self._rope = load_rope_switch(config, model)
        self._adapters = self.adapter_targets = None
        if config.lora_config is not None:
            self._adapters = DeviceAdapters(config, platform, OpBinder(platform, kernels))

        self.cache = DeviceCache(config, platform, model, drafter.model if drafter else None)
        self._builder = BatchBuilder(config, self.cache.tables, self.cache.states)
        self._recordings = [Recordings({}), Recordings({})]  # Without adapters, and with.
        self._set_up_rows()
        self.kernels = list(ops.choices)
        if self._adapters is not None:
            self.adapter_targets = self._adapters.attach(model, self._probe)
            self.kernels += self._adapters.ops.choices

        self._allocate_cache(platform.cache_budget(config.cache_config, self._run_trials))
        original_length = model._rope_tables.original_length
        self.cache.layout = replace(self.cache.layout, rope_original_length=original_length)
        if wants_batch_invariance():
            self._check_batch_invariance()
        self._record_all(ops)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            for admit in self._admits:
                admit(admission)
        self.cache.update(plan.new_blocks)
        self.guesses = self._drafter.draft(plan) if self._drafter and plan.drafts else dict

        spans = Spans.of(plan)
        tokens = int(spans.ends[-1])
        if self._rope is not None:
            self._rope.select(spans)
        adapted = self._adapters is not None and self._adapters.used_by(spans.rows)
        recordings = self._recordings[adapted]
        shape = recordings.fit(StepShape(tokens, tokens == len(plan.rows), bool(plan.drafts)))
        batch = self._build(plan, spans, shape, adapted)
        replay, hidden = None if batch.features else recordings.replays.get(shape), None
        if adapted and self._adapters is not None and not self._adapters.may_replay(spans.rows):
            replay = None
        if self._pooler is not None:
            self._staging.flush()
            hidden = replay() if replay else self._run_model(batch)
            self._pooled = self._pooler.pool(plan, spans, hidden)
            return
        if replay and plan.drafts:  # The device is idle, so it starts before the draws are staged.
            self._staging.flush(more=True)
            hidden = replay()
        draws, last_tokens = self._sampler.stage_step(plan, spans, batch, self._staging)
        self._plan, rows = plan, draws.rows
        self._staging.flush()

        if replay:
            hidden = replay() if hidden is None else hidden
        else:
            if len(rows) and not adapted and not self._scorer.wants(plan):
                batch.wanted = last_tokens
            hidden = self._run_model(batch)
        self._prompt_scores = self._scorer.score(plan, hidden)
        if last_tokens is not None and not batch.narrowed:
            hidden = hidden.index_select(0, last_tokens)
        self._step = (self._logits(hidden[: len(rows)], rows), draws) if len(rows) else None

    @torch.inference_mode()
    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        if self._pooler is not None:
            return self._pooled
        step, self._step = self._step, None
        wait = self._sampler.sample(*step, masks) if step else lambda: StepResult([])
        if self._drafter:
            self._drafter.follow(self._plan)
        prompt_scores, guesses = self._prompt_scores, self.guesses

        def result() -> StepResult:
            sampled = wait()
            sampled.prompt_logprobs.update({place: get() for place, get in prompt_scores.items()})
            sampled.guesses.update(guesses())
            return sampled

        return result

    def _build(self, plan: StepPlan, spans: Spans, shape: StepShape, adapted: bool) -> Batch:
        batch = self._builder.build(plan, spans, shape, self._staging)
        if self._images is not None:
            self._images.stage(batch, spans, self._staging)
        if self._pooler is not None:
            self._pooler.stage(batch, spans, self._staging)
        if adapted and self._adapters is not None:
            rows = spans.rows.repeat(spans.counts)
            batch.routing = self._adapters.stage(rows, shape.tokens, self._staging)
        return batch

    def _logits(self, hidden: Tensor, rows: np.ndarray | int) -> Tensor:
        if self._adapters is not None:
            self._adapters.route_outputs(rows, hidden)
        return self._model.logits(hidden)

    def _run_model(self, batch: Batch) -> Tensor:
        if self._adapters is not None:
            self._adapters.route(batch.routing)
        staged = batch.token_ids
        batch.token_ids = self._fill_pending(staged, self._sampler.latest)
        try:
            return self._model(batch)
        finally:
            batch.token_ids = staged

    # The rest runs only at start-up.

    def _build_model(self, ops: OpBinder) -> CausalLM:
        return build_model(self._config, self._platform, ops)

    def _set_up_rows(self) -> None:
        """Find the parts that keep state by row, and make room for what they stage."""
        most = most_tokens(self._config, self._platform)
        parts = [x for x in (self._builder, self._images, self._adapters, self._pooler) if x]
        self._admits = [part.admit for part in (self._sampler, self._scorer, *parts)]
        words = sum(part.staging_words(most) for part in parts) + self._sampler.staging_words()
        self._staging = Staging(self._platform, words + STAGING_SLACK)
        if self._rope:
            self._admits.append(self._rope.admit)
        if self._drafter:
            self._drafter.attach(self.cache.draft_table, most)
            self._admits.append(self._drafter.admit)

    @torch.inference_mode()
    def _probe(self) -> None:
        """Run a few tokens, for the adapters to see which layers they pass through."""
        plan = made_up_plan([PROBE_TOKENS], [Sampling()], len(self.cache.tables))
        self._builder.admit(plan.admissions[0])
        batch = self._build(plan, Spans.of(plan), StepShape(PROBE_TOKENS, False), False)
        self._staging.flush()
        self._model.logits(self._run_model(batch))

    @torch.inference_mode()
    def _run_trials(self) -> None:
        _held = self._images and self._images.try_largest()
        for plan, masks in trial_plans(self._config, len(self.cache.tables)):
            self.forward(plan)
            self.sample(masks)()

    def _allocate_cache(self, budget: int) -> None:
        cache = self.cache
        cache.allocate(plan_cache(self._config, cache.block_bytes, budget, cache.slot_bytes))

    @torch.inference_mode()
    def _check_batch_invariance(self) -> None:
        for op, _, kernel in (line.partition(": ") for line in self.kernels):
            if kernel.startswith("reference"):
                refuse_batch_invariance(f"{op} runs on its PyTorch reference")
        if self._images is not None:
            refuse_batch_invariance("the image encoder runs on PyTorch's ops")
        plan = made_up_plan([1], [Sampling()], 0)
        batch = self._build(plan, Spans.of(plan), StepShape(1, True), adapted=False)
        self._staging.flush()
        if what := self._platform.batch_variance(
            lambda: self._model.logits(self._run_model(batch))
        ):
            refuse_batch_invariance(f"the model uses {what}")

    def _record_all(self, ops: OpBinder) -> None:
        adapters_too = self._adapters is not None and self._may_record(self._adapters.ops)
        shapes = shapes_to_record(self._config, self._platform)
        if not self._may_record(ops, prompts=True):
            shapes = [shape for shape in shapes if shape.decode_only or shape.verifying]
        if self._may_record(ops) and shapes:
            self._record(shapes, adapted=False)
            if adapters_too:
                self._record(shapes, adapted=True)
            if self._drafter:
                self._drafter.record(shapes)

    def _may_record(self, ops: OpBinder, prompts: bool = False) -> bool:
        return ops.recordable and self.cache.recordable(prompts)

    @torch.inference_mode()
    def _record(self, shapes: list[StepShape], adapted: bool) -> None:
        started, replays = time.monotonic(), {}
        one_token = made_up_plan([1], [Sampling()], 0)
        for shape in shapes:
            batch = self._build(one_token, Spans.of(one_token), shape, adapted)
            self._staging.flush()
            if (replay := self._platform.capture(partial(self._run_model, batch))) is None:
                break
            replays[shape] = replay
        self._recordings[adapted] = Recordings(replays)
        logger.info("Recorded %d step shapes in %.1f s.", len(replays), time.monotonic() - started)
