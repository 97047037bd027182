"""The loop: schedule, execute, commit."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.engine.beams import Beams
from vllm.engine.executor import Executor
from vllm.engine.masks import Constraints, MaskedStep
from vllm.engine.stats import combined
from vllm.exceptions import EngineAsleepError, EngineDeadError, PluginError, VLLMValidationError
from vllm.plugins.kinds import EXECUTORS
from vllm.scheduler.plan import StepPlan, StepResult
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation.planner import Speculator
from vllm.types.adapters import Adapter
from vllm.types.constraint import TokenConstraint, fork
from vllm.types.messages import AdapterSource, EngineInfo, EngineOutput, EngineRequest, EngineStats
from vllm.version import __version__

logger = logging.getLogger(__name__)

_Started = tuple[StepPlan, MaskedStep | None, Callable[[], StepResult]]


class Engine:
    """Generates token ids from token ids, in the caller's thread."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.asleep = False
        self._stages = config.parallel_config.pipeline_parallel_size
        # The most steps that have been started and not committed.
        self._depth = max(self._stages, 2 if config.scheduler_config.async_scheduling else 1)
        self._in_flight: deque[_Started] = deque()
        # In time for their masks. A draft model's come back only through the whole pipeline.
        draft_model = config.speculative_config and config.speculative_config.model_config
        self._host_sees_drafts = self._stages == 1 or not draft_model
        self._stalled = False  # Whether the scheduler last found nothing to run.
        self._failure: BaseException | None = None
        self._before_sleep: EngineStats | None = None
        self._adapters = None
        executor = self._start(config)
        _log_start(config, executor.cache_layout)
        if (targets := executor.adapter_targets) is not None:
            from vllm.lora.store import AdapterStore  # It imports torch.

            self._adapters = AdapterStore(config, targets)

    def _start(self, config: EngineConfig) -> Executor:
        executor = EXECUTORS.load(config.device_config.executor)(config)
        layout = executor.cache_layout
        self._executor: Executor | None = executor
        self._speculator = Speculator(config, layout) if config.speculative_config else None
        self._scheduler = Scheduler(
            config.scheduler_config,
            layout,
            prefix_caching=config.cache_config.enable_prefix_caching,
            adapter_slots=config.lora_config.max_loras if config.lora_config else 0,
            stages=self._stages,
            drafts=self._speculator,
        )
        self._beams = Beams(self._scheduler, config)
        self._constraints = Constraints(
            self._scheduler, config.model_config.vocab_size, recurrent=bool(layout.state_slots)
        )
        self.failure_fd = executor.failure_fd
        self.supports_logits_processors = executor.supports_logits_processors
        self.info = EngineInfo(
            max_model_len=layout.max_model_len,
            block_size=layout.block_size,
            num_blocks=max((group.num_blocks for group in layout.groups), default=0),
            kernels=tuple(executor.kernels),
        )
        return executor

    def add(
        self,
        request: EngineRequest,
        constraint: TokenConstraint | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Queue a request. Its id must differ from those of all unfinished ones.

        `adapter` is from `read_adapter`, if the caller has read the request's ahead.
        """
        self._live_executor()
        adapter = adapter or (self.read_adapter(request.adapter) if request.adapter else None)
        if request.search is not None:
            return self._beams.add(request, adapter)
        self._scheduler.add(request, adapter)
        if constraint is not None:
            self._constraints.add(request, constraint)
            if self._speculator and not (self._host_sees_drafts and fork(constraint)):
                self._speculator.exclude(request.id)

    def abort(self, ids: Iterable[int]) -> None:
        """Drop requests, which give no more output. Ids that have finished are ignored."""
        for request_id in ids:
            self._scheduler.abort(request_id)
            self._beams.abort(request_id)
            self._constraints.remove(request_id)

    def read_adapter(self, source: AdapterSource) -> Adapter:
        """Safe in any thread. Raises `VLLMValidationError` if the adapter can't be used."""
        if self._adapters is None:
            raise PluginError("This engine's executor runs no LoRA adapters.")
        return self._adapters.get(source)

    def remove_adapter(self, adapter_id: int) -> bool:
        return self._adapters is not None and self._adapters.remove(adapter_id)

    def adapter_ids(self) -> set[int]:
        return self._adapters.ids() if self._adapters else set()

    def has_work(self) -> bool:
        return self._scheduler.has_requests() or bool(self._in_flight)

    def step(self, wait_for_masks: bool = False) -> list[EngineOutput]:
        """Start one step and finish one. With several in flight, it finishes an earlier one.

        A request whose grammar is slow skips steps. With `wait_for_masks` none does, so what
        each step holds depends on no clock.
        """
        executor = self._live_executor()
        self._constraints.wait_for_masks = wait_for_masks
        try:
            outputs = self._step(executor)
            if self._stalled and not (outputs or self._in_flight):
                self._constraints.wait_for_any()
            return outputs
        except BaseException as error:
            # The scheduler counts on each planned step having run, so there is no going on.
            self._failure = error
            raise

    def check(self) -> None:
        """Raise if the executor has failed between steps, which `failure_fd` announces."""
        if not self.asleep:
            self._live_executor().check()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        if self._before_sleep is None:
            return stats
        return replace(combined([self._before_sleep, stats]), cache_usage=stats.cache_usage)

    def sleep(self) -> None:
        """Give back all of the device's memory, until `wake_up`."""
        if self.asleep:
            return
        executor = self._live_executor()
        if self._scheduler.has_requests():
            raise VLLMValidationError("The engine can't sleep while requests are unfinished.")
        while self._in_flight:
            self.step()
        self._executor, self.failure_fd, self.asleep = None, None, True
        executor.close()

    def wake_up(self) -> None:
        """Load the model again, with a cache that fits what is free. A failure can be retried."""
        if not self.asleep:
            return
        length, stats = self.info.max_model_len, self.stats()
        model = replace(self.config.model_config, max_model_len=length, shrink_to_fit=False)
        self._start(replace(self.config, model_config=model))
        self._before_sleep, self.asleep = stats, False

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Refused, with False, while a request holds blocks."""
        return self._scheduler.reset_prefix_cache()

    def close(self) -> None:
        """Give back the device's memory."""
        executor, self._executor = self._executor, None
        self._in_flight.clear()
        self._constraints.clear()
        self._failure = self._adapters = None
        self.asleep = False
        if executor is not None:
            executor.close()

    def _live_executor(self) -> Executor:
        if self.asleep:
            raise EngineAsleepError
        if self._executor is None:
            raise EngineDeadError("The engine is closed. Start a new one.")
        if self._failure is not None:
            raise EngineDeadError("A step failed part-way. Start a new engine.") from self._failure
        return self._executor

    def _step(self, executor: Executor) -> list[EngineOutput]:
        in_flight = self._in_flight
        outputs: list[EngineOutput] = []
        if self._constraints:
            self._constraints.release(outputs)
        # Where a request goes on from depends on how many of its draft tokens were accepted.
        if self._stages == 1 and in_flight and in_flight[0][0].drafts:
            outputs += self._commit()
        plan = self._forward(executor)
        # The device is busy with `plan` now. Committing an earlier step before sampling means that
        # whatever limits a token knows all the tokens before it.
        if plan is None or len(in_flight) == self._depth - 1:
            outputs += self._commit()
        if plan is not None:
            self._sample(executor, plan, outputs)
        if self._depth == 1:
            outputs += self._commit()
        return outputs

    def _forward(self, executor: Executor) -> StepPlan | None:
        plan = self._scheduler.schedule()
        self._stalled = plan is None
        if plan is not None:
            if self._constraints and plan.admissions:
                self._constraints.start(plan)
            executor.forward(plan)
        return plan

    def _sample(self, executor: Executor, plan: StepPlan, outputs: list[EngineOutput]) -> None:
        masked = self._constraints.masks(plan, executor, outputs) if self._constraints else None
        self._in_flight.append((plan, masked, executor.sample(masked.masks if masked else None)))

    def _commit(self) -> list[EngineOutput]:
        if not self._in_flight:
            return []
        plan, masked, wait = self._in_flight.popleft()
        if masked is None:
            outputs = self._scheduler.commit(plan, wait())
        else:
            began, result = time.perf_counter(), wait()
            self._constraints.check(masked, result, blocked=time.perf_counter() - began)
            outputs = self._scheduler.commit(plan, result, masked.late)
            self._constraints.advance(outputs)
        return self._beams.take(outputs) if self._beams.steps else outputs


def _log_start(config: EngineConfig, layout: CacheLayout) -> None:
    model, blocks = config.model_config, max((x.num_blocks for x in layout.groups), default=0)
    types = filter(None, [str(model.dtype).removeprefix("torch."), model.quantization])
    sizes = [f"{blocks * layout.block_size:,} tokens of KV"] if blocks else []
    sizes += [f"{layout.state_slots:,} recurrent states"] if layout.state_slots else []
    logger.info(
        "vLLM %s runs %s in %s on %s, with a context of %s tokens. The cache holds %s.",
        __version__,
        model.architecture,
        " and ".join(types),
        config.device_config.platform,
        f"{layout.max_model_len:,}",
        " and ".join(sizes),
    )
