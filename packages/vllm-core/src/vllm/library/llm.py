"""Offline generation."""

import copy
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING, Any, Self

from vllm import checks
from vllm.config.args import EngineArgs
from vllm.engine.core import Engine
from vllm.exceptions import VLLMValidationError
from vllm.frontend import load_chat_template, multi_modal_data, read_messages, render_chat
from vllm.inputs import PromptType
from vllm.library import batch
from vllm.library.beams import BeamSearchOutput, as_beams, as_sampling
from vllm.library.llm_engine import LLMEngine, LoadedRequest
from vllm.library.metrics import Metric, engine_metrics
from vllm.library.pooling import PoolingMethods
from vllm.library.profiler import Profiler
from vllm.library.progress import Progress, UseTqdm
from vllm.library.training import TrainingMethods
from vllm.outputs import RequestOutput
from vllm.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams
from vllm.structured.request import guided_options
from vllm.types.conversation import Conversation, read_tools
from vllm.types.structured_outputs import StructuredOutputsParams

Params = SamplingParams | Sequence[SamplingParams] | None

_UNBUILT_METHODS = {"reward": "reward models"}


class LLM(PoolingMethods, TrainingMethods):
    """A model, loaded in this process. The keywords are those of `EngineArgs`.

    Calls from several threads take turns.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        tokenizer: str | os.PathLike[str] | None = None,
        *,
        chat_template: str | os.PathLike[str] | None = None,
        **kwargs: Any,
    ) -> None:
        self._chat_template = load_chat_template(chat_template)
        keywords: dict[str, Any] = {"model": model, "tokenizer": tokenizer, **kwargs}
        for name in "disable_log_requests", "enable_log_requests":  # A server's concern.
            keywords.pop(name, None)
        self.llm_engine = LLMEngine.from_engine_args(EngineArgs(**keywords))
        self.model_config = self.llm_engine.model_config
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._enqueued: list[LoadedRequest] = []
        self._profiler = Profiler()

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType] | None = None,
        sampling_params: Params = None,
        prompt_token_ids: list[list[int]] | None = None,
        use_tqdm: UseTqdm = True,
        lora_request: object = None,
        *,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        guided_options_request: object = None,
        multi_modal_data: object = None,
    ) -> list[RequestOutput]:
        """An output for each prompt, in order. If any prompt is refused, none is run."""
        guide = guided_options(guided_options_request)
        if multi_modal_data is not None:
            message = 'multi_modal_data must be a key of each prompt, beside "prompt".'
            raise VLLMValidationError(message, parameter="multi_modal_data")
        listed = batch.list_prompts(prompts, prompt_token_ids)
        how = batch.tokenization(tokenization_kwargs, add_special_tokens=True)
        requests = self._prepare(listed, sampling_params, lora_request, priority, *how, guide)
        return self._run(requests, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        lora_request: object = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        *,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """A reply to one conversation, or to each of a list of them."""
        self.llm_engine.preparer.check_generates()
        template = load_chat_template(chat_template) or self._chat_template
        prompts = []
        for given in batch.list_conversations(messages):
            conversation = Conversation(
                messages=read_messages(given),
                tools=read_tools(tools),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=template,
                chat_template_kwargs=chat_template_kwargs,
            )
            text = render_chat(
                self.llm_engine.tokenizer,
                conversation,
                content_format=chat_template_content_format,
                placeholders=self.llm_engine.preparer.placeholders,
            )
            prompts.append(
                {
                    "prompt": text,
                    "multi_modal_data": multi_modal_data(conversation.messages),
                    "mm_processor_kwargs": mm_processor_kwargs,
                }
            )
        how = batch.tokenization(tokenization_kwargs, add_special_tokens=False)
        requests = self._prepare(prompts, sampling_params, lora_request, priority, *how)
        return self._run(requests, use_tqdm)

    def beam_search(
        self,
        prompts: PromptType | Iterable[PromptType],
        params: BeamSearchParams,
        lora_request: object = None,
        use_tqdm: UseTqdm = False,
        concurrency_limit: int | None = None,
    ) -> list[BeamSearchOutput]:
        """The likeliest continuations of each prompt. The scheduler limits how many run at once."""
        engine = self.llm_engine
        sampling = as_sampling(params, engine.vllm_config.limits.max_beam_width)
        outputs = self.generate(prompts, sampling, use_tqdm=use_tqdm, lora_request=lora_request)
        return [as_beams(output, engine.tokenizer) for output in outputs]

    def enqueue(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        lora_request: object = None,
        priority: int | Sequence[int] | None = None,
        use_tqdm: UseTqdm = True,
        tokenization_kwargs: dict[str, Any] | None = None,
    ) -> list[str]:
        """Check prompts and keep them for `wait_for_completion`. Returns their request ids."""
        how = batch.tokenization(tokenization_kwargs, add_special_tokens=True)
        listed = batch.list_prompts(prompts)
        requests = self._prepare(listed, sampling_params, lora_request, priority, *how)
        with self._lock:
            self._enqueued += requests
        return [loaded.request.request_id for loaded in requests]

    def wait_for_completion(self, *, use_tqdm: UseTqdm = True) -> list[RequestOutput]:
        """Run all that was enqueued, and return the outputs in that order."""
        with self._lock:
            requests, self._enqueued = self._enqueued, []
            return self._run(requests, use_tqdm)

    def get_tokenizer(self) -> Any:
        return self.llm_engine.get_tokenizer()

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the model's generation config."""
        return self.llm_engine.preparer.default_params()

    def get_metrics(self) -> list[Metric]:
        with self._lock:
            return engine_metrics(self.llm_engine.stats(), self.model_config.served_model_name)

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        with self._lock:
            return self.llm_engine.reset_prefix_cache(reset_running_requests, reset_connector)

    @contextmanager
    def hold_engine(self) -> Iterator[Engine]:
        with self._lock, self.llm_engine.hold_engine() as engine:
            yield engine

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Free the cache, and move the weights to the host, or at level 2 drop them."""
        with self._lock:
            self.llm_engine.sleep(level, mode)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Bring back the "weights", the "kv_cache", or both."""
        with self._lock:
            self.llm_engine.wake_up(tags)

    def start_profile(self) -> None:
        """Record with torch.profiler until `stop_profile`."""
        self._profiler.start()

    def stop_profile(self) -> str:
        """Save the trace in $VLLM_TORCH_PROFILER_DIR, or else here, and return its path."""
        return self._profiler.save(os.environ.get("VLLM_TORCH_PROFILER_DIR") or ".")

    def close(self) -> None:
        """Give back the model's and the cache's memory."""
        with self._lock:
            self.llm_engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            feature = _UNBUILT_METHODS.get(name)
            reason = f": this release has no {feature}" if feature else ""
            raise AttributeError(f"LLM has no attribute {name!r}{reason}.", name=name, obj=self)

    def _prepare(
        self,
        prompts: list[Any],
        sampling_params: Any,
        lora_request: object,
        priority: object,
        add_special_tokens: bool,
        keep: int | None,
        guide: StructuredOutputsParams | None = None,
    ) -> list[LoadedRequest]:
        count = len(prompts)
        requests: list[LoadedRequest] = []
        last: object = None
        for prompt, params, adapter, rank in zip(
            self.llm_engine.preparer.read_ahead(prompts),
            batch.per_prompt("sampling_params", sampling_params, count),
            batch.per_prompt("lora_request", lora_request, count),
            batch.per_prompt("priority", priority, count),
            strict=True,
        ):
            like, last = requests[-1].request if requests and params is last else None, params
            params = self.get_default_sampling_params() if params is None else copy.copy(params)
            if isinstance(params, SamplingParams):
                params.output_kind = RequestOutputKind.FINAL_ONLY
                if keep is not None:
                    params.truncate_prompt_tokens = keep
                if guide and (params.structured_outputs or params.guided_decoding):
                    expected = "unset when sampling_params has a constraint"
                    checks.refuse("guided_options_request", guide, expected)
                params.guided_decoding = guide or params.guided_decoding
            try:
                request = self.llm_engine.prepare(
                    self._new_id(),
                    prompt,
                    params,
                    priority=rank,
                    lora_request=adapter,
                    add_special_tokens=add_special_tokens,
                    like=like,
                )
            except VLLMValidationError as error:
                if count > 1:
                    error.args = (f"Prompt {len(requests)} (counting from 0): {error}",)
                raise
            requests.append(request)
        return requests

    def _new_id(self) -> str:
        """The caller may have added requests of its own to `llm_engine`."""
        return next(name for name in map(str, self._ids) if not self.llm_engine.is_unfinished(name))

    def _run(self, requests: list[LoadedRequest], use_tqdm: UseTqdm) -> list[RequestOutput]:
        with self._lock, closing(Progress(use_tqdm, len(requests))) as progress:
            return self.llm_engine.run(requests, progress.add)
