"""The `external_launcher` executor: each process that torchrun started is a rank."""

from typing import Any

import torch.distributed as dist

from vllm.api import (
    PLATFORMS,
    EngineConfig,
    Links,
    LocalExecutor,
    Platform,
    Runner,
    check_division,
    checks,
    rank_runner,
)


class _LauncherLinks(Links):
    """Each run of `tensor_parallel_size` of the launcher's processes holds one model."""

    def __init__(self, config: EngineConfig, platform: Platform) -> None:
        width = config.parallel_config.tensor_parallel_size
        if not dist.is_initialized():
            dist.init_process_group(platform.collectives)
        self._handle, _ = dist.new_subgroups(width, backend=platform.collectives)
        store = dist.PrefixStore("vllm", self._handle.get_group_store())
        super().__init__(config, platform, self._handle.rank(), store)

    def connect(self, ranks: range) -> Any:
        return self._handle


class ExternalLauncherExecutor(LocalExecutor):
    """Each process has an engine of its own. Those of one model must be given the same calls.

    They then plan the same steps and sample the same tokens, so no plan is ever sent.
    """

    @classmethod
    def check_parallel(cls, config: EngineConfig) -> None:
        parallel, speculation = config.parallel_config, config.speculative_config
        for name in "pipeline_parallel_size", "data_parallel_size":
            if (size := getattr(parallel, name)) > 1:
                checks.refuse(name, size, "1 with external_launcher")
        launched = (
            dist.get_world_size() if dist.is_initialized() else checks.env_int("WORLD_SIZE", 1)
        )
        if launched % parallel.tensor_parallel_size:
            expected = f"a divisor of {launched}, the number of processes that were launched"
            checks.refuse("tensor_parallel_size", parallel.tensor_parallel_size, expected)
        if speculation and speculation.adaptive:
            expected = "false with external_launcher, as each rank would go by its own clock"
            checks.refuse("speculative_config.adaptive", True, expected)
        check_division(config)

    def open_platform(self, config: EngineConfig) -> Platform:
        kind = PLATFORMS.load(config.device_config.platform)
        self.local_rank = checks.env_int("LOCAL_RANK", 0)
        count = max(checks.env_int("LOCAL_WORLD_SIZE", 1), self.local_rank + 1)
        if count == 1:
            return kind()
        return kind.for_rank(
            self.local_rank % kind.device_count(), count
        )  # It may see only its own.

    def make_runner(self, config: EngineConfig, platform: Platform) -> Runner:
        if config.parallel_config.world_size == 1:
            return super().make_runner(config, platform)
        links = _LauncherLinks(config, platform)
        self.rank, self.lockstep = links.rank, True
        if len(set(links.exchange(config.model_config.seed))) > 1:
            checks.reject(
                "seed", "must be the same on all ranks of a model, or their samples differ."
            )
        return rank_runner(config, platform, links)
