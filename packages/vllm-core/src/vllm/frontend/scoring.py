"""How well texts match: by a cross-encoder, or by the similarity of their embeddings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vllm import checks
from vllm.config import ModelConfig
from vllm.frontend.pooling import refuse_task
from vllm.frontend.prompts import in_turn
from vllm.outputs import RequestOutput

Similarity = Callable[[np.ndarray, np.ndarray], Any]

# As sentence-transformers names them. Higher is closer.
_SIMILARITIES: dict[str, Similarity] = {
    "cosine": lambda a, b: a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-12),
    "dot": np.dot,
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class Scoring:
    """One text with each of a list, or two lists in step. Pool `prompts`, then `combine`."""

    def __init__(
        self,
        model: ModelConfig,
        first: Any,
        second: Any,
        names: tuple[str, str] = ("text_1", "text_2"),
        *,
        chat_template: str | None = None,
        instruction: str | None = None,
    ) -> None:
        """Only a cross-encoder takes a `chat_template`, which is Jinja, or an `instruction`."""
        pooling = model.pooling
        self._crossed = pooling is not None and pooling.task == "classify"
        if pooling is None or pooling.methods == ("all",) or (self._crossed and pooling.size != 1):
            refuse_task(model, "score")
        given = {"chat_template": chat_template, "instruction": instruction}
        form = {name: value for name, value in given.items() if value}
        if form and not self._crossed:
            checks.refuse(*next(iter(form.items())), "unset, as this model embeds each text alone")
        self._similarity = _SIMILARITIES[pooling.saved.similarity]
        firsts, seconds = _texts(names[0], first), _texts(names[1], second)
        if len(firsts) not in (1, len(seconds)):
            expected = f"one text, or as many as {names[1]} has ({len(seconds)})"
            checks.refuse(names[0], len(firsts), expected)
        self._pairs = [(i % len(firsts), len(firsts) + i) for i in range(len(seconds))]
        texts = firsts + seconds
        self.prompts: list[dict[str, str]] = (
            [{"prompt": texts[i], "text_pair": texts[j], **form} for i, j in self._pairs]
            if self._crossed
            else [{"prompt": text} for text in texts]
        )

    def combine(self, outputs: Sequence[RequestOutput]) -> list[RequestOutput]:
        """An output for each pair, whose `pooled` is its one score."""
        if self._crossed:
            return list(outputs)
        return [_compared(outputs[i], outputs[j], self._similarity) for i, j in self._pairs]


def first_tokens(tokenizer: Any, text: str, count: int) -> str:
    """The start of `text` that its first `count` tokens spell."""
    how = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
    spans = in_turn(tokenizer, text, **how)["offset_mapping"]
    # Two tokens may share a character, which then goes with the later.
    return text if len(spans) <= count else text[: min(spans[count - 1][1], spans[count][0])]


def _compared(first: RequestOutput, second: RequestOutput, similarity: Similarity) -> RequestOutput:
    a, b = first.pooled, second.pooled
    if a is None or b is None:
        return replace(second, pooled=None, error=first.error or second.error)
    score = similarity(a, b)
    ids = first.prompt_token_ids + second.prompt_token_ids
    return replace(second, prompt_token_ids=ids, pooled=np.array([score], np.float32))


def _texts(name: str, value: Any) -> list[str]:
    listed = [value] if isinstance(value, str | Mapping) else checks.items(name, value)
    if not listed:
        checks.refuse(name, value, "a text, or a list of at least one")
    return [checks.text(name, x.get("prompt") if isinstance(x, Mapping) else x) for x in listed]
