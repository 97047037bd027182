"""Requests to a model that embeds or classifies: their tokens, and the last touches to results."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import numpy as np

from vllm import checks
from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.frontend.prompts import PromptReader, in_turn
from vllm.frontend.wrapping import Form, Wrapped, Wrapper
from vllm.pooling_params import PoolingParams

_USES = {
    "generate": "generates text. To embed, start it with runner='pooling' (--runner pooling)",
    "embed": "is an embedding model. Use embed or score (/v1/embeddings, /score or /rerank)",
    "classify": "is a classifier. Use classify, or score if it has one label (/classify, /score "
    "or /rerank)",
    "token_classify": "classifies tokens. Use encode (/pooling)",
}


class PoolingPrompt(NamedTuple):
    prompt: Any  # With its token ids.
    pair_start: int | None
    pool_start: int
    finish: Callable[[bytes], np.ndarray]  # From the engine's result to the user's.


def refuse_task(model: ModelConfig, asked: str) -> NoReturn:
    """Say what the model is for."""
    use = _USES[model.pooling.task if model.pooling else "generate"]
    raise VLLMValidationError(f"This model can't {asked}: it {use}.", parameter="model")


class PoolingReader:
    def __init__(
        self, model: ModelConfig, tokenizer: Any, prompts: PromptReader, max_model_len: int
    ) -> None:
        assert model.pooling is not None
        self._model, self._config, self._tokenizer = model, model.pooling, tokenizer
        self._prompts, self._max_model_len = prompts, max_model_len
        self._typed = getattr(model.hf_config, "type_vocab_size", 0) > 1
        self._wrapper = Wrapper(model.pooling, tokenizer)

    def read(self, prompt: Any, params: PoolingParams, add_special_tokens: bool) -> PoolingPrompt:
        """A dict may also have `text_pair` beside its text, or `token_type_ids` beside its ids.

        Ids are taken as they are, and so is a text with `templated` set beside it. Beside a pair,
        `chat_template` replaces the model's own, and `instruction` its saved prompt.
        """
        params, config = params.clone(), self._config
        by_token = config.methods == ("all",)
        if params.task not in (None, config.task, f"token_{config.task}" if by_token else None):
            refuse_task(self._model, f"{params.task!s:.50}")
        self._check_dimensions(params.dimensions)
        keep = self._max_model_len if params.truncate_prompt_tokens == -1 else None
        keep = keep or params.truncate_prompt_tokens
        if keep and keep > self._max_model_len:
            expected = f"at most max_model_len, {self._max_model_len}"
            checks.refuse("truncate_prompt_tokens", keep, expected)
        if isinstance(prompt, Mapping):
            given = dict(prompt)
        else:
            given = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        from_left = keep is not None and params.truncation_side == "left"
        if given.get("prompt_token_ids") is None:
            wrapped = self._wrap(given, params.prompt_name, add_special_tokens, keep)
            if from_left and (wrapped.templated or wrapped.pool_start):
                expected = '"right", as this model needs the prompt that goes before a text'
                checks.refuse("truncation_side", "left", expected)
            ids, types = self._encode(wrapped, add_special_tokens, keep, from_left)
            pool_start = min(wrapped.pool_start, len(ids) - 1)
        else:
            if params.prompt_name:
                checks.refuse("prompt_name", params.prompt_name, "unset with token ids")
            pool_start = 0
            kept = slice(-keep, None) if keep and from_left else slice(keep)
            ids = checks.items("prompt", given["prompt_token_ids"])[kept]
            types = checks.items("token_type_ids", given.get("token_type_ids") or ())[kept]
        activation = config.activation if params.activated(config.use_activation) else "identity"
        shape = (len(ids), -1) if by_token else (-1,)
        cut_by_model = config.task == "embed" and not (by_token or params.dimensions)
        truncate_dim = config.saved.truncate_dim if cut_by_model else None
        return PoolingPrompt(
            given | {"prompt_token_ids": ids},
            _pair_start(types, len(ids)) if self._typed else None,
            pool_start,
            partial(_finish, shape, params.dimensions, activation, truncate_dim),
        )

    def _wrap(
        self,
        prompt: Mapping[str, Any],
        name: str | None,
        add_special_tokens: bool,
        keep: int | None,
    ) -> Wrapped:
        texts = [checks.text("prompt", prompt.get("prompt"))]
        if prompt.get("text_pair") is not None:
            texts.append(checks.text("text_pair", prompt["text_pair"]))
        for text in texts:
            self._prompts.check_text(text, cut=keep is not None)
        if instruction := prompt.get("instruction"):
            self._prompts.check_text(checks.text("instruction", instruction), cut=False)
            if name:
                checks.refuse("prompt_name", name, "unset with an instruction")
        if not prompt.get("templated"):
            form = Form(instruction or self._wrapper.prompt(name), prompt.get("chat_template"))
            return self._wrapper.wrap(texts, form, add_special_tokens, bool(instruction))
        if name:
            checks.refuse("prompt_name", name, "unset with messages")
        return Wrapped(texts)

    def _encode(
        self, wrapped: Wrapped, add_special_tokens: bool, keep: int | None, from_left: bool
    ) -> tuple[list[int], list[int]]:
        # The tokenizer's own truncation is a setting that all threads would share. And given as a
        # batch, a second text that is empty still counts as one.
        encoded = in_turn(
            lambda *given, **options: self._tokenizer(*([x] for x in given), **options),
            *wrapped.texts,
            add_special_tokens=add_special_tokens and not wrapped.templated,
            return_token_type_ids=True,
            return_attention_mask=False,
            verbose=False,
        )
        (ids,), (types,) = encoded["input_ids"], encoded["token_type_ids"]
        if keep is None or len(ids) <= keep:
            return ids, types
        owners = encoded.sequence_ids()[: len(ids) - wrapped.suffix] + [None] * wrapped.suffix
        if from_left:
            positions = [len(ids) - 1 - x for x in reversed(_kept_positions(owners[::-1], keep))]
        else:
            positions = _kept_positions(owners, keep)
        return [ids[i] for i in positions], [types[i] for i in positions]

    def _check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is None:
            return
        hf_config = self._model.hf_config
        listed = getattr(hf_config, "matryoshka_dimensions", None)
        if self._config.task != "embed":
            checks.refuse("dimensions", dimensions, "unset for a classifier")
        if listed and dimensions not in listed:
            checks.refuse("dimensions", dimensions, f"one of {', '.join(map(str, listed))}")
        if not listed and not getattr(hf_config, "is_matryoshka", False):
            expected = "unset, unless the model's config or hf_overrides sets is_matryoshka"
            checks.refuse("dimensions", dimensions, expected)
        checks.integer("dimensions", dimensions, 1, self._config.size)


def _kept_positions(owners: list[int | None], keep: int) -> list[int]:
    """Cut texts' ends, the longer text's first. `owners` has None for the tokenizer's own marks."""
    if (room := keep - owners.count(None)) < 0:
        expected = f"at least {owners.count(None)}, for the special tokens"
        checks.refuse("truncate_prompt_tokens", keep, expected)
    shorter = int(owners.count(1) < owners.count(0))
    left = {shorter: min(owners.count(shorter), room // 2)}
    left[1 - shorter] = room - left[shorter]
    positions = []
    for position, owner in enumerate(owners):
        if owner is not None:
            left[owner] -= 1
        if owner is None or left[owner] >= 0:
            positions.append(position)
    return positions


def _pair_start(types: list[int], length: int) -> int | None:
    start = types.count(0)
    if types and (not start or types != [0] * start + [1] * (length - start)):
        checks.refuse("token_type_ids", types, "zeros and then any ones, one for each token")
    return start or None


def _finish(
    shape: tuple[int, ...],
    dimensions: int | None,
    activation: str,
    truncate_dim: int | None,
    data: bytes,
) -> np.ndarray:
    x = np.frombuffer(data, np.float32).reshape(shape)[..., :dimensions].copy()
    if activation == "normalize":
        x /= np.maximum(np.sqrt((x * x).sum(-1, keepdims=True)), 1e-12)
    if activation == "sigmoid":
        return np.exp(-np.logaddexp(0, -x))
    if activation == "softmax":
        return np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True))
    return x[..., :truncate_dim]
