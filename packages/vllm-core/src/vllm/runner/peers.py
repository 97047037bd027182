"""What a runner must settle with those of other ranks."""

from vllm.cache.sizing import plan_cache, plan_own_cache
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.runner.cache import DeviceCache
from vllm.scheduler.plan import StepPlan


class Peers:
    """These are the answers for a runner that has the whole model."""

    rank = 0

    def cache_layout(self, config: EngineConfig, cache: DeviceCache, budget: int) -> CacheLayout:
        if not cache.batches:
            return plan_own_cache(config, cache.token_bytes, budget)
        return plan_cache(config, cache.block_bytes, budget, cache.slot_bytes, cache.cross_bytes)

    def all_can_capture(self, can_capture: bool) -> bool:
        """Every rank must ask this equally often."""
        return can_capture

    def own_part(self, plan: StepPlan) -> StepPlan:
        return plan
