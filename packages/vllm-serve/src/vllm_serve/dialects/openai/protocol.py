"""The bodies of requests. These fix only the types: the front end checks the values.

Null is the same as unset, and unknown fields are ignored. So a field that would change a result is
declared here even if it isn't built, and is then refused.
"""

from hashlib import sha512
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, Field, InstanceOf, StrictInt, WithJsonSchema

T = TypeVar("T")

List = Annotated[list[T], Field(fail_fast=True)]  # One error, however many items are wrong.
TokenIds = List[StrictInt]
Object = InstanceOf[dict[str, Any]]  # To copy a large one would hold up the event loop.


def _shortened(salt: str) -> str:
    """Each of a request's prompts gets a copy, and each sequence hashes it."""
    return salt if len(salt) < 128 else sha512(salt.encode(errors="surrogatepass")).hexdigest()


CacheSalt = Annotated[str, AfterValidator(_shortened)]


def _described(required: list[str], **properties: Any) -> WithJsonSchema:
    return WithJsonSchema({"type": "object", "required": required, "properties": properties})


_TEXT, _OBJECT = {"type": "string"}, {"type": "object"}
_FUNCTION = _described(["name"], name=_TEXT, description=_TEXT, parameters=_OBJECT).json_schema
_URL = _described(["url"], url=_TEXT).json_schema
_PART = _described(
    ["type"], type={"enum": ["text", "image_url"]}, text=_TEXT, image_url=_URL
).json_schema

Message = Annotated[
    Object,
    _described(
        ["role"],
        role={**_TEXT, "examples": ["user"]},
        content={"anyOf": [_TEXT, {"type": "array", "items": _PART}, {"type": "null"}]},
        tool_calls={"type": "array", "items": _OBJECT},
    ),
]
Tool = Annotated[Object, _described(["function"], type={"enum": ["function"]}, function=_FUNCTION)]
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


class Body(BaseModel):
    model: str | None = None


class GenerationRequest(Body):
    """What completions and chat share. A field that `SamplingParams` has too is passed to it."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    n: int | None = None
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Object | None = None
    allowed_token_ids: TokenIds | None = None
    bad_words: List[str] | None = None
    stop: str | List[str] | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: TokenIds | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    early_stopping: bool | str | None = None
    thinking_token_budget: int | None = None
    repetition_detection: Object | None = None

    response_format: ResponseFormat | None = None
    structured_outputs: Object | None = None
    guided_json: Object | str | None = None
    guided_regex: str | None = None
    guided_choice: List[str] | None = None
    guided_grammar: str | None = None
    guided_decoding_backend: str | None = None
    guided_whitespace_pattern: str | None = None

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    add_special_tokens: bool | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None
    priority: int | None = None
    request_id: str | None = None
    cache_salt: CacheSalt | None = None
    user: str | None = None
    vllm_xargs: Object | None = None
    kv_transfer_params: Object | None = None
    ec_transfer_params: Object | None = None
    logits_processors: List[Any] | None = None
    watermarking: bool | None = None
    prompt_logprob_token_ids: Any = None
    prompt_logprob_start: int | None = None
    trace_decode_token_ids: Any = None


class CompletionRequest(GenerationRequest):
    prompt: str | List[str] | TokenIds | List[TokenIds] = Field(union_mode="left_to_right")
    max_tokens: int | None = 16
    logprobs: int | None = None
    suffix: str | None = None
    prompt_embeds: Any = None


class Conversation(BaseModel):
    """What the chat template is given."""

    messages: List[Message] | None = None
    tools: List[Tool] | None = None
    tool_choice: str | Object | None = None
    functions: List[Object] | None = None  # These two are the older form of those two.
    function_call: str | Object | None = None
    documents: List[Object] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: str | None = None
    verbosity: str | None = None
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None


class ChatCompletionRequest(GenerationRequest, Conversation):
    messages: List[Message]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    return_prompt_text: bool | None = None
    modalities: List[str] | None = None
    audio: Object | None = None
    moderation: Object | None = None
    web_search_options: Object | None = None


class TokenizeRequest(Body, Conversation):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeRequest(Body):
    tokens: TokenIds
