"""From blocks to a response and its events."""

import itertools
import time
import uuid
from bisect import bisect_left
from contextlib import suppress
from typing import Any

import msgspec

from vllm.api import CompletionOutput, checks
from vllm_serve.dialects import carried
from vllm_serve.dialects.blocks import Block, BlockReply
from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.logprobs import LogprobWriter
from vllm_serve.dialects.responses.request import ResponsesRequest
from vllm_serve.dialects.responses.store import Store
from vllm_serve.dialects.responses.tools import BUILT_IN, ClientTool
from vllm_serve.errors import APIError
from vllm_serve.service import Service

_KINDS = {  # The start of an item's id, and the name of its text in events.
    "reasoning": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "function": ("fc", "function_call_arguments"),
    "custom": ("ctc", "custom_tool_call_input"),
}
_ECHOED = {  # With what each is if it wasn't set.
    **dict.fromkeys(["instructions", "max_output_tokens", "previous_response_id", "reasoning"]),
    **{"metadata": {}, "user": None, "top_logprobs": 0, "text": {"format": {"type": "text"}}},
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True},
    **{"background": False, "truncation": "disabled"},
}


class ResponseReply(BlockReply):
    id_prefix = "resp"

    def __init__(
        self, store: Store, service: Service, body: ResponsesRequest, request_id: str | None
    ) -> None:
        self._suffix = uuid.uuid4().hex  # Never the client's, since the id alone reads it back.
        self._previous = body.previous_response_id
        conversation, self._tools = body.read(service, store.history(self._previous))
        may_call = bool(conversation.tools) and conversation.tool_choice.mode != "none"
        settings = body.settings(may_call)
        super().__init__(service, body, request_id or self._suffix, conversation, settings)
        self._input = [item for _, item in body.items()]
        self._packs_reasoning = "reasoning.encrypted_content" in (body.include or ())
        self._store = store if store.capacity and body.store is not False else None
        params = self.requests[0].params
        self._logprobs = LogprobWriter(
            self.requests[0].token_bytes,
            as_ids=service.options.return_tokens_as_token_ids,
            count=None if params.logprobs == -1 else params.logprobs,
        )
        self._head = {
            "id": f"resp_{self._suffix}",
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            **{"temperature": params.temperature, "top_p": params.top_p},
            **{name: _echo(name, getattr(body, name), unset) for name, unset in _ECHOED.items()},
        }
        self._reasoning_parser = service.parsers.reasoning_parser
        self._items: list[Json] = []  # The closed blocks.
        self._scores: list[Json] = []
        self._scores_sent = 0
        self._numbers = itertools.count()

    def opening(self) -> list[Json]:
        for stage in "created", "in_progress":
            self._emit(stage, response=self._response("in_progress"))
        return self.take_unsent()

    def opened(self, block: Block) -> None:
        if self._kind(block) in BUILT_IN:  # Its arguments are an object, which comes only whole.
            return
        item = self._item(block, "in_progress")
        empty = item | {"content": []} if "content" in item else item
        self._emit("output_item.added", output_index=block.index, item=empty)
        if "content" in item:
            self._emit_in(block, "content_part.added", part=item["content"][0])

    def extended(self, block: Block, piece: str) -> None:
        fields: Json = {"delta": piece}
        if block.kind == "text":
            fields["logprobs"] = self._scores[self._scores_sent :]
            self._scores_sent = len(self._scores)
        if (kind := self._kind(block)) not in BUILT_IN:
            self._emit_in(block, f"{_KINDS[kind][1]}.delta", **fields)

    def closed(self, block: Block) -> None:
        item, kind = self._item(block, self._status()), self._kind(block)
        if kind in BUILT_IN:
            self._emit(
                "output_item.added", output_index=block.index, item=item | {"status": "in_progress"}
            )
        elif kind == "function":
            self._emit_in(block, f"{_KINDS[kind][1]}.done", name=item["name"], arguments=block.text)
        elif kind == "custom":
            self._emit_in(block, f"{_KINDS[kind][1]}.done", input=block.text)
        else:
            [part] = item["content"]
            scores = {"logprobs": self._scores} if block.kind == "text" else {}
            part |= scores
            self._emit_in(block, f"{_KINDS[kind][1]}.done", text=part["text"], **scores)
            self._emit_in(block, "content_part.done", part=part)
        self._emit("output_item.done", output_index=block.index, item=item)
        self._items.append(item)

    def closing(self) -> list[Json]:
        self._emit(self._status(), response=self.result())
        return self.take_unsent()

    def failure(self, error: APIError) -> list[Json]:
        fields = {"code": "server_error", "message": error.message, "param": error.param}
        if error.status < 500:
            fields["code"] = "invalid_prompt"
        # The API states the flat fields, but its client raises only for the nested ones.
        self.unsent.append(
            {"type": "error", "sequence_number": next(self._numbers), **fields, "error": fields}
        )
        self._emit("failed", response=self._response("failed") | {"error": fields})
        return self.take_unsent()

    def result(self) -> Json:
        (prompt, cached), output = self.counts(), len(self.token_ids)
        response = self._response(self._status())
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": prompt + output,
        }
        if self._store is not None:
            response["store"] = self._store.add(response, self._input + self._items, self._previous)
        return response

    def _take(self, completion: CompletionOutput) -> None:
        if completion.logprobs is not None:
            scores = self._logprobs.for_chat(completion.token_ids, completion.logprobs)
            self._scores += scores["content"]
        super()._take(completion)

    def _status(self) -> str:
        return "incomplete" if self.finish_reason in ("length", "repetition") else "completed"

    def _response(self, status: str) -> Json:
        cut = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"status": status, "incomplete_details": cut, "error": None, "usage": None}
        return {**self._head, **ending, "store": bool(self._store), "output": list(self._items)}

    def _item(self, block: Block, status: str) -> Json:
        item = {"id": self._item_id(block), "status": status}
        if block.kind == "call":
            return _call_item(self._tool(block), item | {"call_id": block.call_id}, block.text)
        part: Json = {"type": _KINDS[block.kind][1], "text": block.text}
        if block.kind == "reasoning":
            if self._packs_reasoning and block.text:
                item["encrypted_content"] = carried.pack(block.text)
            return {"type": "reasoning", **item, "summary": [], "content": [part]}
        part |= {"annotations": [], "logprobs": []}
        return {"type": "message", **item, "role": "assistant", "content": [part]}

    def _item_id(self, block: Block) -> str:
        start, _ = _KINDS.get(self._kind(block), _KINDS["function"])
        return f"{start}_{self._suffix}{block.index}"

    def _kind(self, block: Block) -> str:
        return self._tool(block).kind if block.kind == "call" else block.kind

    def _tool(self, call: Block) -> ClientTool:
        """A model may call a tool that there isn't."""
        name = call.name or ""
        return self._tools.get(name) or ClientTool("function", name)

    def _emit(self, kind: str, **fields: Any) -> None:
        number = next(self._numbers)
        self.unsent.append({"type": f"response.{kind}", "sequence_number": number, **fields})

    def _emit_in(self, block: Block, kind: str, **fields: Any) -> None:
        if block.kind != "call":
            fields["content_index"] = 0
        self._emit(kind, item_id=self._item_id(block), output_index=block.index, **fields)

    def _reasoning_tokens(self) -> int:
        """Those up to the closing tag's last, or all if it never came."""
        spellings, tags = self.requests[0].token_bytes, self._reasoning_parser
        if self.blocks[0].kind != "reasoning" or spellings is None or tags is None:
            return 0
        pieces, end = [spellings[x] for x in self.token_ids], tags.end.encode()
        if (at := b"".join(pieces).find(end)) < 0:
            return len(pieces)
        return bisect_left(list(itertools.accumulate(map(len, pieces))), at + len(end)) + 1


def _call_item(tool: ClientTool, item: Json, text: str) -> Json:
    """A call that its own type of item can't hold is a function's, with the text as it came."""
    if tool.kind in BUILT_IN and item["status"] == "completed":
        with suppress(msgspec.DecodeError, RecursionError):
            arguments = {BUILT_IN[tool.kind]: msgspec.json.decode(text, type=dict)}
            runner = {"execution": "client"} if tool.kind == "tool_search" else {}
            return {"type": f"{tool.kind}_call", **item, **arguments, **runner}
    item = item | {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "custom":
        return {"type": "custom_tool_call", **item, "input": text}
    return {"type": "function_call", **item, "arguments": text}


def _echo(name: str, value: Any, unset: Any) -> msgspec.Raw:
    """Encoded now, so that what can't be is refused before any work is done."""
    try:
        return msgspec.Raw(msgspec.json.encode(unset if value is None else value))
    except UnicodeEncodeError:
        checks.refuse(name, value, "valid Unicode, with no lone surrogate")
