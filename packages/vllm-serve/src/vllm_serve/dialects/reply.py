"""What every dialect's reply does: make the engine's requests, and follow their outputs."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.api import (
    CompletionOutput,
    Conversation,
    NumericalError,
    PreparedRequest,
    RequestOutput,
    RequestOutputKind,
    SamplingParams,
    VLLMValidationError,
    checks,
    multi_modal_data,
)
from vllm_serve import limits
from vllm_serve.dialects.custom_calls import CustomCallReader
from vllm_serve.dialects.events import EventReader
from vllm_serve.dialects.fields import Json, SamplingFields, Setting, Settings
from vllm_serve.dialects.strict_calls import StrictCalls
from vllm_serve.engine.generation import Check
from vllm_serve.errors import APIError

if TYPE_CHECKING:
    from vllm_serve.service import Service

_LOGPROB_WEIGHT = 4  # In token ids, against --max-request-tokens.
_UNBUILT = {
    "kv_transfer_params": "cache transfer",
    "ec_transfer_params": "cache transfer",
    "watermarking": "watermarks",
}


class GenerationReply(ABC):
    """Made on a worker thread, where it checks the body and fills `requests`.

    A whole reply is made by the code that makes a stream's chunks, so the two can't differ.
    """

    id_prefix: ClassVar[str]
    _failures: ClassVar[tuple[str, ...]] = "error", "abort"  # Endings that its API has no word for.
    _strict_calls: StrictCalls | None = None

    def __init__(self, service: Service, body: SamplingFields, request_id: str | None) -> None:
        self._arrival_time = time.time()
        body.refuse_unbuilt(_UNBUILT)
        self._service, self._body = service, body
        self.stream = bool(body.stream)
        self.requests: list[PreparedRequest] = []
        suffix = checks.text("request_id", request_id or uuid.uuid4().hex)
        if len(suffix) > 256:  # Every chunk may repeat it.
            checks.refuse("request_id", suffix, "at most 256 characters")
        self._request_id = f"{self.id_prefix}-{suffix}"
        self._adapter = service.adapters.get(body.model or "")
        self.model = service.resolve_model(body.model)
        self._prompt_tokens = self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # These three go by a prompt's place.
        self._prompt_logprobs: dict[int, Any] = {}
        self._held: dict[int, list[CompletionOutput]] = {}

    async def admit(self) -> None:
        """The checks that wait for a worker process, and so must not hold the body's thread."""
        if self._strict_calls:
            await self._strict_calls.admit()

    @property
    def output_check(self) -> Check | None:
        """What outputs must pass before `chunks` or `whole` gets them."""
        return self._strict_calls.check if self._strict_calls else None

    def opening(self) -> list[Json]:
        """A stream's chunks before any output."""
        return []

    @abstractmethod
    def chunks(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        """A stream's chunks for what is new, which goes by its prompt's place."""

    def closing(self) -> list[Json]:
        """A stream's chunks after the last output."""
        return []

    @abstractmethod
    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        """The reply to a request that asked for no stream."""

    def _prepare_conversation(
        self, conversation: Conversation, settings: Settings, add_special_tokens: bool = False
    ) -> EventReader:
        """Fills `requests`, and returns what reads their completions."""
        prompt = self._service.render(conversation)
        plan = self._service.parsers.plan_reply(
            conversation.callable_tools,
            conversation.tool_choice,
            conversation.output_format,
            prompt,
        )
        constraint = Setting("structured_outputs", plan.structured_outputs)
        with client_names(settings, conversation.field):
            params = self._params(settings | {"structured_outputs": constraint})
            params.skip_special_tokens &= not plan.keep_special_tokens
            self._prepare(
                [prompt],
                params,
                add_special_tokens,
                multi_modal_data=multi_modal_data(conversation.messages),
                mm_processor_kwargs=conversation.mm_processor_kwargs,
            )
        if plan.strict_schemas:
            as_text = self._service.engine.preparer.schema_text
            schemas = {name: as_text("tools", each) for name, each in plan.strict_schemas.items()}
            self._strict_calls = StrictCalls(self._service.call_validator, plan, schemas)
        if custom := {tool.name for tool in conversation.tools if tool.custom}:
            return CustomCallReader(plan, params.n, custom)
        return EventReader(plan, params.n)

    def _params(self, settings: Settings) -> SamplingParams:
        """`settings`, then the model's own defaults."""
        body, model = self._body, self._service.engine.model_config
        given = {name: value for name, (_, value) in settings.items() if value is not None}
        for name in "logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids":
            if (size := len(given.get(name, ()))) > model.vocab_size:  # Before each is checked.
                checks.refuse(name, size, f"at most the vocabulary's {model.vocab_size} entries")
        too_many = given.get("max_tokens", 0) > model.max_model_len
        if too_many and settings["max_tokens"].field in body.model_fields_set:
            context = f"this model's maximum context length, {model.max_model_len}"
            checks.refuse("max_tokens", given["max_tokens"], f"at most {context}")
        searches = given.get("use_beam_search")  # Then nothing is sampled.
        return SamplingParams.from_optional(
            **{"max_tokens": None} | ({} if searches else model.default_sampling) | given,
            extra_args=body.vllm_xargs,
            output_kind=RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        )

    def _prepare(
        self, prompts: list[Any], params: SamplingParams, add_special_tokens: bool, **extras: Any
    ) -> None:
        """Fills `requests`. `extras` are more keys for each prompt."""
        body, service = self._body, self._service
        copies = params.best_of or params.n
        limits.check_count(
            "n",
            len(prompts) * copies,
            service.engine.vllm_config.limits.max_n_sequences,
            "sequences (prompts times n)",
            "--max-n-sequences",
        )
        lists = len(params.logit_bias or ()) + len(params.allowed_token_ids or ())
        lists += sum(map(len, params.bad_words or ()))
        weight = 1  # Of a prompt's token.
        for prompt in prompts:
            if isinstance(prompt, str) and params.truncate_prompt_tokens:  # Or it has to fit.
                limits.check_text("prompt", [prompt], service.options)
            request = service.engine.preparer.prepare(
                f"{self._request_id}-{uuid.uuid4().hex[:12]}",  # A client's may not be unique.
                {
                    "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
                    "cache_salt": body.cache_salt,
                    **extras,
                },  # type: ignore[arg-type]
                params,
                priority=body.priority,
                lora_request=self._adapter,
                arrival_time=self._arrival_time,
                add_special_tokens=add_special_tokens,
                like=self.requests[0] if self.requests else None,
            )
            self.requests.append(request)
            self._prompt_tokens += len(request.prompt_token_ids)
            if (scored := request.engine_requests[0].sampling.prompt_logprobs) is not None:
                weight = _LOGPROB_WEIGHT * (scored + 1)
            grammar = request.constraint and request.constraint.grammar
            copied = len(grammar.text) + len(grammar.whitespace or "") if grammar else 0
            copied = copied // limits.TOKEN_CHARS + len(params.extra_args or ())  # Per prompt.
            limits.check_count(
                "prompt",
                (self._prompt_tokens * weight + lists * len(prompts)) * copies
                + copied * len(prompts),
                service.options.max_request_tokens,
                "token ids or more (counting n, prompt logprobs, and each prompt's logit_bias, "
                "allowed_token_ids, bad_words, constraint and vllm_xargs)",
                "--max-request-tokens",
            )

    def _completions(
        self, updates: Mapping[int, RequestOutput]
    ) -> Iterator[tuple[int, CompletionOutput]]:
        """Each after its prompt's place. Its tokens are counted once the caller is done with it."""
        for request_index, output in updates.items():
            completions = output.outputs
            if request_index not in self._cached_tokens:
                completions = self._begin(request_index, output)
            for completion in completions:
                if completion.finish_reason in self._failures:
                    raise self._failure(request_index, output.error)
                yield request_index, completion
                self._completion_tokens += len(completion.token_ids)

    def _begin(self, request_index: int, output: RequestOutput) -> list[CompletionOutput]:
        """The prompt's scores come with one of its sequences. The others wait for that one."""
        self._held.setdefault(request_index, []).extend(output.outputs)
        scored = self.requests[request_index].params.prompt_logprobs is not None
        if scored and output.prompt_logprobs is None and not output.finished:
            return []
        self._prompt_logprobs[request_index] = output.prompt_logprobs
        self._cached_tokens[request_index] = output.num_cached_tokens or 0
        return self._held.pop(request_index)

    def _failure(self, request_index: int, error: Exception | None) -> Exception:
        constraint = self.requests[request_index].constraint
        if constraint is not None and isinstance(error, ValueError):
            message = f"{constraint.parameter} could not be followed to the end: {error!s:.1000}"
            return APIError(400, message, constraint.parameter)
        if isinstance(error, NumericalError):
            return APIError(500, str(error))
        return APIError(500, "The engine failed on this request. The server's log has the cause.")

    def _reported_cached_tokens(self) -> int | None:
        """None if the server may not tell."""
        if not self._service.options.enable_prompt_tokens_details:
            return None
        return sum(self._cached_tokens.values())


@contextmanager
def client_names(settings: Settings, prompt_field: str) -> Iterator[None]:
    """An error about one of the front end's arguments is one about the field that it came from."""
    try:
        yield
    except VLLMValidationError as error:
        if error.parameter in ("prompt", "multi_modal_data"):
            raise error.renamed(prompt_field) from None
        if error.parameter in settings:
            raise error.renamed(settings[error.parameter].field) from None
        raise
