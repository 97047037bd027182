"""What `AsyncLLM` offers a trainer: pausing, sleep, calls into workers, and new weights."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import chain
from typing import Any

from vllm.api import FrontEnd, WeightsUnavailableError, checks
from vllm_serve.engine.process import EngineProcess
from vllm_serve.engine.replicas import Replicas


class TrainedFrontEnd(FrontEnd, ABC):
    _process: EngineProcess | Replicas
    _switching: asyncio.Lock
    _draining: asyncio.Event | None = None  # New requests wait for it, short of the engine.
    _weight_version = "default"

    @abstractmethod
    def _listen(self) -> None: ...

    @abstractmethod
    def _cancel(self, ids: list[str]) -> None: ...

    @abstractmethod
    def _fail_requests(self, error: Exception) -> None:
        """End every unfinished one with an error."""

    async def pause_generation(
        self,
        *,
        mode: str = "abort",
        wait_for_inflight_requests: bool = False,
        clear_cache: bool = True,
    ) -> None:
        """Run no step until `resume_generation`. New requests queue meanwhile.

        `mode` says whether to "abort" unfinished ones, "wait" for them, or "keep" them. Kept ones
        are computed again on resuming, unless `clear_cache` is off.
        """
        mode = self._check_pause_mode("wait" if wait_for_inflight_requests else mode)
        self._listen()
        async with self._switching, self._drained(mode):
            await self._process.call("pause", bool(clear_cache))
            self._paused = True

    async def resume_generation(self) -> None:
        self._listen()
        async with self._switching:
            await self._process.call("resume")
            self._paused = False
            await self._fail_if_stuck()

    async def is_paused(self) -> bool:
        return self._paused

    async def wait_for_requests_to_drain(self, drain_timeout: float = 300) -> None:
        async with asyncio.timeout(drain_timeout):
            while self.get_num_unfinished_requests():
                await asyncio.sleep(0.02)

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Free the cache, and move the weights to the host, or at level 2 drop them.

        New requests are refused, unless it is paused. `mode` is as for `pause_generation`.
        """
        self._check_sleep_level(level)
        self._check_pause_mode(mode)
        self._listen()
        async with self._switching:
            before, self._asleep = self._asleep, True
            try:
                async with self._drained(mode):
                    await self._process.call("sleep", level, mode == "keep")
            except BaseException:
                self._asleep = before
                raise

    async def wake_up(self, tags: list[str] | None = None) -> None:
        """Bring back the "weights", the "kv_cache", or both."""
        listed = self._check_wake_tags(tags)
        self._listen()
        async with self._switching:
            await self._process.call("wake_up", listed)
            self._asleep = False
            await self._fail_if_stuck()

    @property
    def refuses_for_sleep(self) -> bool:
        """Known without asking the engine, which may be busy with a transfer, or dead."""
        return self._asleep

    async def is_sleeping(self) -> bool:
        """Until both are back."""
        self._listen()
        return self._asleep or await self._process.call("is_sleeping")

    async def collective_rpc(
        self,
        method: str | Callable[..., Any],
        timeout: float | None = None,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> list[Any]:
        """Call a method of each rank's worker, or a function that takes the worker first."""
        return list(chain(*await self._call("collective_rpc", method, timeout, args, kwargs)))

    async def apply_model(self, func: Callable[[Any], Any]) -> list[Any]:
        return await self.collective_rpc("apply_model", args=(func,))

    async def load_weights(self, weights: Any) -> set[str]:
        """As `LLM.load_weights`. They are all copied to the host, so send a few at a time."""
        pairs = weights.items() if isinstance(weights, Mapping) else weights
        copies = [(name, tensor.detach().to("cpu", copy=True)) for name, tensor in pairs]
        return (await self._call("load_weights", copies))[0]

    async def init_weight_transfer_engine(self, request: Any) -> None:
        """Join the process group of a trainer, which `request`'s `init_info` describes."""
        await self._call("init_weight_transfer_engine", request)

    async def shutdown_weight_transfer_engine(self) -> None:
        await self._call("shutdown_weight_transfer_engine")

    async def start_weight_update(self, is_checkpoint_format: bool = True) -> None:
        """Nothing is generated until `finish_weight_update`."""
        if not is_checkpoint_format:
            checks.unsupported("is_checkpoint_format", "update in a kernel's own layout")
        await self._call("start_weight_update")

    async def update_weights(self, request: Any) -> None:
        """Receive the tensors that `request`'s `update_info` lists, from the trainer's group."""
        await self._call("update_weights", request)

    async def finish_weight_update(self, weight_version: str | None = None) -> None:
        await self._call("finish_weight_update")
        if weight_version is not None:
            await self.update_weight_version(weight_version)

    async def update_weight_version(self, new_version: str) -> None:
        self._weight_version = checks.text("new_version", new_version)

    async def get_weight_version(self) -> str:
        """The trainer's own label for the weights."""
        return self._weight_version

    async def reset_encoder_cache(self) -> None:
        self._listen()
        await self._process.call("reset_encoder_cache")

    reset_mm_cache = reset_encoder_cache

    async def _call(self, method: str, *args: Any) -> list[Any]:
        self._listen()
        try:
            return await self._process.call_each(method, *args)
        finally:
            await self._fail_if_stuck()

    async def _fail_if_stuck(self) -> None:
        """Requests would wait for ever for weights that nothing is bringing."""
        if self._paused or self._process.error or not self.get_num_unfinished_requests():
            return
        if not await self.is_sleeping() and (reason := await self._process.call("fault")):
            self._fail_requests(WeightsUnavailableError(reason))

    @asynccontextmanager
    async def _drained(self, mode: str) -> AsyncIterator[None]:
        """Entered once the unfinished requests are dealt with. New ones wait until it is left."""
        self._draining = draining = asyncio.Event()
        try:
            ids = self.unfinished_request_ids()
            if mode == "abort":
                self._cancel(ids)
            elif (
                mode == "wait" and not self._paused and not await self._process.call("is_sleeping")
            ):
                while ids := list(filter(self.is_unfinished, ids)):
                    await asyncio.sleep(0.02)
            yield
        finally:
            self._draining = None
            draining.set()
