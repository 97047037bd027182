"""The engine for callers who drive it a step at a time."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self
from weakref import WeakKeyDictionary

from vllm import checks
from vllm.config import EngineConfig
from vllm.config.args import EngineArgs
from vllm.engine.core import Engine
from vllm.exceptions import EngineAsleepError, EngineDeadError, VLLMValidationError
from vllm.frontend import Preparer, Request, Tracker, load_tokenizer
from vllm.frontend.sleep import check_level, check_tags
from vllm.inputs import PromptType
from vllm.library.interrupt import DeferredInterrupt
from vllm.lora.request import adapter_source
from vllm.outputs import PoolingRequestOutput, RequestOutput
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.structured.compiler import GrammarCompiler
from vllm.types.adapters import Adapter
from vllm.types.constraint import TokenConstraint
from vllm.types.lora_request import LoRARequest
from vllm.types.messages import EngineStats

logger = logging.getLogger(__name__)


class LLMEngine:
    """Add requests at any time, and call `step` while any is unfinished. For one thread."""

    def __init__(self, config: EngineConfig) -> None:
        if (replicas := config.parallel_config.data_parallel_size) > 1:
            expected = "1 here, as replicas need `vllm serve`, `vllm run-batch` or AsyncLLM"
            checks.refuse("data_parallel_size", replicas, expected)
        self.tokenizer = load_tokenizer(config.model_config)  # First, as it is quick to fail.
        self._engine = Engine(config)
        self.info = self._engine.info
        self.model_config = replace(config.model_config, max_model_len=self.info.max_model_len)
        self.cache_config = config.cache_config
        self.scheduler_config = config.scheduler_config
        self.vllm_config = replace(config, model_config=self.model_config)
        self._preparer = Preparer(config, self.tokenizer, self.info.max_model_len)
        self._grammars = GrammarCompiler(config, self.tokenizer)
        # Compiled for requests that are prepared, but not yet submitted.
        self._constraints: WeakKeyDictionary[Request, list[TokenConstraint]] = WeakKeyDictionary()
        self._adapters: WeakKeyDictionary[Request, Adapter] = WeakKeyDictionary()
        self._tracker = Tracker()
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
        given: Any = prompt
        if prompt_token_ids is not None:
            given = {"prompt": prompt, "prompt_token_ids": prompt_token_ids}
        params = sampling_params if params is None else params
        request = self._prepare(
            request_id,
            given,
            self._preparer.default_params() if params is None else params,
            priority=priority,
            arrival_time=arrival_time,
            lora_request=lora_request,
        )
        with DeferredInterrupt():
            self._submit(request)
        return request_id

    def step(self) -> list[Any]:
        """Run one step, and return an output for each request that has something to report.

        Each is a `RequestOutput`, or with a model that pools a `PoolingRequestOutput`.
        """
        with DeferredInterrupt():
            self._ready += self._step()
        outputs, self._ready = self._ready, []
        return list(map(PoolingRequestOutput.of, outputs)) if self.model_config.pooling else outputs

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drop requests, which give no more output. Unknown ids are ignored."""
        ids = [request_ids] if isinstance(request_ids, str) else request_ids
        dropped = set(checks.items("request_ids", ids))
        with DeferredInterrupt():
            self._engine.abort(self._tracker.abort(dropped)[1])
            self._ready = [output for output in self._ready if output.request_id not in dropped]

    def has_unfinished_requests(self) -> bool:
        return bool(self._tracker or self._ready)

    def get_num_unfinished_requests(self) -> int:
        return len(self._tracker) + sum(output.finished for output in self._ready)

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

    def get_tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise VLLMValidationError("There is no tokenizer, because of skip_tokenizer_init.")
        return self.tokenizer

    def get_model_config(self) -> Any:
        return self.model_config

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix. Refused, with False, while a request holds part of it."""
        with DeferredInterrupt():
            self._settle()
            return self._engine.reset_prefix_cache()

    def sleep(self, level: int = 1) -> None:
        """Give back all of the device's memory, until `wake_up`. No request may be unfinished."""
        check_level(level)
        with DeferredInterrupt():
            self._engine.sleep()

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Load the model from its files again, and set a new cache aside."""
        check_tags(tags)
        self._check_open()
        self._engine.wake_up()

    def is_sleeping(self) -> bool:
        return self._engine.asleep

    def close(self) -> None:
        """Drop every request, and give back the model's and the cache's memory."""
        self._closed, self._tracker, self._ready = True, Tracker(), []
        self._grammars.close()
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(self, *args: Any, **kwargs: Any) -> Request:
        """Compiles too, so that a bad grammar or adapter is refused before anything is queued."""
        self._check_open()
        request = self._preparer.prepare(*args, **kwargs)
        if request.params.logits_processors and not self._engine.takes_functions:
            checks.unsupported("logits_processors", "way to send functions to the ranks' processes")
        if source := request.engine_requests[0].adapter:
            self._adapters[request] = self._engine.read_adapter(source)
        if request.constraint is not None:
            self._constraints[request] = [
                self._grammars.constraint(request.constraint, sequence.sampling.stop_token_ids)
                for sequence in request.engine_requests
            ]
        return request

    def _check_open(self) -> None:
        if self._closed:
            raise EngineDeadError("The engine is closed. Start a new one.")

    def _submit(self, request: Request) -> None:
        self._check_open()
        if self._engine.asleep:
            raise EngineAsleepError
        self._tracker.add(request)
        constraints = iter(self._constraints.pop(request, ()))
        adapter = self._adapters.pop(request) if request.lora_request else None
        for sequence in request.engine_requests:
            self._engine.add(sequence, next(constraints, None), adapter)

    def _step(self, wait_for_masks: bool = False) -> list[RequestOutput]:
        outputs, unwanted = self._tracker.process(self._engine.step(wait_for_masks))
        if unwanted:
            self._engine.abort(unwanted)
        for output in outputs:
            if output.error is not None:
                logger.error("Request %s failed.", output.request_id, exc_info=output.error)
        return outputs

    def _settle(self) -> None:
        """With overlap, a step may be in flight for requests that have since ended."""
        while not self._tracker and self._engine.has_work():
            self._engine.step()
