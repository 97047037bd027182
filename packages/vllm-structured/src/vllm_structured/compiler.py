"""Compiles grammars, and keeps the latest."""

import json
import logging
import threading
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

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
    subformats,
)
from vllm_structured.answer_validator import REMEDY, AnswerValidator
from vllm_structured.triggers import (
    AfterTriggers,
    Spelling,
    Start,
    TriggerMasks,
    after_trigger,
    free_triggers,
)
from vllm_structured.workers import CrashError, TimeLimitError, WorkerPool
from vllm_structured.wrappers import AfterReasoning, ReasoningMasks, Validated, WithStopTokens

logger = logging.getLogger("vllm.structured")

CACHE_ENTRIES = 256
CACHE_CHARACTERS = 2**22  # Of source text, which compiled size follows.
MAX_TRIALS = 4  # At one time.
_FOR_TAGS = "llguidance"  # The backend that takes structural tags.


@dataclass
class _CachedGrammar:
    size: int
    lock: threading.Lock = field(default_factory=threading.Lock)
    result: Start | str | None = None  # A string says why it was refused.


class _Backend(NamedTuple):
    backend: GrammarBackend
    trials: WorkerPool


class CachingCompiler:
    """Safe on any thread. The first call reads the vocabulary, which takes a second or two."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._backends: dict[type[GrammarBackend], _Backend] = {}
        self._seconds = config.limits.max_grammar_compile_seconds
        self._validator = AnswerValidator(self._seconds)
        self._cache: OrderedDict[tuple[Grammar, bool], _CachedGrammar] = OrderedDict()
        self._reasoning: dict[Reasoning, ReasoningMasks] = {}

    def constraint(
        self, spec: ConstraintSpec, stop_token_ids: Collection[int] = ()
    ) -> TokenConstraint | None:
        """A new constraint for one sequence. Blocks, and raises VLLMValidationError."""
        if isinstance(start := self._compiled(spec.grammar, spec.optional), str):
            if spec.optional:
                return None
            message = f"{spec.parameter} can't be used: {start.rstrip('.')}."
            raise VLLMValidationError(message, parameter=spec.parameter)
        constraint, vocabulary = start(), self._vocabulary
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
            for _, trials in self._backends.values():
                trials.close()
            self._validator.close()
            self._cache.clear()

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return _vocabulary(self._tokenizer, self._config.model_config)

    @cached_property
    def _spelling(self) -> Spelling:
        return Spelling(self._vocabulary)

    def _backend(self, grammar: Grammar) -> _Backend:
        name = self._config.structured_outputs_config.backend
        kind = GRAMMAR_BACKENDS.load(_FOR_TAGS if grammar.kind == "structural_tag" else name)
        with self._lock:
            if kind not in self._backends:
                if not self._vocabulary.eos_token_ids:
                    raise ValueError("the model has no end-of-sequence token")
                trials = WorkerPool(
                    "vllm_structured.trial:trials",
                    kind if kind.tried_apart else None,
                    self._vocabulary.reduced(),
                    seconds=self._seconds,
                    max_workers=MAX_TRIALS,
                )
                self._backends[kind] = _Backend(kind(self._vocabulary), trials)
            return self._backends[kind]

    def _compiled(self, grammar: Grammar, optional: bool = False) -> Start | str:
        entry = self._entry(grammar, optional)
        with entry.lock:
            if entry.result is None:
                entry.result = self._compile(grammar, optional)
                if optional and isinstance(entry.result, str):
                    logger.warning("Some tools' calls are left unconstrained: %r", entry.result)
            return entry.result

    def _entry(self, grammar: Grammar, optional: bool) -> _CachedGrammar:
        with self._lock:
            if (key := (grammar, optional)) not in self._cache:
                size = len(grammar.text) + len(grammar.whitespace or "")
                total = size + sum(entry.size for entry in self._cache.values())
                while self._cache and (
                    len(self._cache) >= CACHE_ENTRIES or total > CACHE_CHARACTERS
                ):
                    total -= self._cache.popitem(last=False)[1].size
                self._cache[key] = _CachedGrammar(size)
            self._cache.move_to_end(key)
            return self._cache[key]

    def _compile(self, grammar: Grammar, optional: bool) -> Start | str:
        try:
            format = json.loads(grammar.text) if grammar.kind == "structural_tag" else {}
            if triggers := free_triggers(format):
                rests = {each: json.dumps(after_trigger(format, each)) for each in triggers}
                built = {x: self._build(replace(grammar, text=x)) for x in set(rests.values())}
                starts = {trigger: built[rest] for trigger, rest in rests.items()}
                masks = TriggerMasks(starts, self._vocabulary, self._spelling)
                return partial(AfterTriggers, masks, optional)
            return self._build(grammar)
        except TimeLimitError:
            return f"it did not compile in {self._seconds} s. {REMEDY}"
        except CrashError:
            return "it is too complex to compile. Shorten its chains of references"
        except RecursionError:
            return "it nests too deeply"
        except ValueError as error:
            return f"{error!s:.1000}"

    def _build(self, grammar: Grammar) -> Start:
        backend, trials = self._backend(grammar)
        tried = trials.call(grammar) if backend.tried_apart or grammar.kind == "json" else None
        translated, exact = tried or backend.translate(grammar)
        start = backend.compile(translated)
        if exact:
            return start
        self._validator.find("{}", "")  # So that no answer waits for a worker to start.
        if grammar.kind == "structural_tag":
            schemas = [each.get("json_schema") for each in subformats(json.loads(grammar.text))]
            find_violation = partial(self._violation_in_parts, schemas)
        else:
            find_violation = partial(self._violation, grammar.text)
        return lambda: Validated(start(), self._vocabulary, find_violation)

    def _violation(self, schema: str, _: object, text: bytes | bytearray) -> str | None:
        return self._validator.find(schema, text.decode(errors="replace"))

    def _violation_in_parts(self, schemas: list[Any], matcher: Any, _: object) -> str | None:
        """A part that several formats matched need only fit one of their schemas."""
        found: dict[bytes, str | None] = {}
        for place, text in matcher.captures(self._vocabulary.eos_token_ids[0]):
            if found.get(text, True):
                found[text] = self._violation(json.dumps(schemas[int(place)]), None, text)
        return next(filter(None, found.values()), None)


def _vocabulary(tokenizer: Any, model: ModelConfig) -> Vocabulary:
    size, pieces = model.vocab_size, TokenBytes(tokenizer)
    ends = {tokenizer.eos_token_id, *model.eos_token_ids} - {None}
    special = ends | {token for token, added in pieces.added_tokens.items() if added.special}
    return Vocabulary(
        [pieces[token] for token in range(size)],
        sorted(token for token in ends if token < size),
        frozenset(token for token in special if token < size),
    )
