"""From the constraint that a user asks for to a checked `ConstraintSpec`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.parsers import Parsers
from vllm.structured import schema as schemas
from vllm.structured.backend import Grammar
from vllm.structured.spec import ConstraintSpec, Reasoning
from vllm.types.structured_outputs import StructuredOutputsParams


class SpecBuilder:
    """Makes the checks that need no backend. They are quick, in proportion to the size."""

    def __init__(self, config: EngineConfig, tokenizer: Any) -> None:
        self._config = config.structured_outputs_config
        self._limits = config.limits
        self._tokenizer = tokenizer

    def build(self, params: StructuredOutputsParams, prompt: Sequence[int]) -> ConstraintSpec:
        name = params._parameter
        if self._tokenizer is None:
            message = f"{name} needs a tokenizer. Unset skip_tokenizer_init."
            raise VLLMValidationError(message, parameter=name)
        grammar = self._grammar(params, name)
        return ConstraintSpec(grammar, self._reasoning(prompt), name, params._call_marker)

    def after(self, prompt: Sequence[int], spec: ConstraintSpec) -> ConstraintSpec:
        """The same constraint, for another prompt."""
        return replace(spec, reasoning=self._reasoning(prompt))

    def schema_text(self, name: str, schema: schemas.Schema) -> str:
        return _compact(self._schema(name, schema))

    def _grammar(self, params: StructuredOutputsParams, name: str) -> Grammar:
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
                return Grammar("choice", self._text(name, _compact(choices)))
            case "json":
                schema = self._schema(name, params.json)
            case _:
                checks.boolean("json_object", params.json_object)
                schema = {"type": "object"}
        whitespace = None
        if params.whitespace_pattern is not None:
            whitespace = self._text("whitespace_pattern", params.whitespace_pattern)
        elif params.disable_any_whitespace or self._config.disable_any_whitespace:
            whitespace = ""
        return Grammar("json", _compact(schema), whitespace)

    def _schema(self, name: str, value: Any) -> schemas.Schema:
        if isinstance(value, str) and sum(map(value.count, "[{,")) > self._limits.max_grammar_bytes:
            self._text(name, value)  # Too large however it is spaced, so it isn't parsed.
        schema = schemas.unwrapped(schemas.load_schema(value, name))
        self._text(name, _compact(schema))
        if (depth := schemas.depth(schema)) > self._limits.max_schema_depth:
            self._over_limit(name, f"nests {depth} deep", "max_schema_depth")
        schemas.check_schema(schema, name)
        return schema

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
        if not self._config.reasoning_parser or not (parser := self._parsers.reasoning_parser):
            return None
        state = self._parsers.reasoning_state(prompt)
        return None if state == "closed" else Reasoning(parser.start, parser.end, state == "open")


def _compact(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
