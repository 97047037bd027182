"""What a request asks of the model."""

import copy
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from typing import Any, Self

from vllm import checks
from vllm.types.structured_outputs import GuidedDecodingParams as GuidedDecodingParams
from vllm.types.structured_outputs import StructuredOutputsParams, as_params

_GREEDY_BELOW = 1e-5
_MIN_TEMPERATURE = 0.01
_NOT_FOR_BEAMS = (
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "logit_bias",
    "bad_words",
    "allowed_token_ids",
    "logits_processors",
    "structured_outputs",
    "guided_decoding",
    "logprob_token_ids",
    "repetition_detection",
    "thinking_token_budget",
)


class RequestOutputKind(Enum):
    CUMULATIVE = 0  # Each output holds everything so far.
    DELTA = 1  # Each holds what is new.
    FINAL_ONLY = 2  # There is one, at the end.


@dataclass(frozen=True)
class RepetitionDetectionParams:
    """End an output once it ends in one pattern of tokens, `min_count` times over."""

    max_pattern_size: int = 0  # 0 is off.
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        name = "repetition_detection"
        maximum = checks.integer(f"{name}.max_pattern_size", self.max_pattern_size, 0)
        checks.integer(f"{name}.min_pattern_size", self.min_pattern_size, 0, maximum)
        checks.integer(f"{name}.min_count", self.min_count, 2 if maximum else 0)


@dataclass
class SamplingParams:
    """How to pick tokens and when to stop. None means the default, except for `max_tokens`.

    What depends on the model, such as a token id's range, is checked when a request is made.
    """

    # LangChain reads these annotations, so they can't move to a base class.
    n: int = 1
    best_of: int | None = None  # Generate this many, and return the `n` most likely.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off.
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None is up to the context's end.
    min_tokens: int = 0
    logprobs: int | None = None  # -1 is the whole vocabulary.
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None  # Keep the last so many. -1 is as many as fit.
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # Each takes ([prompt ids,] output ids, logits) and returns logits.
    logits_processors: list[Callable[..., Any]] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None  # Its older name.
    extra_args: dict[str, Any] | None = None
    thinking_token_budget: int | None = None  # Reasoning ends after so many tokens. -1 is off.
    use_beam_search: bool = False  # With `best_of` beams, or else `n`.
    length_penalty: float = 1.0  # A beam's score is its logprob over its length to this power.
    early_stopping: bool | str = False  # Or "never".
    repetition_detection: RepetitionDetectionParams | None = None
    truncation_side: str | None = None  # With "right", `truncate_prompt_tokens` keeps the first.

    def __post_init__(self) -> None:
        for name, default in _DEFAULTS.items():
            if getattr(self, name) is None:
                setattr(self, name, default)
            elif isinstance(default, bool) and name != "early_stopping":
                setattr(self, name, checks.boolean(name, getattr(self, name)))
        self._check_randomness()
        self._check_counts()
        self._check_lists()
        self._check_constraint()
        self._check_repetition()
        self._check_search()
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", self.output_kind, "a RequestOutputKind")

    @classmethod
    def from_optional(cls, *args: Any, **values: Any) -> Self:
        """Like the constructor, but holds `logit_bias` to OpenAI's range of -100 to 100."""
        params = cls(*args, **values)
        if bias := params.logit_bias:
            params.logit_bias = {token: min(max(x, -100.0), 100.0) for token, x in bias.items()}
        return params

    def clone(self) -> Self:
        """A copy, checked again in case of changes. Logits processors are shared."""
        params = copy.copy(self)
        params.__post_init__()
        return params

    def __repr__(self) -> str:
        plain = vars(SamplingParams())
        changed = (f"{key}={x!r}" for key, x in vars(self).items() if x != plain.get(key))
        return f"SamplingParams({', '.join(changed)})"

    def _check_randomness(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 0, open_low=True
        )
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, open_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.temperature < _GREEDY_BELOW:
            self.temperature, self.top_p, self.top_k, self.min_p = 0.0, 1.0, 0, 0.0
        else:
            self.temperature = max(self.temperature, _MIN_TEMPERATURE)
        if self.seed is not None:
            seed = checks.integer("seed", self.seed)
            self.seed = None if seed == -1 else seed

    def _check_counts(self) -> None:
        self.n = checks.integer("n", self.n, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        lows = {"best_of": self.n, "max_tokens": 1, "logprobs": -1, "prompt_logprobs": -1}
        for name, low in (*lows.items(), ("truncate_prompt_tokens", -1)):
            value = getattr(self, name)
            if value is True and name.endswith("logprobs"):
                value = 1
            setattr(self, name, value if value is None else checks.integer(name, value, low))
        if self.thinking_token_budget is not None:
            budget = checks.integer("thinking_token_budget", self.thinking_token_budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget
        if self.truncation_side is not None:
            checks.choice("truncation_side", self.truncation_side, ("left", "right"))
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", 0, "at least 1, or -1")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", self.min_tokens, f"at most max_tokens, {self.max_tokens}")
        for name in "n", "best_of":
            if (
                self.temperature == 0
                and (getattr(self, name) or 1) > 1
                and not self.use_beam_search
            ):
                checks.refuse(name, getattr(self, name), "1 when sampling is greedy")

    def _check_repetition(self) -> None:
        name, given = "repetition_detection", self.repetition_detection
        if given is not None and not isinstance(given, RepetitionDetectionParams):
            known = [field.name for field in fields(RepetitionDetectionParams)]
            items = checks.mapping(name, given).items()
            values = {checks.choice(name, key, known): x for key, x in items if x is not None}
            self.repetition_detection = RepetitionDetectionParams(**values)

    def _check_search(self) -> None:
        self.length_penalty = checks.number("length_penalty", self.length_penalty, -10, 10)
        if self.early_stopping not in (True, False, "never"):
            checks.refuse("early_stopping", self.early_stopping, "True, False or 'never'")
        if self.early_stopping != "never":
            self.early_stopping = bool(self.early_stopping)
        names = _NOT_FOR_BEAMS if self.use_beam_search else ("length_penalty", "early_stopping")
        for name in names:
            value = getattr(self, name)
            if value != _DEFAULTS[name] if name in _DEFAULTS else value or value == 0:
                word = "with" if self.use_beam_search else "without"
                checks.refuse(name, value, f"unset {word} use_beam_search")

    def _check_constraint(self) -> None:
        self.structured_outputs = as_params("structured_outputs", self.structured_outputs)
        self.guided_decoding = as_params("guided_decoding", self.guided_decoding)
        if self.structured_outputs and self.guided_decoding:
            checks.refuse("guided_decoding", self.guided_decoding, "unset with structured_outputs")

    def _check_lists(self) -> None:
        self.stop = _words("stop", self.stop)
        self.bad_words = _words("bad_words", self.bad_words)
        if self.stop and not self.detokenize:
            checks.refuse("stop", self.stop, "unset when detokenize is False")
        if self.stop_token_ids is None:
            self.stop_token_ids = []
        for name in "stop_token_ids", "allowed_token_ids", "logprob_token_ids":
            if (ids := getattr(self, name)) is not None:
                setattr(self, name, [checks.integer(name, x, 0) for x in checks.items(name, ids)])
        if self.allowed_token_ids == []:
            checks.refuse("allowed_token_ids", [], "unset, or a list of at least one token id")
        if self.logit_bias is not None:
            self.logit_bias = {
                _bias_key(token): checks.number("logit_bias", bias)
                for token, bias in checks.mapping("logit_bias", self.logit_bias).items()
            }
        if self.logits_processors is not None:
            self.logits_processors = checks.items("logits_processors", self.logits_processors)
            if not all(map(callable, self.logits_processors)):
                checks.refuse("logits_processors", self.logits_processors, "a list of functions")
        if self.extra_args is not None:
            self.extra_args = dict(checks.mapping("extra_args", self.extra_args))


@dataclass
class BeamSearchParams:
    """For `LLM.beam_search`. Beams are ranked by the model's own logprobs, at any `temperature`."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
    early_stopping: bool | str = False


_DEFAULTS = {
    field.name: field.default
    for field in fields(SamplingParams)
    if field.default not in (None, MISSING) and field.name != "max_tokens"
}


def _words(name: str, value: Any) -> list[str]:
    if value is None:
        return []
    words = [value] if isinstance(value, str) else checks.items(name, value)
    if not all(checks.text(name, word) for word in words):
        checks.refuse(name, value, "strings that aren't empty")
    return words


def _bias_key(key: Any) -> int:
    """JSON spells a key as a string."""
    if isinstance(key, str) and key.isascii() and key.isdecimal() and len(key) < 19:
        return int(key)
    if isinstance(key, str):
        checks.refuse("logit_bias", key, "keyed by token ids")
    return checks.integer("logit_bias", key, 0)
