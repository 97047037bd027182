"""/v1/completions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from vllm.api import CompletionOutput, VLLMValidationError, requested_constraint
from vllm_serve.dialects import logprobs
from vllm_serve.dialects.fields import Json, Setting
from vllm_serve.dialects.openai.protocol import CompletionRequest
from vllm_serve.dialects.openai.reply import ChoicesReply

if TYPE_CHECKING:
    from vllm_serve.service import Service


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"
    _body: CompletionRequest

    def __init__(self, service: Service, body: CompletionRequest, request_id: str | None) -> None:
        super().__init__(service, body, request_id)
        body.refuse_unbuilt({"suffix": "infilling", "prompt_embeds": "prompt embeddings"})
        prompts = _prompts(body.prompt, service.max_completion_prompts)
        self._only_prompt = body.echo and body.max_tokens == 0
        counts = [body.prompt_logprobs, body.logprobs if body.echo else None]
        asked = [count for count in counts if count is not None]
        scored = min(asked) if min(asked, default=0) < 0 else max(asked, default=None)
        settled = {
            "max_tokens": 1 if self._only_prompt else body.max_tokens,  # That token is dropped.
            "prompt_logprobs": scored,
            "structured_outputs": requested_constraint(vars(body)),
        }
        settings = body.settings() | {name: Setting(name, value) for name, value in settled.items()}
        params = self._params(settings)
        self._prepare(prompts, params, body.add_special_tokens is not False)
        self._n = params.n
        self._logprobs = self._writer(body.logprobs)
        self._echoes = [self._prompt_text(i) for i in range(len(prompts)) if body.echo]
        self._offsets: dict[int, int] = {}  # In the text, for each choice that has begun.

    def _choice(self, request_index: int, completion: CompletionOutput) -> Json:
        if self._only_prompt:
            completion.text, completion.token_ids = "", []
            completion.logprobs = None if completion.logprobs is None else []
            completion.finish_reason, completion.stop_reason = "length", None
        index, tokens = request_index * self._n + completion.index, completion.token_ids
        positions: Any = completion.logprobs
        choice: Json = {
            "index": index,
            "text": completion.text,
            "logprobs": None,
            "finish_reason": completion.finish_reason,
            "stop_reason": completion.stop_reason,
        }
        if self._with_ids:
            choice["token_ids"] = tokens
        if index not in self._offsets:
            self._offsets[index] = 0
            prompt = self.requests[request_index].prompt_token_ids
            scores = self._prompt_logprobs[request_index]
            if self._body.echo:
                choice["text"] = self._echoes[request_index] + completion.text
                if positions is not None and scores is not None:
                    tokens, positions = prompt + tokens, scores + positions
            if self._body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = logprobs.for_prompt(scores, self._body.prompt_logprobs)
            if self._body.return_token_ids:
                choice["prompt_token_ids"] = prompt
        if positions is not None:
            choice["logprobs"], self._offsets[index] = self._logprobs.for_completion(
                tokens, positions, self._offsets[index]
            )
        return choice

    def _prompt_text(self, request_index: int) -> str:
        request, tokenizer = self.requests[request_index], self._service.engine.tokenizer
        if request.prompt is not None and not request.params.truncate_prompt_tokens:
            return request.prompt
        skip = request.prompt is not None  # Then its special tokens were added here.
        ids = request.prompt_token_ids
        return "" if tokenizer is None else tokenizer.decode(ids, skip_special_tokens=skip)


def _prompts(prompt: str | list[Any], maximum: int) -> list[Any]:
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if len(prompt) > maximum:
        raise VLLMValidationError(
            f"prompt holds {len(prompt)} prompts, over the limit of {maximum}. Split it, or raise "
            "--max-completion-prompts.",
            parameter="prompt",
        )
    return prompt
