"""The engine's way to the grammar compiler, which is a plugin."""

import threading
from collections.abc import Collection
from typing import Any, Protocol

from vllm.config import EngineConfig
from vllm.exceptions import PluginError, VLLMValidationError
from vllm.plugins.kinds import GRAMMAR_COMPILERS
from vllm.structured.spec import ConstraintSpec
from vllm.types.constraint import TokenConstraint


class _Compiler(Protocol):
    def constraint(
        self, spec: ConstraintSpec, stop_token_ids: Collection[int]
    ) -> TokenConstraint | None: ...

    def find_violation(self, schema: str, text: str) -> str | None: ...

    def close(self) -> None: ...


class GrammarCompiler:
    """Safe on any thread. The first call reads the vocabulary, which takes a second or two."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._compiler: _Compiler | None = None

    def constraint(
        self, spec: ConstraintSpec, stop_token_ids: Collection[int] = ()
    ) -> TokenConstraint | None:
        """A new constraint for one sequence. Blocks, and raises VLLMValidationError.

        None for an optional one that can't be used.
        """
        return self._load(spec.parameter).constraint(spec, stop_token_ids)

    def find_violation(self, schema: str, text: str, parameter: str) -> str | None:
        """How `text` breaks `schema`, if it does. Blocks. A ValueError says why it can't tell."""
        return self._load(parameter).find_violation(schema, text)

    def close(self) -> None:
        """End the worker processes, and forget every grammar."""
        if self._compiler is not None:
            self._compiler.close()

    def _load(self, parameter: str) -> _Compiler:
        with self._lock:
            if self._compiler is None:
                try:
                    make = GRAMMAR_COMPILERS.load("default")
                except PluginError as error:
                    message = f"{parameter} can't be used. {error}"
                    raise VLLMValidationError(message, parameter=parameter) from error
                self._compiler = make(self._config, self._tokenizer)
            return self._compiler
