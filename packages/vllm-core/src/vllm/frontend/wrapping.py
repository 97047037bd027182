"""Puts texts in the prompt and the chat template that sentence-transformers would."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from vllm import checks
from vllm.config import PoolingConfig
from vllm.exceptions import VLLMValidationError

_PAIR_ROLES = "query", "document"


class Wrapped(NamedTuple):
    texts: list[str]  # One, or a pair.
    templated: bool = False  # Then it holds its special tokens.
    pool_start: int = 0  # How many of its first tokens are left out of the pooling.
    suffix: int = 0  # How many of its last tokens are the template's, and outlast truncation.


class Wrapper:
    def __init__(self, config: PoolingConfig, tokenizer: Any) -> None:
        self._saved, self._tokenizer = config.saved, tokenizer
        self._include_prompt = config.include_prompt
        self._suffixes: dict[tuple[str, int], int] = {}  # By prompt and number of texts.

    def prompt(self, name: str | None) -> str:
        """None names the model's default, and the empty string no prompt."""
        if name is None:
            name = self._saved.default_prompt_name
        if not name:
            return ""
        if name not in self._saved.prompts:
            known = ", ".join(self._saved.prompts) or "it has none"
            checks.refuse("prompt_name", name, f"empty, or one of the model's prompts ({known})")
        return self._saved.prompts[name]

    def wrap(self, texts: Sequence[str], prompt: str, add_special_tokens: bool) -> Wrapped:
        if self._saved.lower_case:
            prompt, texts = prompt.lower(), [text.lower() for text in texts]
        if self._saved.message_format:
            suffix = self._suffix(prompt, len(texts))
            return Wrapped([self._render(prompt, texts)], templated=True, suffix=suffix)
        pool_start = 0
        if prompt and not self._include_prompt:
            ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            pool_start = len(ids) - any(
                last in self._tokenizer.all_special_ids for last in ids[-1:]
            )
        return Wrapped([prompt + texts[0], *texts[1:]], pool_start=pool_start)

    def _render(self, prompt: str, texts: Sequence[str]) -> str:
        turns = list(zip(_PAIR_ROLES if len(texts) == 2 else ["user"], texts, strict=True))
        turns = [("system", prompt), *turns] if prompt else turns
        as_parts = self._saved.message_format == "structured"
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in turns
        ]
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, **self._saved.template_kwargs
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise VLLMValidationError(
                f"The model's chat template failed on this input: {error}", parameter="prompt"
            ) from error

    def _suffix(self, prompt: str, count: int) -> int:
        """It is what stays the same at the end when the texts change."""
        if (prompt, count) not in self._suffixes:
            probes = [[f"{word} {place}{word}" for place in range(count)] for word in ("x", "7")]
            rendered = [self._render(prompt, texts) for texts in probes]
            if not all(text in rendered[0] for text in probes[0]):
                roles = " and ".join(_PAIR_ROLES) if count == 2 else "user"
                raise VLLMValidationError(
                    f"The model's chat template doesn't show the messages of {roles}, so the "
                    "input would be lost.",
                    parameter="prompt",
                )
            first, second = self._tokenizer(rendered, add_special_tokens=False)["input_ids"]
            same = (a == b for a, b in zip(first[::-1], second[::-1], strict=False))
            self._suffixes[prompt, count] = sum(takewhile(bool, same))
        return self._suffixes[prompt, count]
