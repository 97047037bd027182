"""The engine for asyncio programs, the server among them."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, Self

from vllm.api import (
    EngineArgs,
    EngineConfig,
    EngineDeadError,
    EngineStats,
    FrontEnd,
    LoRARequest,
    ModelConfig,
    PoolingParams,
    PoolingRequestOutput,
    PreparedRequest,
    PromptType,
    RequestOutput,
    SamplingParams,
    adapter_source,
    checks,
    load_hooks,
    load_tokenizer,
)
from vllm_serve.engine.generation import Check, Generation
from vllm_serve.engine.lanes import Lanes, size_of
from vllm_serve.engine.process import EngineProcess
from vllm_serve.engine.replicas import Replicas
from vllm_serve.engine.training import TrainedFrontEnd
from vllm_serve.engine.wire import Sequences, StepOutputs
from vllm_serve.hookspecs import ServerHooks
from vllm_serve.metrics.meter import Meter
from vllm_serve.metrics.stats_log import StatsLog

logger = logging.getLogger("vllm.serve")


class AsyncLLM(TrainedFrontEnd):
    """Runs the engine in a child process. Use it from one event loop at a time."""

    def __init__(self, config: EngineConfig, process: EngineProcess | None = None) -> None:
        """Blocks until the model has loaded."""
        process, replicas = process or EngineProcess(), config.parallel_config.data_parallel_size
        self._process = Replicas(process) if replicas > 1 else process
        try:
            self._process.load(config)
            tokenizer = load_tokenizer(config.model_config)
            seconds = checks.env_int("VLLM_ENGINE_READY_TIMEOUT_S", 0)
            info = self._process.wait_until_ready(seconds or None)
        except BaseException:
            self._process.close(self.CLOSED)
            raise
        super().__init__(config, tokenizer, self._process, info, supports_logits_processors=False)
        self.lanes = Lanes()
        self.meter = Meter(replicas)
        self.meter.sinks += chain.from_iterable(
            load_hooks(ServerHooks).vllm_stats_sinks(engine=self)
        )
        self.log_requests = False
        self.max_log_len: int | None = None
        self._generations: dict[str, tuple[Generation, int]] = {}  # Of each unfinished request.
        self._preparing: dict[str, bool] = {}  # Whether each was aborted meanwhile.
        self._watchers: list[Callable[[EngineDeadError], None]] = []
        self._switching = asyncio.Lock()

    @classmethod
    def from_engine_args(
        cls, engine_args: EngineArgs, start_engine_loop: bool = True, usage_context: object = None
    ) -> Self:
        process = EngineProcess()
        try:
            config = engine_args.create_engine_config(serving=True)
        except BaseException:
            process.close(cls.CLOSED)
            raise
        engine = cls(config, process)
        engine.log_requests = getattr(engine_args, "enable_log_requests", False)
        engine.max_log_len = getattr(engine_args, "max_log_len", None)
        if not engine_args.disable_log_stats:
            engine.meter.sinks.append(StatsLog())
        return engine

    async def generate(
        self,
        prompt: PromptType | None,
        sampling_params: SamplingParams | PoolingParams,
        request_id: str,
        lora_request: object = None,
        priority: int | None = 0,
        *,
        prompt_token_ids: list[int] | None = None,
        trace_headers: object = None,
    ) -> AsyncIterator[RequestOutput]:
        """Yield a request's outputs. Leaving the generator early aborts the request."""
        if isinstance(lora_request, list):  # The fourth argument was once the token ids.
            prompt_token_ids, lora_request = lora_request, None
        given = self._with_token_ids(prompt, prompt_token_ids)
        if checks.text("request_id", request_id) in self._preparing:
            checks.refuse("request_id", request_id, "unlike that of any unfinished request")
        self._preparing[request_id] = False
        prepare = partial(
            self.preparer.prepare,
            request_id,
            given,
            sampling_params,
            priority=priority,
            lora_request=lora_request,
        )
        try:
            request = await self.lanes.run(size_of(given), prepare)
        finally:
            aborted = self._preparing.pop(request_id)
        async with self.submit([request]) as generation:
            if aborted:
                self._cancel([request_id])
            async for updates in generation:
                yield updates[0]

    @asynccontextmanager
    async def submit(
        self, requests: list[PreparedRequest], interval: int = 1, check: Check | None = None
    ) -> AsyncIterator[Generation]:
        """Entered once the engine has accepted all of `requests`. Leaving aborts what is left."""
        self._listen()
        self._process.check()
        generation = Generation(requests, interval, check)
        try:
            for request_index, request in enumerate(requests):
                self._admit(request)
                self._generations[request.request_id] = generation, request_index
                self.meter.add(request)
                if self.log_requests:
                    self._log(request)
            if self._draining is not None:
                await self._draining.wait()
            live = (each for each in requests if self.is_unfinished(each.request_id))
            await self._process.add([Sequences.pack(x.engine_requests, x.constraint) for x in live])
            yield generation
        finally:
            if generation.open:
                ids = (request.request_id for request in requests)
                self._cancel([i for i in ids if self._generations.get(i, [None])[0] is generation])

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End requests, each with a last output whose reason is "abort". Others are ignored."""
        ids = (
            [request_id] if isinstance(request_id, str) else checks.items("request_id", request_id)
        )
        self._preparing |= dict.fromkeys(self._preparing.keys() & ids, True)
        self._cancel(ids)

    async def check_health(self) -> None:
        """Raise EngineDeadError if the engine has ended."""
        self._process.check()

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """As `Engine.reset_prefix_cache`."""
        self._listen()
        return await self._process.call("reset_prefix_cache", bool(reset_running_requests))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now, beside the engine's steps."""
        self._listen()
        await self._process.add([], adapter_source(lora_request, self.vllm_config))
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        """Drop an adapter from host memory, once its requests end. False if it isn't there."""
        self._listen()
        return await self._process.call("remove_adapter", checks.integer("lora_id", lora_id))

    async def list_loras(self) -> set[int]:
        self._listen()
        return set(await self._process.call("adapter_ids"))

    async def start_profile(self) -> None:
        """Record the engine's process with torch.profiler."""
        self._listen()
        await self._process.call("start_profile")

    async def stop_profile(self) -> str:
        """Write a Chrome trace in VLLM_TORCH_PROFILER_DIR, or else here, and return its path."""
        folder = os.environ.get("VLLM_TORCH_PROFILER_DIR") or "."
        self._listen()
        return await self._process.call("stop_profile", folder)

    async def encode(
        self,
        prompt: PromptType,
        pooling_params: PoolingParams,
        request_id: str,
        lora_request: object = None,
        trace_headers: object = None,
        priority: int | None = 0,
    ) -> AsyncIterator[PoolingRequestOutput]:
        """Like `generate`, for a model that embeds or classifies. It yields one output."""
        outputs = self.generate(prompt, pooling_params, request_id, lora_request, priority)
        (output,) = [each async for each in outputs]
        yield PoolingRequestOutput.of(output)

    def on_death(self, callback: Callable[[EngineDeadError], None]) -> None:
        """Have the running loop call `callback` when the engine ends, even if it is idle."""
        self._watchers.append(callback)
        self._listen()

    def get_tokenizer(self) -> Any:
        """The tokenizer. Inside a coroutine, the result may be awaited, as it once had to be."""
        return _awaitable(super().get_tokenizer())

    async def get_model_config(self) -> ModelConfig:
        return self.model_config

    def stats(self) -> EngineStats:
        """As of the engine's latest message. Replicas are added up."""
        return self.meter.stats

    @property
    def errored(self) -> bool:
        with suppress(EngineDeadError):
            self._process.check()
        return self._process.error is not None

    @property
    def is_running(self) -> bool:
        return not self.errored

    @property
    def is_stopped(self) -> bool:
        return self.errored

    def shutdown(self, *, reason: str = FrontEnd.CLOSED) -> None:
        """Fail every open request, and end the engine's process."""
        self._process.close(reason)
        self.lanes.close()

    close = shutdown

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.shutdown()

    def _listen(self) -> None:
        self._process.listen(self._take_steps, self._fail_all)

    def _take_steps(self, steps: list[StepOutputs]) -> None:
        for step in steps:
            self.meter.step(step)
        self._deliver(self._take_outputs(chain.from_iterable(step.outputs for step in steps)))
        self.meter.flush()

    def _cancel(self, ids: list[str]) -> None:
        self._deliver(self._abort(ids))

    def _deliver(self, outputs: list[RequestOutput]) -> None:
        for output in outputs:
            generation, request_index = self._generations[output.request_id]
            self.meter.output(generation.requests[request_index], output)
            if output.finished:
                del self._generations[output.request_id]
            generation.put(request_index, output)

    def _fail_requests(self, error: Exception) -> None:
        generations = {generation for generation, _ in self._generations.values()}
        for output in self._abort(list(self._generations)):
            generation, request_index = self._generations.pop(output.request_id)
            self.meter.output(generation.requests[request_index], output)
        for generation in generations:
            generation.fail(error)

    def _fail_all(self, error: EngineDeadError) -> None:
        generations, self._generations = self._generations, {}
        self._forget_requests()
        self.meter.clear()
        for generation, _ in generations.values():
            own = EngineDeadError(*error.args)
            own.__cause__ = error.__cause__
            generation.fail(own)
        for callback in self._watchers:
            callback(error)

    def _log(self, request: PreparedRequest) -> None:
        shown = ""
        if self.max_log_len:
            shown = f", prompt {(request.prompt or request.prompt_token_ids)[: self.max_log_len]!r}"
        size = len(request.prompt_token_ids)
        logger.info("Request %r: %d tokens, %r%s", request.request_id, size, request.params, shown)


def _awaitable(tokenizer: Any) -> Any:
    """`tokenizer` itself, now of a subclass that gives itself when awaited."""
    if not hasattr(tokenizer, "__await__"):
        plain = type(tokenizer)

        def itself(self: Any) -> Any:
            yield from ()
            return self

        def reduce(self: Any, protocol: int) -> Any:
            return object.__new__, (plain,), self.__getstate__()

        members = {"__await__": itself, "__reduce_ex__": reduce, "__module__": plain.__module__}
        tokenizer.__class__ = type(plain.__name__, (plain,), members)
    return tokenizer
