"""From the constraint that a user asks for to a checked `ConstraintSpec`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.parsers import Parsers
from vllm.structured import schema as schemas
from vllm.structured import tags
from vllm.structured.backend import Grammar
from vllm.structured.spec import ConstraintSpec, Reasoning
from vllm.types.structured_outputs import StructuredOutputsParams

_RECENT_TAGS = 32  # An agent sends the same tools with each turn.


class SpecBuilder:
    """Makes the checks that need no backend. They are quick, in proportion to the size."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._config = config.structured_outputs_config
        self._limits = config.limits
        self._tokenizer = tokenizer
        self._recent_tag = lru_cache(_RECENT_TAGS)(self._tag)

    def build(
        self, params: StructuredOutputsParams, prompt: Sequence[int]
    ) -> ConstraintSpec | None:
        """None for an optional constraint that can't be used."""
        name, chat = params._parameter, params._chat
        optional = chat is not None and chat.optional
        try:
            grammar = self._grammar(params, name)
        except VLLMValidationError:
            if optional:
                return None
            raise
        whole_reply = grammar.kind == "structural_tag" and chat is not None and not chat.free_text
        return ConstraintSpec(
            grammar,
            reasoning=self._reasoning(prompt) if chat is None else chat.reasoning,
            parameter=name,
            optional=optional,
            self_delimiting=whole_reply or grammar.kind in ("json", "choice"),
        )

    def after(
        self, params: StructuredOutputsParams, prompt: Sequence[int], spec: ConstraintSpec
    ) -> ConstraintSpec:
        """What `build` made of `params`, for another prompt. A chat's has its reasoning given."""
        return spec if params._chat else replace(spec, reasoning=self._reasoning(prompt))

    def schema_text(self, name: str, schema: schemas.Schema) -> str:
        return schemas.compact(self._schema(name, schema))

    def _grammar(self, params: StructuredOutputsParams, name: str) -> Grammar:
        if self._tokenizer is None:
            message = f"{name} needs a tokenizer. Unset skip_tokenizer_init."
            raise VLLMValidationError(message, parameter=name)
        match params.kind():
            case "regex":
                return Grammar("regex", self._text(name, params.regex))
            case "grammar":
                text = self._text(name, params.grammar)
                return Grammar("grammar", text.removeprefix("\ufeff").replace("\r\n", "\n"))
            case "choice":
                choices = [checks.text(name, item) for item in checks.items(name, params.choice)]
                if not choices:
                    checks.refuse(name, params.choice, "a choice of at least one string")
                return Grammar("choice", self._text(name, schemas.compact(choices)))
            case "structural_tag":
                given = schemas.json_text(params.structural_tag, name)
                is_small = len(given) <= self._limits.max_grammar_bytes
                text = (self._recent_tag if is_small else self._tag)(name, given)
                return Grammar("structural_tag", text, self._whitespace(params))
            case "json":
                schema = self._schema(name, params.json)
            case _:
                checks.boolean("json_object", params.json_object)
                schema = {"type": "object"}
        return Grammar("json", schemas.compact(schema), self._whitespace(params))

    def _whitespace(self, params: StructuredOutputsParams) -> str | None:
        if params.whitespace_pattern is not None:
            return self._text("whitespace_pattern", params.whitespace_pattern)
        return "" if params.disable_any_whitespace or self._config.disable_any_whitespace else None

    def _tag(self, name: str, value: str) -> str:
        self._check_marks(name, value)
        format = tags.load_format(value, name)
        text = self._text(name, schemas.compact(format))
        for node in tags.subformats(format):
            if isinstance(schema := node.get("json_schema"), dict) and node.get("strict", True):
                self._check_schema(name, schema)
        return text

    def _schema(self, name: str, value: Any) -> schemas.Schema:
        self._check_marks(name, value)
        schema = schemas.unwrapped(schemas.load_schema(value, name))
        self._text(name, schemas.compact(schema))
        self._check_schema(name, schema)
        return schema

    def _check_marks(self, name: str, value: Any) -> None:
        if isinstance(value, str) and sum(map(value.count, "[{,")) > self._limits.max_grammar_bytes:
            self._text(name, value)  # Too large however it is spaced, so it isn't parsed.

    def _check_schema(self, name: str, schema: schemas.Schema) -> None:
        if (depth := schemas.depth(schema)) > self._limits.max_schema_depth:
            self._over_limit(name, f"nests {depth} deep", "max_schema_depth")
        schemas.check_schema(schema, name)

    def _text(self, name: str, value: Any) -> str:
        if (size := len(checks.text(name, value).encode())) > self._limits.max_grammar_bytes:
            self._over_limit(name, f"has {size} bytes", "max_grammar_bytes")
        return value

    def _over_limit(self, name: str, problem: str, limit: str) -> NoReturn:
        raise VLLMValidationError(
            f"{name} {problem}, over the limit of {getattr(self._limits, limit)}. Make it smaller, "
            f"or raise --{limit.replace('_', '-')}.",
            parameter=name,
        )

    @cached_property
    def _parsers(self) -> Parsers:
        return Parsers(self._tokenizer, reasoning_parser=self._config.reasoning_parser)

    def _reasoning(self, prompt: Sequence[int]) -> Reasoning | None:
        """Outside a chat nothing takes reasoning out of the text, so it has to be asked for."""
        if not self._config.reasoning_parser:
            return None
        return self._parsers.reasoning(self._parsers.reasoning_state(prompt))
