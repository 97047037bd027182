"""Puts texts in the prompt and the chat template that sentence-transformers would."""

from collections.abc import Sequence
from functools import lru_cache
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


class Form(NamedTuple):
    """What goes around the texts."""

    prompt: str
    chat_template: str | None = None  # In place of the tokenizer's.


class Wrapper:
    def __init__(self, config: PoolingConfig, tokenizer: Any) -> None:
        self._saved, self._tokenizer = config.saved, tokenizer
        self._include_prompt = config.include_prompt
        self._suffix = lru_cache(maxsize=32)(self._find_suffix)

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

    def wrap(
        self, texts: Sequence[str], form: Form, add_special_tokens: bool, instructed: bool = False
    ) -> Wrapped:
        """If `instructed`, the prompt is the request's own, and must reach the model."""
        if self._saved.lower_case:
            form, texts = form._replace(prompt=form.prompt.lower()), [x.lower() for x in texts]
        prompt = form.prompt
        if self._saved.message_format or form.chat_template:
            suffix, text = self._suffix(form, len(texts)), self._render(form, texts)
            if instructed and prompt.strip() not in text:
                checks.refuse("instruction", prompt, "unset, as the chat template doesn't show it")
            return Wrapped([text], templated=True, suffix=suffix)
        pool_start = 0
        if prompt and not self._include_prompt:
            ids = self._tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
            pool_start = len(ids) - any(
                last in self._tokenizer.all_special_ids for last in ids[-1:]
            )
        return Wrapped([prompt + texts[0], *texts[1:]], pool_start=pool_start)

    def _render(self, form: Form, texts: Sequence[str]) -> str:
        turns = list(zip(_PAIR_ROLES if len(texts) == 2 else ["user"], texts, strict=True))
        turns = [("system", form.prompt), *turns] if form.prompt else turns
        as_parts = self._saved.message_format == "structured"
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if as_parts else text}
            for role, text in turns
        ]
        variables = dict(self._saved.template_kwargs)
        if form.chat_template:  # Those written for upstream take the prompt as a variable.
            variables["chat_template"] = form.chat_template
            variables |= {"instruction": form.prompt} if form.prompt else {}
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise VLLMValidationError(
                f"The model's chat template failed on this input: {error}", parameter="prompt"
            ) from error

    def _find_suffix(self, form: Form, count: int) -> int:
        """It is what stays the same at the end when the texts change."""
        probes = [[f"{word} {place}{word}" for place in range(count)] for word in ("x", "7")]
        rendered = [self._render(form, texts) for texts in probes]
        if not all(text in rendered[0] for text in probes[0]):
            roles = " and ".join(_PAIR_ROLES) if count == 2 else "user"
            raise VLLMValidationError(
                f"The chat template doesn't show the messages of {roles}, so the input would be "
                "lost.",
                parameter="prompt",
            )
        first, second = self._tokenizer(rendered, add_special_tokens=False)["input_ids"]
        same = (a == b for a, b in zip(first[::-1], second[::-1], strict=False))
        return sum(takewhile(bool, same))
