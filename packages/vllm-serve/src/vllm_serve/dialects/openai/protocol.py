"""The bodies of OpenAI's requests, with upstream's additions."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, WithJsonSchema

from vllm_serve.dialects.fields import (
    Body,
    ConversationRequest,
    List,
    Object,
    SamplingFields,
    TemplateFields,
    TokenIds,
)


def _described(required: list[str], **properties: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": "object", "required": required, "properties": properties})


_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_FUNCTION = _described(["name"], name=_TEXT, description=_TEXT, parameters=_OBJECT).json_schema
_URL = _described(["url"], url=_TEXT).json_schema
_PART = _described(
    ["type"],
    type={"enum": ["text", "image_url", "input_audio", "audio_url", "video_url"]},
    text=_TEXT,
    image_url=_URL,
    input_audio=_described(["data"], data=_TEXT, format=_TEXT).json_schema,
    audio_url=_URL,
    video_url=_URL,
).json_schema

ChatMessage = Annotated[
    Object,
    _described(
        ["role"],
        role={**_TEXT, "examples": ["user"]},
        content={"anyOf": [_TEXT, {"type": "array", "items": _PART}, {"type": "null"}]},
        tool_calls={"type": "array", "items": _OBJECT},
    ),
]
ChatTool = Annotated[
    Object, _described(["function"], type={"enum": ["function"]}, function=_FUNCTION)
]
ResponseFormat = Annotated[
    Object,
    _described(
        ["type"],
        type={"enum": ["text", "json_object", "json_schema"]},
        json_schema=_described(["schema"], name=_TEXT, schema=_OBJECT).json_schema,
    ),
]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationRequest(SamplingFields):
    """What completions and chat share. A field that `SamplingParams` has too is passed to it."""

    max_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: TokenIds | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | str | None = None

    response_format: ResponseFormat | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    guided_whitespace_pattern: str | None = None

    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    request_id: str | None = None
    user: str | None = None
    logits_processors: List[Any] | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    trace_decode_token_ids: Any = None


class CompletionRequest(GenerationRequest):
    prompt: str | List[str] | TokenIds | List[TokenIds] = Field(union_mode="left_to_right")
    max_tokens: int | None = 16
    logprobs: int | None = None
    suffix: str | None = None
    prompt_embeds: Any = None


class ChatFields(TemplateFields):
    """A conversation, as chat, /tokenize and the pooling routes take it."""

    messages: List[ChatMessage] | None = None
    tools: List[ChatTool] | None = None
    tool_choice: str | Object | None = None
    functions: List[Object] | None = None  # These two are the older form of those two.
    function_call: str | Object | None = None
    documents: List[Object] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None


class ChatCompletionRequest(GenerationRequest, ChatFields, ConversationRequest):
    messages: List[ChatMessage]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None
    modalities: List[str] | None = None
    audio: Object | None = None
    web_search_options: Object | None = None


class TokenizeRequest(Body, ChatFields):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: TokenIds
