"""From any form of prompt to token ids that fit the context."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from vllm import checks
from vllm.exceptions import PromptTooLongError, VLLMValidationError
from vllm.frontend.token_cache import TokenCache
from vllm.types.encoder_input import EncoderInput

if TYPE_CHECKING:
    from vllm.frontend.multimodal import MediaReader

_PIECE = 2**15  # Characters that are tokenized at a time, to count a long text.
_LONG_BYTES = 2**20
_UNBUILT_KEYS = {
    "prompt_embeds": "prompt embeddings",
    "encoder_prompt": "encoder-decoder models of text",
}


class Prompt(NamedTuple):
    text: str | None
    token_ids: list[int]
    cache_salt: str | None
    encoder_inputs: tuple[EncoderInput, ...]


class Retokenize(NamedTuple):
    """A prompt's text, and what made its ids."""

    text: str
    encode: Callable[[str], list[int]]


def in_turn(tokenize: Callable[..., Any], *texts: str, **options: Any) -> Any:
    """A byte of text can take 200 to tokenize, so long texts go one at a time.

    They share a thread, rather than a lock, since malloc keeps each thread's freed memory apart.
    """
    if sum(len(text.encode()) for text in texts) <= _LONG_BYTES:
        return tokenize(*texts, **options)
    return _long_thread(os.getpid()).submit(tokenize, *texts, **options).result()


@cache
def _long_thread(pid: int) -> ThreadPoolExecutor:
    """One for each process, as a fork leaves threads behind."""
    return ThreadPoolExecutor(1)


class PromptReader:
    def __init__(
        self,
        tokenizer: Any,
        vocab_size: int,
        max_model_len: int,
        media: "MediaReader | None",
        prefix_caching: bool,
    ) -> None:
        self._tokenizer = tokenizer
        self._cache = TokenCache(tokenizer, self._tokenize) if prefix_caching else None
        self._media = media
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len

    def read(
        self,
        prompt: Any,
        max_tokens: int | None,
        keep: int | None,
        add_special_tokens: bool,
        keep_start: bool = False,
    ) -> Prompt:
        """`keep` cuts the prompt to so many tokens, or with -1 to as many as fit."""
        if self._media is not None and self._media.cross is not None:
            prompt, add_special_tokens = _decoder_prompt(prompt), False
        text, ids, salt = _parts(prompt)
        retokenize = None
        if ids is None:
            if text is None:
                checks.refuse("prompt", prompt, "a dict with 'prompt' or 'prompt_token_ids'")
            self.check_text(text, cut=keep is not None)
            ids = self.encode(text, add_special_tokens, salt)
            retokenize = Retokenize(
                text, partial(self._tokenize, add_special_tokens=add_special_tokens)
            )
        ids = checks.token_ids("prompt", ids, self._vocab_size)
        inputs: tuple[EncoderInput, ...] = ()
        extras = prompt if isinstance(prompt, Mapping) else {}
        data = extras.get("multi_modal_data")
        if self._media is not None:
            options = extras.get("mm_processor_kwargs")
            ids, inputs = self._media.read(ids, data, options, salt, retokenize)
        elif data is not None and not (isinstance(data, dict) and not data):
            message = "multi_modal_data must be unset, as this model reads only text."
            raise VLLMValidationError(message, parameter="multi_modal_data")
        # The last token generated needs no place in the context.
        maximum = self._max_model_len - (max_tokens != 1)
        if keep == -1:
            keep = max(self._max_model_len - (max_tokens or 1), 0) or maximum
        if keep:
            start = 0 if keep_start else max(len(ids) - keep, 0)
            if self._media is not None:
                inputs = self._media.within(inputs, start, start + keep)
            ids = ids[start : start + keep]
        if not ids:
            raise VLLMValidationError(
                "The prompt is empty. It needs at least one token.", parameter="prompt"
            )
        if len(ids) > maximum:
            full = len(ids) == self._max_model_len
            self._too_long(f"{len(ids)} tokens" + ", which leaves no room for output" * full)
        return Prompt(text, ids, salt, inputs)

    def encode(self, text: str, add_special_tokens: bool, salt: str | None) -> list[int]:
        if self._cache is None or add_special_tokens:  # A chat's template has written its own.
            return self._tokenize(text, add_special_tokens)
        return self._cache.encode(text, salt)

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> list[int]:
        encode = self._tokenizer.encode
        return in_turn(encode, text, add_special_tokens=add_special_tokens, verbose=False)

    def check_text(self, text: str, cut: bool) -> None:
        if self._tokenizer is None:
            checks.refuse("prompt", text, "token ids with skip_tokenizer_init")
        # Tokenizing takes time and memory, so a text that can't possibly fit is spared it.
        maximum = self._max_model_len
        if cut or len(text.encode()) <= 8 * maximum:
            return
        # A cut between pieces adds only a few tokens, so twice the context is a safe bound.
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = accumulate(len(self._tokenizer.encode(x, verbose=False)) for x in pieces)
        if len(text) > self._longest_token * maximum or (
            len(text) > _PIECE and any(count > 2 * maximum for count in counts)
        ):
            self._too_long(f"{len(text)} characters, more than that many tokens can hold")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._tokenizer.get_vocab()))

    def _too_long(self, size: str) -> NoReturn:
        raise PromptTooLongError(
            f"This model's maximum context length is {self._max_model_len} tokens, and the prompt "
            f"has {size}. Shorten it, set truncate_prompt_tokens, or raise max_model_len.",
            parameter="prompt",
        )


def _decoder_prompt(prompt: Any) -> Any:
    """The form with two prompts, as one. The encoder's has only `multi_modal_data`."""
    if not isinstance(prompt, Mapping) or prompt.get("encoder_prompt") is None:
        return prompt
    encoder = checks.mapping("encoder_prompt", prompt["encoder_prompt"])
    if encoder.get("prompt"):
        checks.refuse("encoder_prompt", encoder["prompt"], "without text, for this model")
    decoder = prompt.get("decoder_prompt")
    if not isinstance(decoder, Mapping):
        decoder = {"prompt_token_ids" if isinstance(decoder, list) else "prompt": decoder}
    return {**prompt, **encoder, "encoder_prompt": None, "prompt": None, **decoder}


def _parts(prompt: Any) -> tuple[str | None, Any, str | None]:
    if isinstance(prompt, str):
        return checks.text("prompt", prompt), None, None
    if not isinstance(prompt, Mapping):
        if isinstance(prompt, bytes) or not hasattr(prompt, "__len__"):
            checks.refuse("prompt", prompt, "a string, a list of token ids or a dict")
        return None, prompt, None
    for key, feature in _UNBUILT_KEYS.items():
        if (value := prompt.get(key)) is not None and not (isinstance(value, dict) and not value):
            checks.unsupported(key, feature)
    text, salt = (
        None if prompt.get(key) is None else checks.text(key, prompt[key])
        for key in ("prompt", "cache_salt")
    )
    if salt == "":
        checks.refuse("cache_salt", salt, "unset, or a string that isn't empty")
    return text, prompt.get("prompt_token_ids"), salt
