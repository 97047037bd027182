"""Runs one rank's part of each step."""

from collections.abc import Callable
from dataclasses import replace

import torch

from vllm.cache.sizing import plan_cache
from vllm.cache.spec import CacheGroup, CacheLayout, Retention
from vllm.config import EngineConfig
from vllm.engine.messages import Sampling
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM, construct_model, load_model
from vllm.ops.base import OpBinder
from vllm.parallel.division import outline_of
from vllm.parallel.links import Links
from vllm.parallel.tensor import TensorPlan
from vllm.platform import Platform, StepShape
from vllm.runner.batch import Spans
from vllm.runner.graphs import most_tokens
from vllm.runner.runner import Runner
from vllm.scheduler.plan import StepPlan


class RankRunner(Runner):
    """All ranks get the same plans. The last stage's first rank decides each token.

    A draft model runs on the first stage, and its tokens go down the pipeline with the step.
    """

    def __init__(self, config: EngineConfig, platform: Platform, links: Links) -> None:
        self._links = links
        self._groups: list[int] | None = None  # Its tables' places among the whole model's.
        speculation = config.speculative_config
        self._has_draft_model = speculation is not None and speculation.model_config is not None
        super().__init__(config, platform, first_stage=not (links.stage and links.stage.index))

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        if (stage := self._links.stage) is None:
            return super().forward(plan)
        if self._groups is not None:
            plan = replace(plan, new_blocks=[plan.new_blocks[group] for group in self._groups])
        if stage.index < stage.count - 1:
            admissions = [replace(each, sampling=_noise(each.sampling)) for each in plan.admissions]
            plan = replace(plan, admissions=admissions, samples=[False] * len(plan.ids))
        drafts = [self._sampler.latest] if plan.drafts and self._has_draft_model else []
        stage.receive(tokens := sum(plan.counts), drafts)
        super().forward(plan)
        stage.send(tokens, drafts)
        if self._drafter:
            self._drafter.follow(plan)
        elif drafts and stage.index == stage.count - 1:
            self.guesses = self._read_drafts(plan)

    def _read_drafts(self, plan: StepPlan) -> Callable[[], dict[int, list[int]]]:
        """From a copy, as the step's draws will take their places."""
        wait = self._platform.download(self._sampler.latest.clone())
        return lambda: {
            place: wait()[[-1 - token for token in plan.given[place][1:]]].tolist()
            for place in plan.drafts
        }

    def _build(self, plan: StepPlan, spans: Spans, shape: StepShape, adapted: bool) -> Batch:
        # A pipeline's plans give all tokens but a draft model's.
        if self._links.group and (not self._links.stage or (self._drafter and plan.drafts)):
            self._links.group.broadcast(self._sampler.latest)
        return super()._build(plan, spans, shape, adapted)

    def _build_model(self, ops: OpBinder) -> CausalLM:
        config, platform, links = self._config, self._platform, self._links
        model = construct_model(config, platform.device)
        outline = outline_of(model, config, platform.device)
        if links.group:
            TensorPlan(outline).apply(model, links.group, config)
            ops.record("Collectives", links.group.description, links.group.refusals)
        if links.stage:
            links.stage.cut(model, outline, most_tokens(config, platform))
        load_model(model, config, platform, ops)
        links.exchange("loaded")  # A collective would not wait as long.
        return model

    def _may_record(self, ops: OpBinder, prompts: bool = False) -> bool:
        """Recording runs a step, so a stage's ranks must all do it or none."""
        group = self._links.group
        own = super()._may_record(ops, prompts)
        votes = self._links.exchange(own and (not group or group.recordable))
        return all(votes[rank] for rank in self._links.peers)

    def _allocate_cache(self, budget: int) -> None:
        """One scheduler hands out all ranks' blocks, so each takes as many as the poorest can."""
        links, cache = self._links, self.cache
        offers = links.exchange([budget, [retention.window for retention in cache.block_bytes]])
        budget = min(offers[rank][0] for rank in links.peers)
        every = [*dict.fromkeys(Retention(each) for _, windows in offers for each in windows)]
        block_bytes = {retention: cache.block_bytes[retention] for retention in every}
        own = plan_cache(self._config, block_bytes, budget, cache.slot_bytes)
        sizes = [own.max_model_len, own.state_slots, *(group.num_blocks for group in own.groups)]
        # Only stages with recurrent layers have slots.
        length, slots, *blocks = (
            min(filter(None, column), default=0)
            for column in zip(*links.exchange(sizes), strict=True)
        )
        groups = tuple(map(CacheGroup, every, blocks))
        cache.allocate(CacheLayout(groups, own.block_size, length, slots))
        self._groups = list(map(every.index, cache.block_bytes))


def _noise(sampling: Sampling) -> Sampling:
    """All that a draft model needs, to draw as the last stage will."""
    return Sampling(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sampling.seed,
    )
