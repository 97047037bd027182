"""Whether a model fits a card, what it then holds, and how fast it can be at most."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from vllm.api import (
    PLATFORMS,
    QUANTIZATION_METHODS,
    CacheLayout,
    Card,
    EngineArgs,
    EngineConfig,
    NotEnoughMemoryError,
    plan_cache,
)
from vllm_tools.planning.cards import stand_in
from vllm_tools.planning.footprint import Footprint, footprint

_LENGTHS = 1024, 4096, 16384, 65536
_RANKS = (2, 1), (4, 1), (8, 1), (8, 2), (8, 4), (8, 8)  # Tensor and pipeline sizes.


@dataclass
class Load:
    length: int  # Of each request, prompt and output together.
    requests: int
    tokens_per_second: float  # The most, when all are at that length.


@dataclass
class CapacityPlan:
    """Bytes are for each device."""

    weight_bytes: int
    step_bytes: int
    cache_bytes: int = 0
    wanted_length: int = 0
    max_model_len: int = 0  # 0 if it can't start.
    single_tokens_per_second: float = 0
    prompt_tokens_per_second: float = 0
    loads: list[Load] = field(default_factory=list)

    @property
    def fits(self) -> bool:
        return self.max_model_len == self.wanted_length


class Planner:
    def __init__(self, card: Card) -> None:
        self._card, self._platform = card, stand_in(card)

    def plan(self, args: EngineArgs) -> CapacityPlan:
        card = self._card
        PLATFORMS.register("stand-in", self._platform)
        args = replace(args, device="stand-in", attention_backend="reference")
        config = replace(args, skip_tokenizer_init=True).create_engine_config(serving=True)
        sizes = footprint(config, self._platform())
        weights, cache = sizes.weights.total(), config.cache_config
        plan = CapacityPlan(
            weights, sizes.step_bytes, wanted_length=config.model_config.max_model_len
        )
        room = int(card.memory * (cache.gpu_memory_utilization or 1)) - weights - sizes.step_bytes
        budget = cache.kv_cache_memory_bytes or int(room * card.cache_share)
        with suppress(NotEnoughMemoryError):
            if room > 0 and budget <= room:
                self._fill(
                    plan,
                    config,
                    sizes,
                    plan_cache(
                        config, sizes.block_bytes, budget, sizes.slot_bytes, sizes.cross_bytes
                    ),
                )
        return plan

    def remedies(self, args: EngineArgs) -> Iterator[tuple[dict[str, Any], CapacityPlan]]:
        """Changes of arguments under which the whole context fits, the least of each kind."""
        methods = {QUANTIZATION_METHODS.load(name): name for name in QUANTIZATION_METHODS.names()}
        kinds: list[list[dict[str, Any]]] = [[{"kv_cache_dtype": "fp8"}]]
        for name in methods.values():
            kinds.append([{"quantization": name}, {"quantization": name, "kv_cache_dtype": "fp8"}])
        kinds.append([{"tensor_parallel_size": t, "pipeline_parallel_size": p} for t, p in _RANKS])
        for changes in kinds:
            for change in changes:
                with suppress(ValueError):  # The model or the card can't have it.
                    if (plan := self.plan(replace(args, **change))).fits:
                        yield {name: x for name, x in change.items() if x != 1}, plan
                        break

    def _fill(
        self, plan: CapacityPlan, config: EngineConfig, sizes: Footprint, layout: CacheLayout
    ) -> None:
        card, stages = self._card, config.parallel_config.pipeline_parallel_size
        num_blocks = {group.retention: group.num_blocks for group in layout.groups}
        plan.max_model_len = layout.max_model_len
        plan.cache_bytes = sum(
            num_blocks[retention] * size for retention, size in sizes.block_bytes.items()
        )
        plan.cache_bytes += layout.state_slots * sizes.slot_bytes
        plan.cache_bytes += layout.cross_slots * sizes.cross_bytes
        plan.single_tokens_per_second = card.bandwidth / sizes.weights_read(1) / stages
        plan.prompt_tokens_per_second = card.flops / max(sizes.flops, 1)
        for length in *(x for x in _LENGTHS if x < layout.max_model_len), layout.max_model_len:
            blocks = {
                retention: retention.max_blocks(length, 1, layout.block_size)
                for retention in num_blocks
            }
            limits = [num_blocks[retention] // count for retention, count in blocks.items()]
            limits += filter(None, [config.scheduler_config.max_num_seqs, layout.state_slots])
            batch = -(-min(limits) // stages)
            own = sum(sizes.block_bytes[retention] * count for retention, count in blocks.items())
            read = sizes.weights_read(batch) + batch * (own + sizes.slot_bytes + sizes.cross_bytes)
            seconds = max(read / card.bandwidth, batch * sizes.flops / card.flops)
            plan.loads.append(Load(length, min(limits), min(limits) / stages / seconds))
