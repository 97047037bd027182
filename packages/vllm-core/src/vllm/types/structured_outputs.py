"""The constraint that a user asks for."""

import logging
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cache
from typing import Any, Self

from vllm import checks
from vllm.exceptions import VLLMValidationError
from vllm.plugins.choice import backend_name

logger = logging.getLogger(__name__)

KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Free text that may come before the grammar's."""

    start: str
    end: str
    opened: bool  # By the prompt. If not, the model may open it, or answer at once.


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatRules:
    """What a chat's parsers know of its constraint."""

    reasoning: Reasoning | None = None
    free_text: bool = False  # Whether it holds only the calls in a text that is otherwise free.
    optional: bool = False  # Nobody asked for it, so it gives way rather than fail a request.


@dataclass
class StructuredOutputsParams:
    """Exactly one of `json`, `regex`, `choice`, `grammar`, `json_object` and `structural_tag`."""

    json: Any = None  # A JSON Schema: a dict, its text or a pydantic class.
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark.
    json_object: bool | None = None
    _: KW_ONLY
    whitespace_pattern: str | None = None  # A regex for the space between JSON's tokens.
    disable_any_whitespace: bool | None = False
    disable_additional_properties: bool | None = False  # They are off unless a schema allows them.
    disable_fallback: bool | None = False  # No backend falls back on another.
    structural_tag: str | dict[str, Any] | None = None  # Its JSON, or that as text.
    # The request's field that errors name.
    _parameter: str = field(default="structured_outputs", repr=False, compare=False)
    _chat: ChatRules | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.kind()

    def kind(self) -> str:
        """The name of the constraint that is set."""
        if len(given := self._given()) != 1:
            raise VLLMValidationError(
                f"{self._parameter} must set exactly one of {', '.join(KINDS)}, got "
                f"{' and '.join(given) or 'none'}.",
                parameter=self._parameter,
            )
        return given[0]

    def _given(self) -> list[str]:
        unset = {"json_object"} if self.json_object is False else set()
        return [kind for kind in KINDS if getattr(self, kind) is not None and kind not in unset]


@dataclass
class GuidedDecodingParams(StructuredOutputsParams):
    """The older name. It may be empty, which asks for nothing."""

    backend: str | None = None
    _parameter: str = field(default="guided_decoding", repr=False, compare=False, kw_only=True)

    def __post_init__(self) -> None:
        if self.backend is not None:
            backend_name("guided_decoding_backend", self.backend)
            _warn_of_backend()
        if self:
            super().__post_init__()

    def __bool__(self) -> bool:
        return bool(self._given())

    @classmethod
    def from_optional(cls, *args: Any, **kwargs: Any) -> Self | None:
        return cls(*args, **kwargs) or None


def as_params(name: str, value: Any) -> StructuredOutputsParams | None:
    """The value of the argument `name`, which may be a dict. None if it asks for nothing."""
    if value is None or isinstance(value, StructuredOutputsParams):
        return value or None
    known = [field.name for field in fields(GuidedDecodingParams) if field.name[0] != "_"]
    for key in checks.mapping(name, value):
        if key not in known:
            checks.refuse(name, key, f"a dict with keys among {', '.join(known)}")
    return GuidedDecodingParams(**value, _parameter=name) or None


@cache
def _warn_of_backend() -> None:
    logger.warning("A request's own grammar backend has no effect: the engine's serves them all.")
