"""Runs each step on several ranks."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from socket import socketpair
from typing import Any, NoReturn

import cloudpickle

from vllm.api import (
    AdapterTargets,
    EngineConfig,
    Executor,
    StepPlan,
    StepResult,
    TokenMasks,
    checks,
)
from vllm_distributed.worker import Loaded, RankError


class Ranks(ABC):
    """Processes that each load a `Worker`, and then call its methods in the order asked.

    One that fails must go on living, so that it isn't taken for dead and the others don't fail too.
    """

    @abstractmethod
    def start(self, config: EngineConfig) -> None: ...

    @abstractmethod
    def tell(self, ranks: Sequence[int], method: str, *args: Any) -> None:
        """Don't wait for the call to be made."""

    @abstractmethod
    def ask(self, rank: int, method: str) -> Callable[[float | None], Any]:
        """The function returned waits up to some seconds for the result, or raises TimeoutError.

        A rank's results are taken in order. Once `kill` is called, waiting ends with an error.
        """

    @abstractmethod
    def wait_for_failure(self) -> Exception:
        """The first rank's to fail or die. Called once, in a thread of its own."""

    @abstractmethod
    def kill(self) -> None:
        """Safe in any thread, and more than once."""

    @abstractmethod
    def close(self) -> None:
        """Called once, after `kill`, when nothing else is using this."""


class _FailureMonitor(threading.Thread):
    """Kills all ranks as soon as one fails, since the others would wait for it for ever."""

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(name="vllm-ranks", daemon=True)
        self.failure: Exception | None = None
        self.failure_socket, self._other_end = socketpair()
        self._ranks = ranks

    def run(self) -> None:
        with self._other_end:
            try:
                self.failure = self._ranks.wait_for_failure()
            except Exception as error:
                self.failure = error
            self._ranks.kill()

    def close(self) -> None:
        self._ranks.kill()
        if self.is_alive() and self is not threading.current_thread():
            self.join()
        self._ranks.close()
        self.failure_socket.close()
        self._other_end.close()


class RanksExecutor(Executor):
    """Sends each rank the plan, which holds only what has changed since the step before."""

    supports_logits_processors = False
    has_controls = True
    _timed_out: RankError | None = None
    make_ranks: Callable[[], Ranks]

    def __init__(self, config: EngineConfig) -> None:
        parallel = config.parallel_config
        self._all = range(parallel.world_size)
        last_stage = self._all[-parallel.tensor_parallel_size :]
        # A draft model runs on every rank, and goes on from the tokens sampled there.
        self._samplers = last_stage if config.speculative_config else last_stage[:1]
        speculation = config.speculative_config
        self._has_draft_model = speculation is not None and speculation.model_config is not None
        self._overlaps = config.scheduler_config.async_scheduling and last_stage == self._all
        self._seconds = checks.env_int("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", 300) or None
        self._ranks = self.make_ranks()
        self._monitor = _FailureMonitor(self._ranks)
        self._close = weakref.finalize(self, self._monitor.close)
        self.failure_fd = self._monitor.failure_socket.fileno()
        try:
            self._ranks.start(config)
            self._monitor.start()
            parts: list[Loaded] = [self._ask(rank, "loaded", None)() for rank in self._all]
        except BaseException:
            self.close()
            raise
        # Only the stages with a layer whose RoPE depends on the length know of it.
        self.cache_layout = max((x.layout for x in parts), key=lambda x: x.rope_original_length)
        self.kernels = list(dict.fromkeys(line for part in parts for line in part.kernels))
        if targets := [part.adapter_targets for part in parts if part.adapter_targets]:
            self.adapter_targets = AdapterTargets(
                sizes={name: x for each in targets for name, x in each.sizes.items()},
                renames=targets[0].renames,
                replaceable={name: x for each in targets for name, x in each.replaceable.items()},
                tied=targets[-1].tied,
            )

    def forward(self, plan: StepPlan) -> None:
        self.check()
        self._guarded(self._ranks.tell, self._all, "forward", plan)

    def draft_tokens(self) -> dict[int, list[int]]:
        if not self._has_draft_model:
            return {}
        return self._ask(self._samplers[0], "draft_tokens", self._seconds)()

    def sample(self, masks: TokenMasks | None) -> Callable[[], StepResult]:
        self._guarded(self._ranks.tell, self._samplers, "sample", masks)
        if self._overlaps:  # The rank must start the next step before it waits for this one.
            return lambda: self._ask(self._samplers[0], "result", self._seconds)()
        return self._ask(self._samplers[0], "result", self._seconds)

    def on_ranks(self, method: str, *args: Any, timeout: float | None = None) -> list[Any]:
        """Ranks that outlast `timeout` can't be called back, so that ends the engine."""
        self.check()
        self._guarded(self._ranks.tell, self._all, "control", cloudpickle.dumps((method, args)))
        waits = [self._guarded(self._ranks.ask, rank, "outcome") for rank in self._all]
        try:
            answers = [wait(timeout) for wait in waits]
        except TimeoutError:
            self._ranks.kill()
            self._timed_out = RankError(f"The ranks did not answer a call in {timeout} s.")
            raise self._timed_out from None
        except Exception as error:
            self._fail(error)
        except BaseException:  # The answers would be taken for those of the next call.
            self._ranks.kill()
            raise
        outcomes = list(map(cloudpickle.loads, answers))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def check(self) -> None:
        if self._timed_out is not None:
            raise self._timed_out
        if self._monitor.failure is not None:
            self._fail(self._monitor.failure)

    def close(self) -> None:
        self._close()

    def _ask(self, rank: int, method: str, seconds: float | None) -> Callable[[], Any]:
        wait = self._guarded(self._ranks.ask, rank, method)
        return lambda: self._guarded(wait, seconds)

    def _guarded(self, call: Callable[..., Any], *args: Any) -> Any:
        try:
            return call(*args)
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> NoReturn:
        """`error` mostly just shows that some rank has failed, and the monitor knows why."""
        if isinstance(error, TimeoutError):
            error = RankError(
                f"The ranks did not finish a step in {self._seconds} s. If they are only slow, "
                "raise VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS."
            )
        else:
            self._monitor.join(10)
        failure = self._monitor.failure or error
        self._ranks.kill()
        raise failure from None
