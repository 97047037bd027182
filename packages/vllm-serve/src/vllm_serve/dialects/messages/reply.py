"""From blocks to a message and its events."""

import uuid

from pydantic_core import from_json

from vllm.api import PromptTooLongError
from vllm_serve.dialects import carried
from vllm_serve.dialects.blocks import Block, BlockReply
from vllm_serve.dialects.fields import Json, Setting
from vllm_serve.dialects.messages.request import MessagesRequest
from vllm_serve.errors import APIError
from vllm_serve.service import Service

_DELTAS = {  # A delta's type, and the key of its text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: APIError) -> Json:
    kind = _ERRORS.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


class MessageReply(BlockReply):
    id_prefix = "msg"

    def __init__(self, service: Service, body: MessagesRequest, request_id: str | None) -> None:
        conversation, settings, suffix = body.conversation(), body.settings(), uuid.uuid4().hex
        budget = (body.thinking or {}).get("budget_tokens")
        if budget is not None and service.parsers.budget_tokens:  # Or it can't be kept.
            settings["thinking_token_budget"] = Setting("thinking.budget_tokens", budget)
        try:
            super().__init__(service, body, request_id or suffix, conversation, settings)
        except PromptTooLongError as error:  # At these words, a client shortens its history.
            raise APIError(400, f"prompt is too long. {error}", error.parameter) from None
        self._id, self._max_tokens = f"msg_{suffix}", body.max_tokens
        self._omits_thinking = (body.thinking or {}).get("display") == "omitted"

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self.result()}]

    def opened(self, block: Block) -> None:
        self._emit("content_block_start", block, content_block=self._content(block, closed=False))

    def extended(self, block: Block, piece: str) -> None:
        kind, key = _DELTAS[block.kind]
        if block.kind != "reasoning" or not self._omits_thinking:
            self._emit("content_block_delta", block, delta={"type": kind, key: piece})

    def closed(self, block: Block) -> None:
        if block.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": self._content(block)["signature"]}
            self._emit("content_block_delta", block, delta=delta)
        self._emit("content_block_stop", block)

    def closing(self) -> list[Json]:
        last = {"type": "message_delta", "delta": self._ending(), "usage": self._counted()}
        return [last, {"type": "message_stop"}]

    def failure(self, error: APIError) -> list[Json]:
        return [error_body(error)]

    def result(self) -> Json:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [self._content(block) for block in self.blocks],
            **self._ending(),
            "usage": self._counted(),
        }

    def _emit(self, kind: str, block: Block, **fields: Json) -> None:
        self.unsent.append({"type": kind, "index": block.index, **fields})

    def _ending(self) -> Json:
        if self.finish_reason != "repetition" and isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        full = len(self.token_ids) < self._max_tokens and self.stop_reason is None
        length = "model_context_window_exceeded" if full else "max_tokens"
        reasons = {"stop": "end_turn", "tool_calls": "tool_use", "length": length}
        reasons["repetition"] = "max_tokens"  # The API's nearest word for being cut short.
        return {"stop_reason": reasons.get(self.finish_reason or ""), "stop_sequence": None}

    def _counted(self) -> Json:
        prompt, cached = self.counts()
        return {
            "input_tokens": prompt - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self.token_ids),
        }

    def _reported_cached_tokens(self) -> int:
        """Always, as this API's usage has no form without them."""
        return sum(self._cached_tokens.values())

    def _content(self, block: Block, closed: bool = True) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            return {
                "type": "tool_use",
                "id": block.call_id,
                "name": block.name,
                "input": _input(block),
            }
        shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
        signature = carried.pack(omitted) if closed else ""
        return {"type": "thinking", "thinking": shown, "signature": signature}


def _input(call: Block) -> Json:
    """Of a call that was cut off, the values that are whole, as the client finds in a stream."""
    try:
        value = from_json(call.text.strip() or "{}", allow_partial=True, allow_inf_nan=False)
    except ValueError:
        value = None
    return value if isinstance(value, dict) else {"INVALID_JSON": call.text}
