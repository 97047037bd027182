"""What a grammar plugin provides."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal

from vllm.structured.schema import close_objects, compact

if TYPE_CHECKING:
    from vllm.structured.vocabulary import Vocabulary
    from vllm.types.constraint import TokenConstraint


@dataclass(frozen=True, slots=True)
class Grammar:
    """A set of texts. `text` is JSON for a schema, and a JSON list of strings for a choice.

    For a structural tag it is the JSON of the tag's format. No plugin's backend is given one.
    """

    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    text: str
    # For "json", a regex for the gaps between its tokens. With "", only one space may follow a
    # comma or a colon. With None, the backend chooses, and must bound them.
    whitespace: str | None = None


class GrammarBackend(ABC):
    """Turns grammars into token masks. An instance serves one engine."""

    # Whether each grammar is first compiled in a worker process, which holds it to the time limit
    # and takes any crash. The class must then be importable.
    tried_apart: ClassVar[bool] = True

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def translate(self, grammar: Grammar) -> tuple[Grammar, bool]:
        """Return what `compile` is to take, and whether its masks let out only valid texts.

        If they may not, each finished text is validated against the schema. With `tried_apart`
        this runs only in the worker, on a vocabulary that has few ordinary tokens.
        """
        if grammar.kind != "json":
            return grammar, True
        close_objects(schema := json.loads(grammar.text))
        text = compact(schema)
        return replace(grammar, text=text), False

    @abstractmethod
    def compile(self, grammar: Grammar) -> Callable[[], TokenConstraint]:
        """Return what starts a sequence's constraint, or raise a ValueError that says why not.

        Both run on any thread. A constraint allows `vocabulary.eos_token_ids` wherever the text
        is complete. If the sequence goes on after one of those, it allows only them.
        """
