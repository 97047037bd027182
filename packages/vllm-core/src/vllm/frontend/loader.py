"""The part of admission that is done beside the engine, since its results can't leave a process."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.structured.compiler import GrammarCompiler

if TYPE_CHECKING:
    from vllm.engine.core import Engine
    from vllm.structured.spec import ConstraintSpec
    from vllm.types.adapters import Adapter
    from vllm.types.constraint import TokenConstraint
    from vllm.types.messages import EngineRequest


class LoadedSequence(NamedTuple):
    request: EngineRequest
    constraint: TokenConstraint | None
    adapter: Adapter | None


class SequenceLoader:
    """Compiles the grammar and reads the LoRA adapter that a prompt needs, and then queues it."""

    def __init__(self, engine: Engine, get_tokenizer: Callable[[], Any]) -> None:
        """`get_tokenizer` is called for the first grammar."""
        self._engine, self._get_tokenizer = engine, get_tokenizer
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    def load(
        self, requests: Sequence[EngineRequest], spec: ConstraintSpec | None
    ) -> list[LoadedSequence]:
        """For one prompt's sequences. Safe in any thread. Raises `VLLMValidationError`."""
        source, stop_token_ids = requests[0].adapter, requests[0].sampling.stop_token_ids
        adapter = self._engine.read_adapter(source) if source else None
        loaded = []
        for request in requests:
            constraint = None if spec is None else self._grammars().constraint(spec, stop_token_ids)
            loaded.append(LoadedSequence(request, constraint, adapter))
        return loaded

    def queue(self, sequences: Sequence[LoadedSequence]) -> None:
        """All of them, or if the engine refuses one, none. For the engine's thread."""
        try:
            for request, constraint, adapter in sequences:
                self._engine.add(request, constraint, adapter)
        except ValueError:
            self._engine.abort(sequence.request.id for sequence in sequences)
            raise

    def close(self) -> None:
        if self._compiler is not None:
            self._compiler.close()

    def _grammars(self) -> GrammarCompiler:
        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(self._engine.config, self._get_tokenizer())
            return self._compiler
