"""A request's constraint, checked, as plain data that can cross processes."""

from dataclasses import dataclass

from vllm.structured.backend import Grammar
from vllm.types.structured_outputs import Reasoning as Reasoning


@dataclass(frozen=True, slots=True)
class ConstraintSpec:
    grammar: Grammar
    reasoning: Reasoning | None = None
    parameter: str = "structured_outputs"  # The field that errors name.
    optional: bool = False  # If so, a text is left free where the grammar can't be used.
    self_delimiting: bool = False  # Nothing can follow a whole text, as with JSON or a choice.
