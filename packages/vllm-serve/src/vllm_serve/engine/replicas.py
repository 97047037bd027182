"""Data parallelism: several engines' processes in the place of one."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import Any

from vllm.api import EngineConfig, EngineDeadError, EngineInfo
from vllm_serve.engine import wire
from vllm_serve.engine.process import EngineProcess
from vllm_serve.engine.router import ReplicaRouter

_BLOCKS_IF_NONE = 4096  # A recurrent model's prefixes lie in slots.
# The calls that go to every replica, and how their answers become one. The first gets the others.
_MERGES: dict[str, Callable[[Any], Any]] = {
    "reset_prefix_cache": all,
    "sleep": any,
    "wake_up": any,
    "is_sleeping": any,
    "pause": any,
    "resume": any,
    "fault": lambda answers: next(filter(None, answers), None),
    "reset_encoder_cache": any,
    "remove_adapter": any,
    "adapter_ids": lambda answers: set(chain(*answers)),
}


class Replicas:
    """Has the methods of `EngineProcess`. The replicas share nothing, but all end with any one."""

    def __init__(self, first: EngineProcess) -> None:
        self.error: EngineDeadError | None = None
        self._all = [first]

    def load(self, config: EngineConfig) -> None:
        parallel, self._caching = config.parallel_config, config.cache_config.enable_prefix_caching
        while len(self._all) < parallel.data_parallel_size:
            self._all.append(EngineProcess())
        for replica, process in enumerate(self._all):
            process.load(replace(config, parallel_config=replace(parallel, replica=replica)))

    def wait_until_ready(self, seconds: int | None) -> EngineInfo:
        infos = [process.wait_until_ready(seconds) for process in self._all]
        info = min(infos, key=lambda each: (each.max_model_len, each.num_blocks))
        blocks = (info.num_blocks or _BLOCKS_IF_NONE) if self._caching else 0
        self._router = ReplicaRouter(len(infos), info.block_size, blocks)
        return info

    def listen(
        self,
        on_steps: Callable[[list[wire.StepOutputs]], None],
        on_death: Callable[[EngineDeadError], None],
    ) -> None:
        self._on_steps, self._on_death = on_steps, on_death
        for process in self._all:
            process.listen(self._take_steps, self._take_death)

    def add(
        self, prompts: list[wire.Sequences], adapter: wire.AdapterSource | None = None
    ) -> asyncio.Future[Any]:
        """If some replica refuses its part, the caller must abort the rest."""
        self.check()
        by_replica: dict[EngineProcess, list[wire.Sequences]] = defaultdict(list)
        for prompt in prompts:
            replica = self._router.route(prompt.first, (other for other, _ in prompt.others))
            by_replica[self._all[replica]].append(prompt)
            if prompt.first.adapter and prompt.first.adapter.reload:  # All must read it again.
                adapter = prompt.first.adapter
        asked = self._all if adapter else list(by_replica)
        return asyncio.gather(*(process.add(by_replica[process], adapter) for process in asked))

    async def call(self, method: str, *args: Any) -> Any:
        self.check()
        if method in ("reset_prefix_cache", "sleep"):
            self._router.reset_prefix_cache()
        asked = self._all if method in _MERGES else self._all[:1]
        answers = await asyncio.gather(*(process.call(method, *args) for process in asked))
        return _MERGES[method](answers) if method in _MERGES else answers[0]

    async def call_each(self, method: str, *args: Any) -> list[Any]:
        """All have answered before the first error is raised."""
        self.check()
        self._router.reset_prefix_cache()
        calls = (process.call_each(method, *args) for process in self._all)
        results = []
        for answer in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(answer, BaseException):
                raise answer
            results += answer
        return results

    def abort(self, ids: list[int]) -> None:
        by_replica: dict[int, list[int]] = defaultdict(list)
        for sequence in ids:
            if (replica := self._router.release(sequence)) is not None:
                by_replica[replica].append(sequence)
        for replica, own_ids in by_replica.items():
            self._all[replica].abort(own_ids)

    def check(self) -> None:
        try:
            for process in self._all:
                process.check()
        except EngineDeadError as error:
            self._end(error)
        if self.error is not None:
            raise EngineDeadError(*self.error.args) from self.error.__cause__

    def close(self, reason: str) -> None:
        for process in self._all:
            process.close(reason)

    def _take_steps(self, steps: list[wire.StepOutputs]) -> None:
        for step in steps:
            self._router.see(step.outputs)
        self._on_steps(steps)

    def _take_death(self, error: EngineDeadError) -> None:
        if self.error is None:
            self._end(error)
            self._on_death(error)

    def _end(self, error: EngineDeadError) -> None:
        if self.error is None:
            self.error = error
            self.close(*error.args)
