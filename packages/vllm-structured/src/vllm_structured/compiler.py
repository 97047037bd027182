"""Compiles grammars, and keeps the latest."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from vllm.api import (
    GRAMMAR_BACKENDS,
    ConstraintSpec,
    EngineConfig,
    Grammar,
    GrammarBackend,
    ModelConfig,
    Reasoning,
    TokenBytes,
    TokenConstraint,
    VLLMValidationError,
    Vocabulary,
)
from vllm_structured.answer_validator import REMEDY, AnswerValidator
from vllm_structured.calls import CallMasks, WithinCalls
from vllm_structured.workers import CrashError, TimeLimitError, WorkerPool
from vllm_structured.wrappers import AfterReasoning, ReasoningMasks, Validated, WithStopTokens

CACHE_ENTRIES = 256
CACHE_CHARACTERS = 2**22  # Of source text, which compiled size follows.
MAX_TRIALS = 4  # At one time.


@dataclass
class _CachedGrammar:
    size: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: Callable[[], TokenConstraint] | str | None = None  # A string says why it was refused.


class CachingCompiler:
    """Safe on any thread. The first call reads the vocabulary, which takes a second or two."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._backend: GrammarBackend | None = None
        self._seconds = config.limits.max_grammar_compile_seconds
        self._trials: WorkerPool | None = None
        self._validator = AnswerValidator(self._seconds)
        self._cache: OrderedDict[Grammar, _CachedGrammar] = OrderedDict()
        self._reasoning: dict[Reasoning, ReasoningMasks] = {}
        self._calls: dict[str, CallMasks] = {}

    def constraint(
        self, spec: ConstraintSpec, stop_token_ids: Collection[int] = ()
    ) -> TokenConstraint:
        """A new constraint for one sequence. Blocks, and raises VLLMValidationError."""
        backend = self._load_backend(spec.parameter)
        entry = self._entry(spec.grammar)
        with entry.lock:
            if entry.result is None:
                entry.result = self._compile(backend, spec.grammar)
            if isinstance(entry.result, str):
                raise _refusal(spec.parameter, entry.result)
            start = entry.result
        vocabulary = backend.vocabulary
        constraint: TokenConstraint
        if (marker := spec.call_marker) is None:
            constraint = start()
        else:
            if marker not in self._calls:
                self._calls[marker] = CallMasks(marker, vocabulary)
            constraint = WithinCalls(start, self._calls[marker])
        stops = vocabulary.special_token_ids.intersection(stop_token_ids)
        if not stops.issubset(vocabulary.eos_token_ids):
            constraint = WithStopTokens(constraint, vocabulary, stops)
        if (reasoning := spec.reasoning) is not None:
            if reasoning not in self._reasoning:
                opening = self._tokenizer.encode(reasoning.start, add_special_tokens=False)
                self._reasoning[reasoning] = ReasoningMasks(reasoning, opening, vocabulary)
            constraint = AfterReasoning(constraint, self._reasoning[reasoning])
        return constraint

    def find_violation(self, schema: str, text: str) -> str | None:
        return self._validator.find(schema, text)

    def close(self) -> None:
        """End the worker processes, and forget every grammar."""
        with self._lock:
            if self._trials is not None:
                self._trials.close()
            self._validator.close()
            self._cache.clear()

    def _load_backend(self, parameter: str) -> GrammarBackend:
        with self._lock:
            if self._backend is None:
                backend = GRAMMAR_BACKENDS.load(self._config.structured_outputs_config.backend)
                vocabulary = _vocabulary(self._tokenizer, self._config.model_config)
                if not vocabulary.eos_token_ids:
                    raise _refusal(parameter, "the model has no end-of-sequence token")
                self._trials = WorkerPool(
                    "vllm_structured.trial:trials",
                    backend if backend.tried_apart else None,
                    vocabulary.reduced(),
                    seconds=self._seconds,
                    max_workers=MAX_TRIALS,
                )
                self._backend = backend(vocabulary)
            return self._backend

    def _entry(self, grammar: Grammar) -> _CachedGrammar:
        with self._lock:
            if grammar not in self._cache:
                size = len(grammar.text) + len(grammar.whitespace or "")
                total = size + sum(entry.size for entry in self._cache.values())
                while self._cache and (
                    len(self._cache) >= CACHE_ENTRIES or total > CACHE_CHARACTERS
                ):
                    total -= self._cache.popitem(last=False)[1].size
                self._cache[grammar] = _CachedGrammar(size)
            self._cache.move_to_end(grammar)
            return self._cache[grammar]

    def _compile(
        self, backend: GrammarBackend, grammar: Grammar
    ) -> Callable[[], TokenConstraint] | str:
        try:
            translated, exact = self._try(backend, grammar) or backend.translate(grammar)
            start = backend.compile(translated)
            if not exact:  # So that no answer waits for a worker to start.
                self._validator.find(grammar.text, "")
        except TimeLimitError:
            return f"it did not compile in {self._seconds} s. {REMEDY}"
        except CrashError:
            return "it is too complex to compile. Shorten its chains of references"
        except RecursionError:
            return "it nests too deeply"
        except ValueError as error:
            return f"{error!s:.1000}"
        if exact:
            return start
        find_violation = partial(self._validator.find, grammar.text)
        return lambda: Validated(start(), backend.vocabulary, find_violation)

    def _try(self, backend: GrammarBackend, grammar: Grammar) -> tuple[Grammar, bool] | None:
        if self._trials is None or not (backend.tried_apart or grammar.kind == "json"):
            return None
        return self._trials.call(grammar)


def _vocabulary(tokenizer: Any, model: ModelConfig) -> Vocabulary:
    size, pieces = model.vocab_size, TokenBytes(tokenizer)
    ends = {tokenizer.eos_token_id, *model.eos_token_ids} - {None}
    special = ends | {token for token, added in pieces.added_tokens.items() if added.special}
    return Vocabulary(
        [pieces[token] for token in range(size)],
        sorted(token for token in ends if token < size),
        frozenset(token for token in special if token < size),
    )


def _refusal(parameter: str, reason: str) -> VLLMValidationError:
    message = f"{parameter} can't be used: {reason.rstrip('.')}."
    return VLLMValidationError(message, parameter=parameter)
