"""From another API's request to a chat."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, InstanceOf, StrictInt

from vllm.api import VLLMValidationError, checks
from vllm_serve.dialects.openai.protocol import ChatCompletionRequest, TokenizeRequest
from vllm_serve.service import Service

T = TypeVar("T")

Json = InstanceOf[dict[str, Any]]  # To copy a large one would hold up the event loop.
List = Annotated[list[T], Field(fail_fast=True)]  # One error, however many items are wrong.

# Templates have no place for these, so they follow a tool's description.
_TOOL_NOTES = {"input_examples": "Examples of input", "output_schema": "Schema of the result"}


class ChatFields(BaseModel):
    """These mean what they do in a chat completion."""

    model: str | None = None
    stream: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | List[str] | None = None
    stop_token_ids: List[StrictInt] | None = None
    allowed_token_ids: List[StrictInt] | None = None
    bad_words: List[str] | None = None
    logit_bias: Json | None = None
    structured_outputs: Json | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    priority: int | None = None
    cache_salt: str | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    repetition_detection: Json | None = None
    watermarking: bool | None = None
    vllm_xargs: Json | None = None
    media_io_kwargs: Json | None = None
    kv_transfer_params: Json | None = None
    ec_transfer_params: Json | None = None
    moderation: Json | None = None

    def as_chat(self, **translated: Any) -> ChatCompletionRequest:
        fields = {name: getattr(self, name) for name in ChatFields.model_fields}
        return ChatCompletionRequest.model_construct(**fields | translated)


def objects(name: str, value: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A list's objects, each with its name for errors."""
    for index, item in enumerate(checks.items(name, value)):
        yield f"{name}[{index}]", checks.mapping(f"{name}[{index}]", item)


def text_of(name: str, holder: Mapping[str, Any], key: str) -> str:
    return checks.text(f"{name}.{key}", holder.get(key))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str, detail: Any = None) -> Json:
    return {"type": "image_url", "image_url": {"url": url, "detail": detail}}


def function_tool(name: str, tool: Mapping[str, Any], schema_key: str) -> Json:
    function: Json = {"name": text_of(name, tool, "name")}
    if not function["name"]:
        checks.refuse(f"{name}.name", "", "a name")
    if "direct" not in checks.items(
        f"{name}.allowed_callers", tool.get("allowed_callers") or ["direct"]
    ):
        expected = 'a list with "direct", as the server runs no code'
        checks.refuse(f"{name}.allowed_callers", tool["allowed_callers"], expected)
    lines = [] if tool.get("description") is None else [text_of(name, tool, "description")]
    for key, heading in _TOOL_NOTES.items():
        if tool.get(key):
            lines.append(f"{heading}: {json.dumps(tool[key], ensure_ascii=False)}")
    if lines:
        function["description"] = "\n".join(lines)
    if tool.get(schema_key) is not None:
        function["parameters"] = checks.mapping(f"{name}.{schema_key}", tool[schema_key])
    if checks.boolean(f"{name}.strict", tool.get("strict") or False):
        function["strict"] = True
    return {"type": "function", "function": function}


def function_call(id: str, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def with_one_system_message(messages: list[Json]) -> list[Json]:
    """Many templates allow only one, so those at the start are joined."""
    opening = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    said, rest = [message for message in opening if message["content"]], messages[len(opening) :]
    parts = [part for message in said for part in message["content"]]
    return [{"role": said[0]["role"], "content": parts}, *rest] if said else rest


def count_tokens(service: Service, chat: ChatCompletionRequest) -> int:
    """The length of the chat's prompt, which need not fit the context."""
    fields = {name: getattr(chat, name, None) for name in TokenizeRequest.model_fields}
    return service.tokenize(TokenizeRequest.model_construct(**fields))["count"]


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """An error about a chat's field names the field that the client sent instead."""
    try:
        yield
    except VLLMValidationError as error:
        old = error.parameter or ""
        if (new := names.get(re.split(r"[\[.]", old)[0])) is None:
            raise
        # A place in the chat, such as messages[2].content, may be another in the request.
        subject = f"A part of {new}" if "[" in old else new
        message = str(error)
        message = subject + message[len(old) :] if message.startswith(old) else message
        raise VLLMValidationError(message, parameter=new) from None
