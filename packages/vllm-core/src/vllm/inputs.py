"""The forms of a prompt. These are typed dicts, so plain dicts do as well."""

from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]  # Only prompts with the same salt share cached prefixes.
    multi_modal_data: NotRequired[
        dict[str, Any] | None
    ]  # By "image", "video" or "audio": one, or a list.
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str | None]  # Only reported back, as `RequestOutput.prompt`.
    cache_salt: NotRequired[str | None]
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]


PromptType = str | list[int] | TextPrompt | TokensPrompt
