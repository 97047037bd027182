"""What a rank does with the engine's calls."""

import logging
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch.distributed as dist

from vllm.api import (
    PLATFORMS,
    AdapterTargets,
    CacheLayout,
    EngineConfig,
    Links,
    Platform,
    RankControl,
    StepPlan,
    StepResult,
    TokenMasks,
    adapter_targets,
    exceptions,
    rank_runner,
)


class RankError(exceptions.EngineDeadError):
    """A rank has failed. The message has its traceback, if it left one."""


class Loaded(NamedTuple):
    layout: CacheLayout
    kernels: list[str]
    adapter_targets: AdapterTargets | None


class Worker:
    def __init__(
        self, config: EngineConfig, platform: Platform, links: Links, local_rank: int = 0
    ) -> None:
        self._runner = rank_runner(config, platform, links)
        self._rank = links.rank
        self._control = RankControl(config, platform, self._runner, links.rank, local_rank)
        self._last_stage = links.stage is None or links.stage.index == links.stage.count - 1

    def loaded(self) -> Loaded:
        return Loaded(
            self._runner.cache.layout, self._runner.kernels, adapter_targets(self._runner)
        )

    def forward(self, plan: StepPlan) -> None:
        self._runner.forward(plan)
        if not self._last_stage:  # It has nothing to sample, and the engine won't ask it to.
            self._runner.sample(None)

    def draft_tokens(self) -> dict[int, list[int]]:
        return self._runner.draft_tokens()

    def sample(self, masks: TokenMasks | None) -> None:
        self._wait: Callable[[], StepResult] = self._runner.sample(masks)

    def result(self) -> StepResult:
        """Of the step that was sampled last."""
        return self._wait()

    def control(self, call: bytes) -> None:
        """Its errors are the caller's to handle, so they wait for `outcome` as a result does."""
        try:
            method, args = cloudpickle.loads(call)
            self._outcome = cloudpickle.dumps((getattr(self._control, method)(*args), None))
        except Exception as error:
            self._outcome = cloudpickle.dumps((None, _portable(self._rank, error)))

    def outcome(self) -> bytes:
        return vars(self).pop("_outcome")


def _portable(rank: int, error: Exception) -> Exception:
    trace = "".join(traceback.format_exception(error)).rstrip()
    try:
        copy = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"On rank {rank}:\n{trace}")
    return copy


def start_worker(config: EngineConfig, rank: int, index: int, count: int, store: Any) -> Worker:
    """In a process that is this rank's alone, as number `index` of its machine's `count`."""
    parallel = config.parallel_config
    debugging = logging.getLogger("vllm").isEnabledFor(logging.DEBUG)
    if rank % parallel.tensor_parallel_size and not debugging:
        logging.disable(logging.WARNING)  # Its stage's first rank says the same.
    platform = PLATFORMS.load(config.device_config.platform).for_rank(index, count)
    dist.init_process_group(
        platform.collectives, store=store, rank=rank, world_size=parallel.world_size
    )
    return Worker(config, platform, Links(config, platform, rank, store), index)


def failure_of(rank: int, error: BaseException) -> Exception:
    """What the engine should raise for a rank's error. It can be pickled."""
    if isinstance(error, Exception) and type(error).__module__ == exceptions.__name__:
        return error  # Ours explain themselves.
    return RankError(f"Rank {rank} failed.\n{''.join(traceback.format_exception(error)).rstrip()}")
