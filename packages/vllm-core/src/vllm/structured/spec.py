"""A request's constraint, checked, as plain data that can cross processes."""

from dataclasses import dataclass

from vllm.structured.backend import Grammar


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Free text that may come before the grammar's."""

    start: str
    end: str
    opened: bool  # By the prompt. If not, the model may open it, or answer at once.


@dataclass(frozen=True, slots=True)
class ConstraintSpec:
    grammar: Grammar
    reasoning: Reasoning | None = None
    parameter: str = "structured_outputs"  # The field that errors name.
    call_marker: str | None = None  # If set, the text is free but for what follows each of these.
