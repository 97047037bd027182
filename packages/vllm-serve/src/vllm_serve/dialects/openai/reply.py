"""What completions and chat have in common: sampling fields in, and an envelope out."""

from __future__ import annotations

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any, ClassVar

from vllm.api import (
    CompletionOutput,
    NumericalError,
    Request,
    RequestOutput,
    RequestOutputKind,
    SamplingParams,
    checks,
)
from vllm_serve import limits
from vllm_serve.dialects.openai.logprobs import LogprobWriter
from vllm_serve.dialects.openai.protocol import GenerationRequest, StreamOptions
from vllm_serve.errors import APIError

if TYPE_CHECKING:
    from vllm_serve.service import Service

Json = dict[str, Any]

_SAMPLING_FIELDS = GenerationRequest.model_fields.keys() & {x.name for x in fields(SamplingParams)}
_LOGPROB_WEIGHT = 4  # In token ids, against --max-request-tokens.
_UNBUILT = {
    "kv_transfer_params": "cache transfer",
    "ec_transfer_params": "cache transfer",
    "logits_processors": "processors over HTTP",
    "watermarking": "watermarks",
    "prompt_logprob_token_ids": "scores of chosen tokens within a prompt",
    "prompt_logprob_start": "scores of only part of a prompt",
    "trace_decode_token_ids": "replay of given tokens",
}


class Reply(ABC):
    """Made on a worker thread, where it checks the body and fills `requests`.

    A whole reply is made by the code that makes a stream's chunks, so the two can't differ.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, service: Service, body: GenerationRequest, request_id: str | None) -> None:
        self._arrival_time = time.time()
        for name, feature in _UNBUILT.items():
            if getattr(body, name):
                checks.unsupported(name, feature)
        if body.stream_options and body.stream_options.model_fields_set and not body.stream:
            checks.refuse("stream_options", vars(body.stream_options), "unset without stream")
        self._service, self._body, options = service, body, service.options
        self.stream = bool(body.stream)
        self.requests: list[Request] = []
        suffix = checks.text("request_id", request_id or body.request_id or uuid.uuid4().hex)
        if len(suffix) > 256:  # Every chunk repeats it.
            checks.refuse("request_id", suffix, "at most 256 characters")
        self._adapter = service.adapters.get(body.model or "")
        self._envelope = {
            "id": f"{self.id_prefix}-{suffix}",
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(self._arrival_time),
            "model": service.resolve_model(body.model),
        }
        asked = body.stream_options or StreamOptions()
        self._final_usage = options.enable_force_include_usage or asked.include_usage
        self._running_usage = self._final_usage and asked.continuous_usage_stats
        self._with_ids = body.return_token_ids or service.engine.tokenizer is None
        self._prompt_tokens = self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # These three go by a prompt's place.
        self._prompt_logprobs: dict[int, Any] = {}
        self._held: dict[int, list[CompletionOutput]] = {}

    def opening(self) -> list[Json]:
        """A stream's chunks before any output."""
        return []

    def chunks(self, news: Mapping[int, RequestOutput]) -> list[Json]:
        return [self._chunk(choice) for choice in self._choices(news)]

    def closing(self) -> list[Json]:
        last = {**self._envelope, "choices": [], "usage": self._usage()}
        return [last] if self._final_usage else []

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        choices = sorted(self._choices(outputs), key=lambda choice: choice["index"])
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _choice(self, place: int, completion: CompletionOutput) -> Json | None:
        """For one completion of the prompt at `place`: all of it, or in a stream what is new."""

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage()
        return chunk

    def _choices(self, news: Mapping[int, RequestOutput]) -> list[Json]:
        choices = []
        for place, output in news.items():
            completions = output.outputs
            if place not in self._cached_tokens:
                completions = self._begin(place, output)
            for completion in completions:
                if completion.finish_reason in ("error", "abort"):
                    raise self._failure(place, output.error)
                if (choice := self._choice(place, completion)) is not None:
                    choices.append(choice)
                self._completion_tokens += len(completion.token_ids)
        return choices

    def _begin(self, place: int, output: RequestOutput) -> list[CompletionOutput]:
        """The prompt's scores come with one of its sequences. The others wait for that one."""
        self._held.setdefault(place, []).extend(output.outputs)
        scored = self.requests[place].params.prompt_logprobs is not None
        if scored and output.prompt_logprobs is None and not output.finished:
            return []
        self._prompt_logprobs[place] = output.prompt_logprobs
        self._cached_tokens[place] = output.num_cached_tokens or 0
        return self._held.pop(place)

    def _failure(self, place: int, error: Exception | None) -> Exception:
        constraint = self.requests[place].constraint
        if constraint is not None and isinstance(error, ValueError):
            message = f"{constraint.parameter} could not be followed to the end: {error!s:.1000}"
            return APIError(400, message, constraint.parameter)
        if isinstance(error, NumericalError):
            return APIError(500, str(error))
        return APIError(500, "The engine failed on this request. The server's log has the cause.")

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if self._service.options.enable_prompt_tokens_details:
            usage["prompt_tokens_details"] = {"cached_tokens": sum(self._cached_tokens.values())}
        return usage

    def _params(self, **settled: Any) -> SamplingParams:
        """`settled`, then the body's fields, then the model's own defaults."""
        body, model = self._body, self._service.engine.model_config
        given = {name: getattr(body, name) for name in _SAMPLING_FIELDS} | settled
        given = {name: value for name, value in given.items() if value is not None}
        for name in "logit_bias", "allowed_token_ids", "stop_token_ids", "logprob_token_ids":
            if (size := len(given.get(name, ()))) > model.vocab_size:  # Before each is checked.
                checks.refuse(name, size, f"at most the vocabulary's {model.vocab_size} entries")
        asked = body.model_fields_set & {"max_tokens", "max_completion_tokens"}
        if asked and given.get("max_tokens", 0) > model.max_model_len:
            context = f"this model's maximum context length, {model.max_model_len}"
            checks.refuse("max_tokens", given["max_tokens"], f"at most {context}")
        defaults = {} if body.use_beam_search else model.default_sampling  # Nothing is sampled.
        return SamplingParams.from_optional(
            **{"max_tokens": None} | defaults | given,
            extra_args=body.vllm_xargs,
            output_kind=RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY,
        )

    def _prepare(
        self, prompts: list[Any], params: SamplingParams, add_special: bool, **extras: Any
    ) -> None:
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
                f"{self._envelope['id']}-{uuid.uuid4().hex[:12]}",  # A client's may not be unique.
                {
                    "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
                    "cache_salt": body.cache_salt,
                    **extras,
                },  # type: ignore[arg-type]
                params,
                priority=body.priority,
                lora_request=self._adapter,
                arrival_time=self._arrival_time,
                add_special_tokens=add_special,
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

    def _writer(self, count: int | None) -> LogprobWriter:
        body, as_ids = self._body, self._body.return_tokens_as_token_ids
        if as_ids is None:
            as_ids = self._service.options.return_tokens_as_token_ids
        everything = count == -1 or body.logprob_token_ids
        return LogprobWriter(self.requests[0].token_bytes, as_ids, None if everything else count)
