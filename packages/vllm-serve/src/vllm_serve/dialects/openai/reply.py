"""What completions and chat have in common: an envelope around a list of choices."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

from vllm.api import CompletionOutput, RequestOutput, checks
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.logprobs import LogprobWriter
from vllm_serve.dialects.openai.protocol import GenerationRequest, StreamOptions
from vllm_serve.dialects.reply import GenerationReply

if TYPE_CHECKING:
    from vllm_serve.service import Service

_UNBUILT = {
    "logits_processors": "processors over HTTP",
    "prompt_logprob_token_ids": "scores of chosen tokens within a prompt",
    "prompt_logprob_start": "scores of only part of a prompt",
    "trace_decode_token_ids": "replay of given tokens",
}


class ChoicesReply(GenerationReply):
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    _failures = ("error",)  # A trainer that aborts a rollout wants the tokens so far.
    _body: GenerationRequest

    def __init__(self, service: Service, body: GenerationRequest, request_id: str | None) -> None:
        body.refuse_unbuilt(_UNBUILT)
        if body.stream_options and body.stream_options.model_fields_set and not body.stream:
            checks.refuse("stream_options", vars(body.stream_options), "unset without stream")
        super().__init__(service, body, request_id or body.request_id)
        self._envelope = {
            "id": self._request_id,
            "object": self.chunk_object if self.stream else self.whole_object,
            "created": int(self._arrival_time),
            "model": self.model,
        }
        asked = body.stream_options or StreamOptions()
        self._final_usage = service.options.enable_force_include_usage or asked.include_usage
        self._running_usage = self._final_usage and asked.continuous_usage_stats
        self._with_ids = body.return_token_ids or service.engine.tokenizer is None

    def chunks(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        return [self._chunk(choice) for choice in self._choices(updates)]

    def closing(self) -> list[Json]:
        last = {**self._envelope, "choices": [], "usage": self._usage()}
        return [last] if self._final_usage else []

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        choices = sorted(self._choices(outputs), key=lambda choice: choice["index"])
        return {**self._envelope, "choices": choices, "usage": self._usage()}

    @abstractmethod
    def _choice(self, request_index: int, completion: CompletionOutput) -> Json | None:
        """For one of a prompt's completions: all of it, or in a stream what is new."""

    def _chunk(self, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if self._running_usage:
            chunk["usage"] = self._usage()
        return chunk

    def _choices(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        choices = []
        for request_index, completion in self._completions(updates):
            if (choice := self._choice(request_index, completion)) is not None:
                choices.append(choice)
        return choices

    def _usage(self) -> Json:
        usage: Json = {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
        if (cached := self._reported_cached_tokens()) is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        return usage

    def _writer(self, count: int | None) -> LogprobWriter:
        body, as_ids = self._body, self._body.return_tokens_as_token_ids
        if as_ids is None:
            as_ids = self._service.options.return_tokens_as_token_ids
        everything = count == -1 or body.logprob_token_ids
        return LogprobWriter(self.requests[0].token_bytes, as_ids, None if everything else count)
