"""The loop: schedule, execute, commit."""

import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from vllm import checks
from vllm.cache.spec import CacheLayout
from vllm.config import EngineConfig
from vllm.engine.beams import Beams
from vllm.engine.connections import Connections
from vllm.engine.executor import Executor
from vllm.engine.masks import Constraints, MaskedStep
from vllm.engine.stats import combined
from vllm.engine.updates import SLEEP_TAGS, WeightUpdates
from vllm.exceptions import (
    EngineAsleepError,
    EngineDeadError,
    NotEnoughMemoryError,
    PluginError,
    VLLMValidationError,
    WeightsUnavailableError,
)
from vllm.plugins.kinds import EXECUTORS, PLATFORMS
from vllm.scheduler.plan import StepPlan, StepResult
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation.planner import Speculator
from vllm.types.adapters import Adapter
from vllm.types.constraint import TokenConstraint, fork
from vllm.types.messages import AdapterSource, EngineInfo, EngineOutput, EngineRequest, EngineStats
from vllm.version import __version__

if TYPE_CHECKING:
    from vllm.engine.worker import Worker

logger = logging.getLogger(__name__)

_Started = tuple[StepPlan, MaskedStep | None, Callable[[], StepResult]]


class Engine(WeightUpdates):
    """Generates token ids from token ids, in the caller's thread."""

    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.paused = False
        self._keeps_kv = False  # Whether paused requests go on from KV that older weights gave.
        self._sleeping: set[str] = set()  # Of SLEEP_TAGS.
        self._as_started = True  # Whether a new executor would be the same as this one.
        self._undelivered: list[EngineOutput] = []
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
        connected = config.connector_config or config.events_config
        self._connections = Connections() if connected else None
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
        if self._connections is not None:
            self._connections.attach(config, executor, self._scheduler)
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
        self._check_takes_requests()
        if request.search and self.config.model_config.logprobs_mode.endswith("logits"):
            checks.reject("use_beam_search", "needs logprobs, and logprobs_mode asks for logits.")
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
        runnable = not (self.paused or self._sleeping or self.refusal)
        if runnable and self._connections is not None and self._connections.has_work():
            return True
        return (runnable and self._scheduler.has_requests()) or bool(
            self._in_flight or self._undelivered
        )

    def step(self, wait_for_masks: bool = False) -> list[EngineOutput]:
        """Start one step and finish one. With several in flight, it finishes an earlier one.

        A request whose grammar is slow skips steps. With `wait_for_masks` none does, so what
        each step holds depends on no clock.
        """
        executor = self._live_executor()
        self._notice_updates()
        if self._undelivered or self.paused:
            outputs, self._undelivered = self._undelivered, []
            return outputs
        if self._sleeping or self.refusal:
            self._check_takes_requests()
        self._constraints.wait_for_masks = wait_for_masks or executor.lockstep
        try:
            outputs = self._step(executor)
            if self._connections is not None:
                idle = self._stalled and not self._in_flight
                outputs = self._connections.after_step(outputs, idle)
            if self._stalled and not (outputs or self._in_flight):
                self._constraints.wait_for_any()
            return outputs
        except BaseException as error:
            # The scheduler counts on each planned step having run, so there is no going on.
            self._failure = error
            raise

    def check(self) -> None:
        """Raise if the executor has failed between steps, which `failure_fd` announces."""
        if self._executor is not None or not self.asleep:
            self._live_executor().check()

    def stats(self) -> EngineStats:
        stats = self._scheduler.stats()
        if self._before_sleep is None:
            return stats
        return replace(combined([self._before_sleep, stats]), cache_usage=stats.cache_usage)

    @property
    def asleep(self) -> bool:
        """Until both the weights and the cache are back."""
        return bool(self._sleeping)

    def pause(self, clear_cache: bool = True) -> None:
        """Run no step until `resume`. Requests stay, and new ones queue.

        Unless `clear_cache`, those that are running keep their KV, even if the weights change.
        """
        self.check()
        self._drain()
        self.paused, self._keeps_kv = True, not clear_cache
        if clear_cache:
            self.reset_prefix_cache(reset_running_requests=True)
            self.reset_encoder_cache()

    def resume(self) -> None:
        self._notice_updates()
        self.paused = self._keeps_kv = False

    def sleep(self, level: int = 1, keep_requests: bool = False) -> None:
        """Free the cache, and move the weights to the host, or at level 2 drop them.

        With `keep_requests`, unfinished ones are computed again after `wake_up`.
        """
        if self._executor is None and self.asleep:
            return
        executor = self._live_executor()
        self._notice_updates()
        if self.config.nodes_config is not None:
            raise VLLMValidationError("An engine on several machines can't sleep.")
        platform = self.config.device_config.platform
        in_place = executor.has_controls and PLATFORMS.load(platform).can_release
        if self._scheduler.has_requests() and not (in_place and (keep_requests or self.paused)):
            raise VLLMValidationError("The engine can't sleep while requests are unfinished.")
        self._drain()
        if not in_place:
            if not self._as_started:
                raise PluginError(f"The platform {platform!r} would lose updated weights in sleep.")
            return self._stop(executor)
        self._scheduler.drop_prefixes(preempt=True)
        self._sleeping = set(SLEEP_TAGS)
        executor.on_ranks("sleep", level)
        self._settle(executor)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Bring back some of SLEEP_TAGS, or all. A failure can be retried.

        Weights that were dropped are read from the model's files only if they were never updated.
        """
        if not (waking := self._sleeping.intersection(tags or SLEEP_TAGS)):
            return
        if self._executor is None:
            return self._restart()
        executor = self._live_executor()
        self._notice_updates()
        try:
            try:
                executor.on_ranks("wake_up", waking)
            finally:
                self._settle(executor)
        except NotEnoughMemoryError:
            if not self._as_started or executor.lockstep or self._scheduler.has_requests():
                raise
        else:
            if waking == self._sleeping:
                executor.on_ranks("capture")
            self._sleeping -= waking
            return
        self._stop(executor)  # A smaller cache may fit.
        self._restart()

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forget every cached prefix. Refused, with False, while a request holds blocks.

        With `reset_running_requests`, those give theirs up, and are computed again.
        """
        if reset_running_requests:
            self._drain()
            self._scheduler.drop_prefixes(preempt=True)
        if (done := self._scheduler.reset_prefix_cache()) and self._connections is not None:
            self._connections.reset()
        return done

    def reset_encoder_cache(self) -> None:
        """Forget what an encoder has made of images. An update does so by itself."""
        if self._executor is not None and self._executor.has_controls:
            self._drain()
            self._live_executor().on_ranks("forget")

    def worker(self) -> "Worker":
        """Only if the model runs in this process."""
        if (control := self._live_executor().control) is None:
            raise PluginError("The workers aren't in this process. Use collective_rpc.")
        control.reloader.ledger.touch()  # The caller may write to any tensor.
        return control.worker

    def close(self) -> None:
        """Give back the device's memory."""
        executor, self._executor = self._executor, None
        self._in_flight.clear()
        self._constraints.clear()
        if self._connections is not None:
            self._connections.close()
        self._failure = self._adapters = None
        self._sleeping.clear()
        self._undelivered.clear()
        if executor is not None:
            executor.close()

    def _live_executor(self) -> Executor:
        if self._executor is None:
            if self.asleep:
                raise EngineAsleepError
            raise EngineDeadError("The engine is closed. Start a new one.")
        if self._failure is not None:
            raise EngineDeadError("A step failed part-way. Start a new engine.") from self._failure
        return self._executor

    def _check_takes_requests(self) -> None:
        """A paused engine queues them whatever its state. One that is half awake wakes fully."""
        self._live_executor()
        self._notice_updates()
        if self.paused:
            return
        if len(self._sleeping) == len(SLEEP_TAGS):
            raise EngineAsleepError
        if "weights" in self._sleeping or not self.refusal:
            self.wake_up()
        if self.refusal:
            raise WeightsUnavailableError(self.refusal.reason)

    @contextmanager
    def _between_steps(self) -> Iterator[Executor]:
        executor = self._live_executor()
        self._drain()
        self._as_started = False
        try:
            yield executor
        finally:
            if executor.has_controls:
                self._settle(executor)

    def _notice_updates(self) -> None:
        """Those of a caller who has reached a worker in this process, and gone round the engine."""
        executor = self._executor
        if executor and executor.control and executor.control.reloader.ledger.changed:
            with self._between_steps():
                pass

    def _settle(self, executor: Executor) -> None:
        try:
            statuses, failed = executor.on_ranks("settle"), False
        except Exception:  # The new weights can't be used, which a rank that lives will now say.
            statuses, failed = executor.on_ranks("settle"), True
        self._updating = any(each.updating for each in statuses)
        self.refusal = next((each.refusal for each in statuses if each.refusal), None)
        if changed := failed or any(each.changed for each in statuses):
            self._scheduler.drop_prefixes(preempt=not self._keeps_kv)
        if self._connections is not None:
            self._connections.after_control(changed)

    def _drain(self) -> None:
        try:
            while self._in_flight:
                self._undelivered += self._commit()
            if self._connections is not None:
                self._undelivered = self._connections.drain(self._undelivered)
        except BaseException as error:
            self._failure = error
            raise

    def _stop(self, executor: Executor) -> None:
        """Sleep with no executor at all."""
        self._executor, self.failure_fd, self._sleeping = None, None, set(SLEEP_TAGS)
        self.refusal = None
        if self._connections is not None:
            self._connections.detach()
        executor.close()

    def _restart(self) -> None:
        """From the model's files, with a cache that fits what is free."""
        length, stats = self.info.max_model_len, self.stats()
        model = replace(self.config.model_config, max_model_len=length, shrink_to_fit=False)
        self._start(replace(self.config, model_config=model))
        self._before_sleep = stats
        self._sleeping.clear()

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
        " and ".join(sizes) or "only the requests that are running",
    )
