"""/v1/chat/completions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vllm.api import (
    CompletionOutput,
    Delta,
    RequestOutput,
    TextPart,
    ToolCallDelta,
    checks,
    requested_constraint,
)
from vllm_serve import limits
from vllm_serve.dialects import logprobs
from vllm_serve.dialects.events import Finish, ReasoningDelta, ReplyEvent, TextDelta
from vllm_serve.dialects.fields import Json, Setting, Settings
from vllm_serve.dialects.openai.conversation import read_conversation
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest
from vllm_serve.dialects.openai.reply import ChoicesReply

if TYPE_CHECKING:
    from vllm_serve.service import Service

_UNBUILT = {"audio": "audio", "web_search_options": "web search"}


class ChatReply(ChoicesReply):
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
        conversation = read_conversation(body, body.parallel_tool_calls is not False)
        conversation.output_format = requested_constraint(vars(body))
        self._custom_tools = {tool.name for tool in conversation.tools if tool.custom}
        self._in_custom_call: dict[int, bool] = {}  # By choice.
        add_special_tokens = bool(body.add_special_tokens)
        self._reader = self._prepare_conversation(conversation, _settings(body), add_special_tokens)
        params = self.requests[0].params
        self._n = params.n
        self._logprobs = self._writer(params.logprobs)
        last, continued = conversation.messages[-1], body.add_generation_prompt is False
        self._role = last.role if continued else service.options.response_role
        self._echo = ""
        if body.echo and last.role == self._role:
            self._echo = "\n".join(x.text if isinstance(x, TextPart) else "" for x in last.parts)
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

    def chunks(self, updates: Mapping[int, RequestOutput]) -> list[Json]:
        chunks = super().chunks(updates)
        if self._scores_due and chunks:
            chunks[0] |= self._prompt_scores()
        return chunks

    def whole(self, outputs: Mapping[int, RequestOutput]) -> Json:
        return super().whole(outputs) | self._prompt() | self._prompt_scores()

    def read(self, completion: CompletionOutput) -> tuple[Delta, str | None]:
        """For a subclass: what is new in a completion, and its finish reason. Read each once."""
        return self._reader.delta(completion)

    def _choice(self, request_index: int, completion: CompletionOutput) -> Json | None:
        if self._reader.is_plain:
            fields: Json = {"content": completion.text}
            reason = completion.finish_reason
        else:
            fields, reason = self._fields(completion.index, self._reader.events(completion))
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

    def _fields(self, choice: int, events: list[ReplyEvent]) -> tuple[Json, str | None]:
        """Those of a message or of its delta, and the finish reason."""
        fields: Json = {}
        reason = None
        for event in events:
            match event:
                case TextDelta():
                    fields["content"] = fields.get("content", "") + event.text
                case ReasoningDelta() if self._body.include_reasoning is not False:
                    fields["reasoning"] = fields["reasoning_content"] = event.text
                case ToolCallDelta() if self._older_calls:
                    fields["function_call"] = self._call(choice, event)["function"]
                case ToolCallDelta():
                    fields.setdefault("tool_calls", []).append(self._call(choice, event))
                case Finish():
                    older = self._older_calls and event.reason == "tool_calls"
                    reason = "function_call" if older else event.reason
        return fields, reason

    def _call(self, choice: int, call: ToolCallDelta) -> Json:
        fields: Json = {"index": call.index} if self.stream else {}
        if call.id is not None:
            self._in_custom_call[choice] = call.name in self._custom_tools
        kind, key = (
            ("custom", "input") if self._in_custom_call[choice] else ("function", "arguments")
        )
        if call.id is None:
            return fields | {kind: {key: call.arguments}}
        return fields | {
            "id": call.id,
            "type": kind,
            kind: {"name": call.name, key: call.arguments},
        }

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


def _settings(body: ChatCompletionRequest) -> Settings:
    settings = body.settings()
    count = body.top_logprobs or 0 if body.logprobs else None
    settings["logprobs"] = Setting("top_logprobs", count)
    if body.max_completion_tokens is not None:
        settings["max_tokens"] = Setting("max_completion_tokens", body.max_completion_tokens)
    return settings
