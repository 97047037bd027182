"""/v1/chat/completions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm.api import (
    CompletionOutput,
    Delta,
    RequestOutput,
    ToolCallDelta,
    VLLMValidationError,
    chat_images,
    checks,
    normalize_messages,
)
from vllm_serve import limits
from vllm_serve.dialects.openai import logprobs
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest
from vllm_serve.dialects.openai.reply import Json, Reply
from vllm_serve.dialects.openai.tools import with_plain_tools

if TYPE_CHECKING:
    from vllm_serve.service import Service

_UNBUILT = {"audio": "audio", "moderation": "moderation", "web_search_options": "web search"}


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    _body: ChatCompletionRequest

    def __init__(
        self, service: Service, body: ChatCompletionRequest, request_id: str | None
    ) -> None:
        super().__init__(service, body, request_id)
        if body.top_logprobs and not body.logprobs:
            checks.refuse("top_logprobs", body.top_logprobs, "unset unless logprobs is true")
        for name, feature in _UNBUILT.items():
            if getattr(body, name) is not None:
                checks.unsupported(name, feature)
        for modality in body.modalities or ():
            checks.choice("modalities", modality, ("text",))
        self._older_calls = bool(body.functions)  # Then a call comes back as `function_call`.
        body = with_plain_tools(body)
        prompt = service.render(body)
        plan = service.parsers.plan(vars(body), prompt)
        try:
            params = self._params(
                max_tokens=getattr(body, self._name_of("max_tokens")),
                logprobs=body.top_logprobs or 0 if body.logprobs else None,
                structured_outputs=plan.structured_outputs,
            )
            params.skip_special_tokens &= not plan.keep_special_tokens
            self._prepare(
                *([prompt], params, bool(body.add_special_tokens)),
                multi_modal_data=chat_images(body.messages),
                mm_processor_kwargs=body.mm_processor_kwargs,
            )
        except VLLMValidationError as error:
            old = error.parameter or ""
            message, new = str(error), self._name_of(old)
            message = new + message[len(old) :] if message.startswith(f"{old} ") else message
            raise VLLMValidationError(message, parameter=new or None) from None
        self._n = params.n
        self._readers = None if plan.is_plain else [plan.reader() for _ in range(params.n)]
        self._logprobs = self._writer(params.logprobs)
        [last] = normalize_messages(body.messages[-1:], as_parts=False)
        continued = body.add_generation_prompt is False
        self._role = last["role"] if continued else service.options.response_role
        self._echo = last["content"] if body.echo and last["role"] == self._role else ""
        limits.check_count(  # A truncated prompt doesn't bound these.
            "n",
            (len(self._role) + len(self._echo)) * params.n // limits.TOKEN_CHARS,
            service.options.max_request_tokens,
            "tokens' worth of text to repeat (n times the last message's role and echo)",
            "--max-request-tokens",
        )
        self._scores_due = body.prompt_logprobs is not None

    def opening(self) -> list[Json]:
        delta = {"role": self._role, "content": self._echo}
        chunks = [
            self._chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            for index in range(self._n)
        ]
        chunks[0] |= self._prompt()
        return chunks

    def chunks(self, news: Mapping[int, RequestOutput]) -> list[Json]:
        chunks = super().chunks(news)
        if self._scores_due and chunks:
            chunks[0] |= self._prompt_scores()
        return chunks

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        return super().whole(outputs) | self._prompt() | self._prompt_scores()

    def read(self, completion: CompletionOutput) -> tuple[Delta, str | None]:
        """What is new in a completion, and its finish reason. Each is to be read once."""
        reason = completion.finish_reason
        if self._readers is None:
            return Delta(completion.text), reason
        reader = self._readers[completion.index]
        delta = (reader.finish if reason else reader.feed)(completion.text)
        return delta, reason and reader.finish_reason(reason)

    def _choice(self, place: int, completion: CompletionOutput) -> Json | None:
        reason = completion.finish_reason
        if self._readers is None:
            fields: Json = {"content": completion.text}
        else:
            delta, reason = self.read(completion)
            fields = self._fields(delta)
            if self._older_calls and reason == "tool_calls":
                reason = "function_call"
        choice: Json = {"index": completion.index, "logprobs": None, "finish_reason": reason}
        if reason is not None:
            choice["stop_reason"] = completion.stop_reason
        if completion.logprobs is not None:
            choice["logprobs"] = self._logprobs.for_chat(completion.token_ids, completion.logprobs)
        if self._with_ids:
            choice["token_ids"] = completion.token_ids
        if not self.stream:
            choice["message"] = self._message(fields)
        elif fields or reason or completion.logprobs or self._with_ids:
            choice["delta"] = fields
        else:
            return None
        return choice

    def _fields(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.content:
            fields["content"] = delta.content
        if delta.reasoning and self._body.include_reasoning is not False:
            fields["reasoning"] = fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls and self._older_calls:
            fields["function_call"] = self._call(delta.tool_calls[0])["function"]
        elif delta.tool_calls:
            fields["tool_calls"] = [self._call(call) for call in delta.tool_calls]
        return fields

    def _call(self, call: ToolCallDelta) -> Json:
        fields: Json = {"index": call.index} if self.stream else {}
        if call.id is None:
            return fields | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": call.id, "type": "function", "function": function}

    def _message(self, fields: Json) -> Json:
        content = self._echo + fields.get("content", "")
        instead = not fields.keys().isdisjoint(("tool_calls", "function_call", "reasoning"))
        empty = dict.fromkeys(["refusal", "reasoning", "reasoning_content"])
        content = content or (None if instead else "")
        return {"role": self._role, **empty, "tool_calls": [], **fields, "content": content}

    def _prompt(self) -> Json:
        body, request = self._body, self.requests[0]
        ids = {"prompt_token_ids": request.prompt_token_ids} if body.return_token_ids else {}
        return ids | ({"prompt_text": request.prompt} if body.return_prompt_text else {})

    def _prompt_scores(self) -> Json:
        if (count := self._body.prompt_logprobs) is None:
            return {}
        self._scores_due = False
        return {"prompt_logprobs": logprobs.for_prompt(self._prompt_logprobs[0], count)}

    def _name_of(self, parameter: str) -> str:
        """The body's field for one of the front end's."""
        if parameter == "max_tokens" and self._body.max_completion_tokens is not None:
            return "max_completion_tokens"
        names = {"logprobs": "top_logprobs", "prompt": "messages", "multi_modal_data": "messages"}
        return names.get(parameter, parameter)
