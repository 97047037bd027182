"""From a request's `SamplingParams` to the engine's `Sampling`, within this engine's limits."""

import inspect
from collections.abc import Callable, Sized
from typing import Any

from vllm import checks
from vllm.config import RequestLimits
from vllm.sampling_params import SamplingParams
from vllm.types.messages import Sampling

_HUGE = 1e30  # The engine's arithmetic is float32.
_MAX_LOGPROB_TOKEN_IDS = 128  # Unless `max_logprobs` allows more.


class SamplingRules:
    def __init__(
        self, vocab_size: int, eos_ids: frozenset[int], limits: RequestLimits, tokenizer: Any
    ) -> None:
        self._vocab_size = vocab_size
        self._eos_ids = eos_ids
        self._limits = limits
        self._tokenizer = tokenizer
        unlimited = limits.max_logprobs == -1
        self._max_logprobs = vocab_size if unlimited else min(limits.max_logprobs, vocab_size)

    def translate(self, params: SamplingParams) -> Sampling:
        """All but what differs between a request's sequences: seeds and logits processors."""
        self._check_sizes(params)
        stop_ids = frozenset(self._ids("stop_token_ids", params.stop_token_ids))
        logprobs = self._logprobs("logprobs", params.logprobs)
        ranked = params.use_beam_search or (params.best_of or 0) > params.n
        if logprobs is None and (params.logprob_token_ids or ranked):
            logprobs = 0
        bias = params.logit_bias or {}
        self._ids("logit_bias", list(bias))
        sampling = Sampling(
            temperature=min(params.temperature, _HUGE),
            top_k=params.top_k if 0 < params.top_k < self._vocab_size else 0,
            top_p=params.top_p,
            min_p=params.min_p,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            repetition_penalty=min(max(params.repetition_penalty, 1 / _HUGE), _HUGE),
            min_tokens=min(params.min_tokens, 2**31 - 1),
            stop_token_ids=stop_ids if params.ignore_eos else stop_ids | self._eos_ids,
            logit_bias={token: min(max(x, -_HUGE), _HUGE) for token, x in bias.items()},
            allowed_token_ids=self._ids("allowed_token_ids", params.allowed_token_ids) or None,
            bad_words=self._bad_words(params.bad_words or []),
            logprobs=logprobs,
            logprob_token_ids=self._ids("logprob_token_ids", params.logprob_token_ids),
            prompt_logprobs=self._logprobs("prompt_logprobs", params.prompt_logprobs),
        )
        _check_some_token_is_left(sampling)
        return sampling

    def _check_sizes(self, params: SamplingParams) -> None:
        for name in "n", "best_of":
            self._within(name, getattr(params, name) or 1, "max_n_sequences", "is {}")
            if params.use_beam_search:
                self._within(name, getattr(params, name) or 1, "max_beam_width", "is {}")
        for name, limit in (
            ("stop", "max_stop_strings"),
            ("stop_token_ids", "max_stop_strings"),
            ("bad_words", "max_bad_words"),
        ):
            self._within(name, len(getattr(params, name)), limit, "has {} entries")
        for name in "stop", "bad_words":
            words: list[Sized] = getattr(params, name)
            longest = max(map(len, words), default=0)
            self._within(name, longest, "max_stop_string_len", "has a string of {} characters")
            if words and self._tokenizer is None:
                checks.refuse(name, words, "unset with skip_tokenizer_init")
        if (repetition := params.repetition_detection) is not None:
            size, phrase = repetition.max_pattern_size, "has patterns of {} tokens"
            self._within("repetition_detection", size, "max_stop_string_len", phrase)
        maximum = max(self._max_logprobs, _MAX_LOGPROB_TOKEN_IDS)
        if len(params.logprob_token_ids or ()) > maximum:
            checks.refuse("logprob_token_ids", params.logprob_token_ids, f"at most {maximum} ids")

    def _within(self, name: str, size: int, limit: str, phrase: str) -> None:
        if size > (maximum := getattr(self._limits, limit)):
            checks.reject(
                name,
                f"{phrase.format(size)}, and the most allowed is {maximum}. Ask for less, "
                f"or start the engine with a higher {limit}.",
                value=size,
            )

    def _ids(self, name: str, ids: list[int] | None) -> tuple[int, ...]:
        return tuple(dict.fromkeys(checks.token_ids(name, ids or (), self._vocab_size)))

    def _logprobs(self, name: str, asked: int | None) -> int | None:
        count = self._vocab_size if asked == -1 else asked
        if count is not None and count > self._max_logprobs:
            whole = self._max_logprobs == self._vocab_size
            source = "the vocabulary's size" if whole else "the engine's max_logprobs"
            checks.refuse(name, asked, f"from 0 to {self._max_logprobs}, {source}")
        return count

    def _bad_words(self, words: list[str]) -> tuple[tuple[int, ...], ...]:
        runs: dict[tuple[int, ...], None] = {}
        for word in words:
            bare = word.lstrip() or word
            for text in {word: None, bare: None, f" {bare}": None}:  # It may follow a space.
                run = self._tokenizer.encode(text, add_special_tokens=False)
                if run and max(run) < self._vocab_size:
                    runs[tuple(run)] = None
        return tuple(runs)


def _check_some_token_is_left(sampling: Sampling) -> None:
    if sampling.allowed_token_ids is None:
        return
    left = set(sampling.allowed_token_ids) - {run[0] for run in sampling.bad_words if len(run) == 1}
    if not (left - sampling.stop_token_ids if sampling.min_tokens else left):
        expected = "a list with a token that neither bad_words nor min_tokens rules out"
        checks.refuse("allowed_token_ids", list(sampling.allowed_token_ids), expected)


def adapt_processor(processor: Any) -> Callable[..., Any]:
    """One sequence's own logits processor, taking (prompt ids, output ids, logits)."""
    if hasattr(processor, "clone"):
        processor = processor.clone()
    try:
        signature = inspect.signature(processor)
        required = [p for p in signature.parameters.values() if p.default is p.empty]
        if len(required) == 3:
            signature.bind(*range(3))
            return processor
        signature.bind(*range(2))
    except (TypeError, ValueError):
        expected = "functions of (output ids, logits) or of (prompt ids, output ids, logits)"
        checks.refuse("logits_processors", processor, expected)
    return lambda prompt, output, logits: processor(output, logits)
