"""The fields that requests share. These fix only the types: the front end checks the values.

Null is the same as unset, and unknown fields are ignored. So a field that would change a result is
declared even if it isn't built, and is then refused.
"""

import dataclasses
from collections.abc import Mapping
from functools import cache
from hashlib import sha512
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import AfterValidator, BaseModel, Field, InstanceOf, StrictInt

from vllm.api import SamplingParams, checks

T = TypeVar("T")

Json = dict[str, Any]
List = Annotated[list[T], Field(fail_fast=True)]  # One error, however many items are wrong.
TokenIds = List[StrictInt]
Object = InstanceOf[dict[str, Any]]  # To copy a large one would hold up the event loop.


def _shortened(salt: str) -> str:
    """Each of a request's prompts gets a copy, and each sequence hashes it."""
    return salt if len(salt) < 128 else sha512(salt.encode(errors="surrogatepass")).hexdigest()


CacheSalt = Annotated[str, AfterValidator(_shortened)]


class Setting(NamedTuple):
    """A value for `SamplingParams`, and the client's name for it, which errors use."""

    field: str
    value: Any


Settings = dict[str, Setting]  # By the name in `SamplingParams`.


class Body(BaseModel):
    model: str | None = None

    def refuse_unbuilt(self, features: Mapping[str, str]) -> None:
        """`features` has, by field, what it would need."""
        for name, feature in features.items():
            if getattr(self, name):
                checks.unsupported(name, feature)


class SamplingFields(Body):
    """Every request for generation has these, in any dialect."""

    stream: bool | None = None
    min_tokens: int | None = None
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
    thinking_token_budget: int | None = None
    repetition_detection: Object | None = None
    structured_outputs: Object | None = None
    priority: int | None = None
    cache_salt: CacheSalt | None = None
    vllm_xargs: Object | None = None
    kv_transfer_params: Object | None = None
    ec_transfer_params: Object | None = None
    watermarking: bool | None = None

    def settings(self) -> Settings:
        """The fields that `SamplingParams` has too. A dialect adds those that it spells apart."""
        given = ((name, getattr(self, name)) for name in _sampling_names(type(self)))
        return {name: Setting(name, value) for name, value in given if value is not None}


class TemplateFields(BaseModel):
    """Every request with a conversation has these, in any dialect."""

    chat_template_kwargs: Object | None = None
    mm_processor_kwargs: Object | None = None
    media_io_kwargs: Object | None = None

    def template_options(self) -> dict[str, Any]:
        """As keywords for `Conversation`."""
        if self.media_io_kwargs:
            checks.unsupported("media_io_kwargs", "options for decoding media")
        return {
            "chat_template_kwargs": self.chat_template_kwargs,
            "mm_processor_kwargs": self.mm_processor_kwargs,
        }


class ConversationRequest(SamplingFields, TemplateFields):
    """Asks for the next message of a conversation."""

    moderation: Object | None = None

    def settings(self) -> Settings:
        if self.moderation is not None:
            checks.unsupported("moderation", "moderation")
        return super().settings()


@cache
def _sampling_names(kind: type[SamplingFields]) -> list[str]:
    names = (field.name for field in dataclasses.fields(SamplingParams))
    return [name for name in names if name in kind.model_fields]
