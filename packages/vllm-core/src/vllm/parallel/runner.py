"""Runs one rank's part of each step."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from vllm.cache.sizing import plan_cache
from vllm.cache.spec import CacheGroup, CacheLayout, Retention
from vllm.config import EngineConfig
from vllm.engine.assembly import assemble_runner
from vllm.layers.model import CausalLM, construct_model, load_model
from vllm.ops.base import OpBinder
from vllm.ops.hooks import offered_kernels
from vllm.parallel.division import outline_of
from vllm.parallel.links import Links
from vllm.parallel.stages import Stage
from vllm.parallel.tensor import shard_model
from vllm.platform import Platform
from vllm.runner.cache import DeviceCache
from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.graphs import max_padded_tokens
from vllm.runner.peers import Peers
from vllm.runner.runner import Runner
from vllm.scheduler.plan import StepPlan
from vllm.sharding.group import Group
from vllm.types.messages import Sampling


def rank_runner(config: EngineConfig, platform: Platform, links: Links) -> Runner:
    """All ranks get the same plans. The last stage's first rank decides each token.

    A draft model runs on the first stage, and its tokens go down the pipeline with the step.
    """
    ops = OpBinder(platform, offered_kernels(platform))
    model = _load_own_part(config, platform, links, ops)
    speculation = config.speculative_config
    has_draft_model = speculation is not None and speculation.model_config is not None
    first_stage = links.stage is None or links.stage.index == 0
    features: list[RunnerFeature] = []
    if links.stage:
        features.append(StageTransfer(links.stage, platform, has_draft_model))
    # A pipeline's plans give all tokens but a draft model's.
    if links.group and (not links.stage or (first_stage and has_draft_model)):
        features.append(TokenBroadcast(links.group, only_drafts=links.stage is not None))
    return assemble_runner(
        config,
        platform,
        ops,
        model,
        extra_features=features,
        peers=RankPeers(links),
        first_stage=first_stage,
    )


def _load_own_part(
    config: EngineConfig, platform: Platform, links: Links, ops: OpBinder
) -> CausalLM:
    model = construct_model(config, platform.device)
    outline = outline_of(model, config, platform.device) if links.stage else None
    if links.group:
        shard_model(model, links.group, config)
        ops.record("Collectives", links.group.description, links.group.refusals)
    if links.stage and outline:
        links.stage.cut(model, outline, max_padded_tokens(config, platform))
    load_model(model, config, platform, ops)
    links.exchange("loaded")  # A collective would not wait as long.
    return model


class TokenBroadcast(RunnerFeature):
    """Gives all of a stage's ranks the tokens that its first one sampled."""

    def __init__(self, group: Group, only_drafts: bool) -> None:
        self._group, self._only_drafts = group, only_drafts

    def attach(self, runner: Runner) -> None:
        self._latest = runner.sampler.latest

    def begin(self, step: Step) -> None:
        if step.plan.drafts or not self._only_drafts:
            self._group.broadcast(self._latest)


class StageTransfer(RunnerFeature):
    """Takes hidden states and draft tokens from the stage before, and passes them to the next."""

    def __init__(self, stage: Stage, platform: Platform, has_draft_model: bool) -> None:
        self._stage, self._platform, self._has_draft_model = stage, platform, has_draft_model

    def attach(self, runner: Runner) -> None:
        self._latest = runner.sampler.latest

    def begin(self, step: Step) -> None:
        self._stage.receive(sum(step.plan.counts), self._drafts(step.plan))

    def after_model(self, step: Step, hidden: Tensor) -> None:
        drafts = self._drafts(step.plan)
        self._stage.send(sum(step.plan.counts), drafts)
        if drafts and self._stage.index == self._stage.count - 1:
            step.draft_tokens = self._read_drafts(step.plan)

    def _drafts(self, plan: StepPlan) -> list[Tensor]:
        return [self._latest] if plan.drafts and self._has_draft_model else []

    def _read_drafts(self, plan: StepPlan) -> Callable[[], dict[int, list[int]]]:
        """From a copy, as the step's samples will overwrite them."""
        wait = self._platform.download(self._latest.clone())
        return lambda: {
            index: wait()[[-1 - token for token in plan.draft_tokens(index, {})]].tolist()
            for index in plan.drafts
        }


class RankPeers(Peers):
    def __init__(self, links: Links) -> None:
        self._links, self.rank = links, links.rank
        self._groups: list[int] | None = None  # Its tables' places among the whole model's.

    def cache_layout(self, config: EngineConfig, cache: DeviceCache, budget: int) -> CacheLayout:
        """One scheduler hands out all ranks' blocks, so each takes the minimum over ranks."""
        links = self._links
        offers = links.exchange([budget, [retention.window for retention in cache.block_bytes]])
        budget = min(offers[rank][0] for rank in links.peers)
        if not cache.batches:
            own = super().cache_layout(config, cache, budget)
            return replace(own, max_model_len=min(links.exchange(own.max_model_len)))
        every = [*dict.fromkeys(Retention(each) for _, windows in offers for each in windows)]
        block_bytes = {retention: cache.block_bytes[retention] for retention in every}
        own = plan_cache(config, block_bytes, budget, cache.slot_bytes)
        sizes = [own.max_model_len, own.state_slots, *(group.num_blocks for group in own.groups)]
        # Only stages with recurrent layers have slots.
        length, slots, *blocks = (
            min(filter(None, column), default=0)
            for column in zip(*links.exchange(sizes), strict=True)
        )
        self._groups = list(map(every.index, cache.block_bytes))
        return CacheLayout(tuple(map(CacheGroup, every, blocks)), own.block_size, length, slots)

    def all_can_capture(self, can_capture: bool) -> bool:
        """Capturing runs a step, so a stage's ranks must all do it or none."""
        group = self._links.group
        votes = self._links.exchange(can_capture and (not group or group.capturable))
        return all(votes[rank] for rank in self._links.peers)

    def own_part(self, plan: StepPlan) -> StepPlan:
        """A stage has only some of the cache's groups, and only the last one samples."""
        if (stage := self._links.stage) is None:
            return plan
        if self._groups is not None:
            plan = replace(plan, new_blocks=[plan.new_blocks[group] for group in self._groups])
        if stage.index < stage.count - 1:
            admissions = [replace(each, sampling=_noise(each.sampling)) for each in plan.admissions]
            plan = replace(plan, admissions=admissions, samples=[False] * len(plan.ids))
        return plan


def _noise(sampling: Sampling) -> Sampling:
    """All that a draft model needs, to sample as the last stage will."""
    return Sampling(
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        seed=sampling.seed,
    )
