"""What is done with a new grammar before the engine's process compiles it."""

import json
from collections.abc import Callable
from contextlib import suppress

from vllm.api import Grammar, GrammarBackend, Vocabulary


def trials(
    backend_class: type[GrammarBackend] | None, vocabulary: Vocabulary
) -> Callable[[Grammar], tuple[Grammar, bool] | None]:
    """For `WorkerPool`. With no backend, a trial only checks that a schema is valid."""
    backend = backend_class(vocabulary) if backend_class else None

    def attempt(grammar: Grammar) -> tuple[Grammar, bool] | None:
        if grammar.kind == "json":
            from vllm_structured.schema_drafts import modernize
            from vllm_structured.validation import validator

            validator(modernize(json.loads(grammar.text)), counts=False)
        if backend is None:
            return None
        translated, exact = backend.translate(grammar)
        with suppress(BaseException):  # If it isn't for want of tokens, the parent meets it too.
            backend.compile(translated)
        return translated, exact

    return attempt
