"""Decoders that classify by the logits of a few tokens, as rerankers do by "yes" and "no"."""

from typing import Any, NamedTuple

from vllm import checks
from vllm.config import ModelConfig
from vllm.config.hub import ModelFiles
from vllm.config.tokenizer import load_tokenizer

_KEY = "classifier_from_token"
_CONTRAST, _EACH = "from_2_way_softmax", "no_post_processing"
_LOGITS = "causal_logits"


class LabelTokens(NamedTuple):
    """As in `PoolingConfig`."""

    labels: tuple[int, ...]
    baseline: int | None = None


def find_label_tokens(
    model: ModelConfig, files: ModelFiles, modules: list[tuple[str, str]]
) -> LabelTokens | None:
    """From sentence-transformers' `modules`, or else upstream's keys in the config."""
    if [kind for kind, _ in modules] == ["Transformer", "LogitScore"]:
        values = files.read_json(f"{modules[1][1]}/config.json") or {}
        checks.choice("module_input_name", values.get("module_input_name", _LOGITS), [_LOGITS])
        true, false = values.get("true_token_id"), values.get("false_token_id")
        return LabelTokens(
            (_token_id("true_token_id", true, model),),
            None if false is None else _token_id("false_token_id", false, model),
        )
    if not (words := _setting(model, _KEY)):
        return None
    ids = _spelled_tokens(checks.items(_KEY, words), model)
    method = _setting(model, "method") or (_CONTRAST if len(ids) == 2 else _EACH)
    if checks.choice("method", method, (_CONTRAST, _EACH)) == _EACH:
        return LabelTokens(ids)
    if len(ids) != 2:
        checks.refuse(_KEY, words, f"a false token and then a true one, for {_CONTRAST}")
    return LabelTokens(ids[1:], ids[0])


def _setting(model: ModelConfig, key: str) -> Any:
    config = model.hf_config
    return getattr(config, key, None) or getattr(config.get_text_config(), key, None)


def _token_id(name: str, value: Any, model: ModelConfig) -> int:
    return checks.integer(name, value, 0, model.vocab_size - 1)


def _spelled_tokens(words: list[Any], model: ModelConfig) -> tuple[int, ...]:
    if (tokenizer := load_tokenizer(model)) is None:
        checks.refuse("skip_tokenizer_init", True, f"False, as the config has {_KEY}")
    vocabulary = tokenizer.get_vocab()
    for word in words:
        if checks.text(_KEY, word) not in vocabulary:
            checks.refuse(_KEY, word, "made of tokens, as the vocabulary spells them")
    return tuple(_token_id(_KEY, vocabulary[word], model) for word in words)
