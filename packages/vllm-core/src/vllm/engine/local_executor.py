"""Runs steps on one device, in this process."""

import gc
from collections.abc import Callable

from vllm.config import EngineConfig
from vllm.engine.assembly import adapter_targets, assemble_runner
from vllm.engine.control import RankControl
from vllm.engine.executor import Executor
from vllm.engine.worker import worker_class
from vllm.layers.model import build_model
from vllm.ops.base import OpBinder
from vllm.ops.hooks import offered_kernels
from vllm.platform import Platform
from vllm.plugins.kinds import PLATFORMS
from vllm.runner.runner import Runner
from vllm.scheduler.plan import StepPlan, StepResult, TokenMasks


def open_platform(config: EngineConfig) -> Platform:
    """On the device of this engine's replica."""
    kind, parallel = PLATFORMS.load(config.device_config.platform), config.parallel_config
    return kind() if parallel.replica is None else kind.for_rank(parallel.replica, parallel.devices)


class LocalExecutor(Executor):
    has_controls = True
    rank = local_rank = 0

    def __init__(self, config: EngineConfig) -> None:
        worker_class(config)  # It is quick to fail.
        self._platform = self.open_platform(config)
        try:
            self._runner = self.make_runner(config, self._platform)
            self.control = RankControl(
                config, self._platform, self._runner, self.rank, self.local_rank
            )
        except BaseException:
            self._platform.close()
            raise
        self.cache_layout = self._runner.cache.layout
        self.kernels = self._runner.kernels
        self.adapter_targets = adapter_targets(self._runner)

    def open_platform(self, config: EngineConfig) -> Platform:
        return open_platform(config)

    def make_runner(self, config: EngineConfig, platform: Platform) -> Runner:
        ops = OpBinder(platform, offered_kernels(platform))
        return assemble_runner(config, platform, ops, build_model(config, platform, ops))

    def forward(self, plan: StepPlan) -> None:
        self._runner.forward(plan)

    def draft_tokens(self) -> dict[int, list[int]]:
        return self._runner.draft_tokens()

    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        return self._runner.sample(masks)

    def close(self) -> None:
        self.on_ranks("disconnect")
        self.control = None
        del self._runner
        gc.collect()
        self._platform.close()
