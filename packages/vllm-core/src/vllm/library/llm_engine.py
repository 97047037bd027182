"""The engine for callers who drive it a step at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from vllm import checks
from vllm.config import EngineConfig
from vllm.config.args import EngineArgs
from vllm.engine.core import Engine
from vllm.exceptions import EngineDeadError
from vllm.frontend import PreparedRequest, load_tokenizer
from vllm.frontend.front_end import FrontEnd
from vllm.frontend.loader import LoadedSequence, SequenceLoader
from vllm.inputs import PromptType
from vllm.library.interrupt import DeferredInterrupt
from vllm.library.training import TrainingMethods
from vllm.lora.request import adapter_source
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.types.lora_request import LoRARequest
from vllm.types.messages import EngineStats


class LoadedRequest(NamedTuple):
    """Checked, with its grammar compiled and its adapter read. It can be run once."""

    request: PreparedRequest
    sequences: list[LoadedSequence]


class LLMEngine(FrontEnd, TrainingMethods):
    """Add requests at any time, and call `step` while any is unfinished. For one thread."""

    def __init__(self, config: EngineConfig) -> None:
        if (replicas := config.parallel_config.data_parallel_size) > 1:
            expected = "1 here, as replicas need `vllm serve`, `vllm run-batch` or AsyncLLM"
            checks.refuse("data_parallel_size", replicas, expected)
        tokenizer = load_tokenizer(config.model_config)  # First, as it is quick to fail.
        engine = self._engine = Engine(config)
        super().__init__(
            config,
            tokenizer,
            engine,
            engine.info,
            supports_logits_processors=engine.supports_logits_processors,
        )
        self._loader = SequenceLoader(engine, lambda: tokenizer)
        self._ready: list[RequestOutput] = []  # Made, but not yet returned.
        self._closed = False

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs, usage_context: object = None) -> Self:
        return cls(engine_args.create_engine_config())

    def add_request(
        self,
        request_id: str,
        prompt: PromptType | None = None,
        params: SamplingParams | PoolingParams | None = None,
        arrival_time: Any = None,
        lora_request: object = None,
        priority: int | None = 0,
        *,
        sampling_params: SamplingParams | None = None,
        prompt_token_ids: list[int] | None = None,
    ) -> str:
        """Queue a request. Its id must differ from those of all unfinished ones."""
        if isinstance(arrival_time, list):  # The fourth argument was once the token ids.
            prompt_token_ids, arrival_time = arrival_time, None
        params = sampling_params if params is None else params
        loaded = self.prepare(
            request_id,
            self._with_token_ids(prompt, prompt_token_ids),
            self.preparer.default_params() if params is None else params,
            priority=priority,
            arrival_time=arrival_time,
            lora_request=lora_request,
        )
        with DeferredInterrupt():
            self._submit(loaded)
        return request_id

    def prepare(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams | PoolingParams,
        **options: Any,
    ) -> LoadedRequest:
        """For `run`, with the options of `Preparer.prepare`. Nothing is queued."""
        self._check_open()
        request = self.preparer.prepare(request_id, prompt, params, **options)
        sequences = self._loader.load(request.engine_requests, request.constraint)
        return LoadedRequest(request, sequences)

    def run(
        self, requests: Sequence[LoadedRequest], on_finish: Callable[[RequestOutput], None]
    ) -> list[RequestOutput]:
        """Step until these have finished, and return the last output of each, in order.

        The outputs of other requests are kept for `step`. An interrupt aborts only these.
        """
        ids = [loaded.request.request_id for loaded in requests]
        waiting: set[str] = set()
        finished: dict[str, RequestOutput] = {}
        with DeferredInterrupt() as interrupt:
            try:
                for loaded in requests:
                    self._submit(loaded)
                    waiting.add(loaded.request.request_id)
                while waiting:
                    interrupt.deliver()
                    # No result is seen before the last, and a run should repeat exactly.
                    for output in self._take_outputs(self._engine.step(wait_for_masks=True)):
                        if output.request_id not in waiting:
                            self._ready.append(output)
                        elif output.finished:
                            waiting.remove(output.request_id)
                            finished[output.request_id] = output
                            on_finish(output)
            finally:
                self.abort_request(waiting)
        return [finished[request_id] for request_id in ids]

    def step(self) -> list[Any]:
        """Run one step, and return an output for each request that has something to report.

        Each is a `RequestOutput`, or with a model that pools a `PoolingRequestOutput`.
        """
        with DeferredInterrupt():
            if not (self._ready and self._engine.asleep):
                self._ready += self._take_outputs(self._engine.step())
        outputs, self._ready = self._ready, []
        return list(map(PoolingRequestOutput.of, outputs)) if self.model_config.pooling else outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, which give no more output. Unknown ids are ignored."""
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        dropped = set(checks.items("request_ids", ids))
        with DeferredInterrupt():
            self._abort(dropped)
            self._ready = [output for output in self._ready if output.request_id not in dropped]

    def has_unfinished_requests(self) -> bool:
        return bool(self._tracker or self._ready)

    def get_num_unfinished_requests(self) -> int:
        unreported = sum(output.finished for output in self._ready)
        return super().get_num_unfinished_requests() + unreported

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Read and check an adapter now. Otherwise its first request does."""
        self._check_open()
        self._engine.read_adapter(adapter_source(lora_request, self.vllm_config))
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Drop an adapter from host memory, once its requests end. False if it isn't there."""
        return self._engine.remove_adapter(lora_id)

    def list_loras(self) -> set[int]:
        return self._engine.adapter_ids()

    def get_model_config(self) -> Any:
        return self.model_config

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """As `Engine.reset_prefix_cache`."""
        with DeferredInterrupt():
            self._settle()
            return self._engine.reset_prefix_cache(reset_running_requests)

    @contextmanager
    def hold_engine(self) -> Iterator[Engine]:
        self._check_open()
        with DeferredInterrupt():
            yield self._engine

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Free the cache, and move the weights to the host, or at level 2 drop them.

        No request may be unfinished, unless `mode` is to "abort" or to "keep" those.
        """
        self._check_sleep_level(level)
        with self.hold_engine() as engine:
            if self._check_pause_mode(mode) == "abort":
                self._ready += self._abort(self._tracker.request_ids())
            engine.sleep(level, keep_requests=mode == "keep")

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Bring back the "weights", the "kv_cache", or both."""
        with self.hold_engine() as engine:
            engine.wake_up(self._check_wake_tags(tags))

    def is_sleeping(self) -> bool:
        return self._engine.asleep

    def close(self) -> None:
        """Drop every request, and give back the model's and the cache's memory."""
        self._closed, self._ready = True, []
        self._forget_requests()
        self._loader.close()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDeadError(self.CLOSED)

    def _submit(self, loaded: LoadedRequest) -> None:
        self._check_open()
        self._admit(loaded.request)
        try:
            self._loader.queue(loaded.sequences)
        except BaseException:
            self._abort([loaded.request.request_id])
            raise

    def _settle(self) -> None:
        """With overlap, a step may be in flight for requests that have since ended."""
        while not self._tracker and self._engine.has_work():
            self._engine.step()
