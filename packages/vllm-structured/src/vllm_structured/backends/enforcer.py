"""The lm-format-enforcer backend. It is pure Python, and works on whole characters."""

import copy
import json
import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import lmformatenforcer as lmfe
import numpy as np

from vllm.api import Grammar, GrammarBackend, Vocabulary, subschemas

# It would pass over these without a word.
UNENFORCED = (
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "prefixItems",
    "contains",
    "uniqueItems",
    "unevaluatedItems",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedProperties",
    "not",
    "if",
)
MAX_WHITESPACE = 12
# The tokens that it would let spoil JSON: in a string, or else by the last mark written. With an
# exponent, it would take a fraction for an integer.
FAULTS = {
    "string": r".*[\x00-\x1f]",
    ",": r"\s*[]}]",
    ".": r"\D",
    "0": r"\d*[eE]",  # Any digit.
}


class EnforcerBackend(GrammarBackend):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        self.texts: dict[int, str] = {}
        for token, piece in enumerate(vocabulary.pieces):
            if piece and token not in vocabulary.special_token_ids:
                with suppress(UnicodeDecodeError):
                    self.texts[token] = piece.decode()
        # It would let a control character into a JSON string.
        in_json = {t: s for t, s in self.texts.items() if s.isspace() or min(s) >= " "}
        tokens = [(token, text, True) for token, text in in_json.items()]
        self.data = lmfe.TokenEnforcerTokenizerData(tokens, str, [], False, len(vocabulary.pieces))
        # Its own alphabet lacks the characters that come only within longer tokens.
        self.alphabet = "".join(sorted(set("".join(in_json.values()))))
        self.faults = {
            context: vocabulary.mask(
                t for t, s in in_json.items() if re.match(pattern, s, re.DOTALL)
            )
            for context, pattern in FAULTS.items()
        }

    def compile(self, grammar: Grammar) -> Callable[[], "Enforcer"]:
        try:
            return self._compile(grammar)
        except Exception as error:  # It raises every kind, plain `Exception` too.
            raise ValueError(str(error) or type(error).__name__) from error

    def _compile(self, grammar: Grammar) -> Callable[[], "Enforcer"]:
        config = lmfe.CharacterLevelParserConfig(
            alphabet=self.alphabet,
            max_consecutive_whitespaces=MAX_WHITESPACE,
            max_json_array_length=0,
        )
        match grammar.kind:
            case "json":
                start = self._json(grammar, config)
            case "regex":
                pattern = lmfe.RegexParser(_unanchored(grammar.text), config)
                start = lambda: pattern  # noqa: E731
            case "choice":
                choices = json.loads(grammar.text)
                self._check_spelling(choices)
                union = lmfe.UnionParser(list(map(lmfe.StringParser, choices)))
                start = lambda: union  # noqa: E731
            case _:
                raise ValueError("lm-format-enforcer takes no grammar. Use the default backend")
        Enforcer(self, start()).fill_mask(self.vocabulary.mask(()))  # Some faults show only now.
        return lambda: Enforcer(self, start())

    def _json(self, grammar: Grammar, config: Any) -> Callable[[], Any]:
        if grammar.whitespace is not None:
            raise ValueError("lm-format-enforcer has no whitespace options. Leave them unset")
        schema, patterns = json.loads(grammar.text), {}
        for node in subschemas(schema):
            if keys := [key for key in UNENFORCED if node.get(key, False) is not False]:
                raise ValueError(f"lm-format-enforcer can't enforce {keys[0]!r}")
            if "pattern" in node:  # Or it would be compiled on the engine's loop.
                pattern = _unanchored(node["pattern"])
                patterns[pattern] = lmfe.RegexParser(pattern, config)
            self._check_spelling([*node.get("properties", ()), *node.get("enum", ())])

        def start() -> Any:
            parser = lmfe.JsonSchemaParser(schema, config)
            parser.context.regex_parser_cache = patterns
            return parser

        return start

    def _check_spelling(self, values: list[Any]) -> None:
        used = {character for value in values if isinstance(value, str) for character in value}
        if missing := used.difference(self.data.tokenizer_alphabet):
            raise ValueError(
                f"lm-format-enforcer can't write {min(missing)!r}, which is no single token. "
                "Use the default backend"
            )


class Enforcer:
    """Steps the parser itself, since a `TokenEnforcer` would keep every prefix of the text."""

    def __init__(self, backend: EnforcerBackend, parser: Any) -> None:
        self._backend = backend
        self._parser = parser
        self._enforcer = lmfe.TokenEnforcer(backend.data, lmfe.StringParser(""))
        self._last: tuple[Hashable, np.ndarray] | None = None
        self._is_json = isinstance(parser, lmfe.JsonSchemaParser)
        self._quoted = self._escaped = False
        self._mark = ""

    def fill_mask(self, mask: np.ndarray) -> None:
        key, vocabulary = self._parser.cache_key(), self._backend.vocabulary
        if self._last is None or key is None or key != self._last[0]:
            self._enforcer.root_parser = self._parser
            self._enforcer.prefix_states.clear()
            self._enforcer.allowed_token_cache.clear()
            tokens = self._enforcer.get_allowed_tokens([]).allowed_tokens
            if self._parser.can_end():
                done = self._is_json and not self._parser.get_allowed_characters().strip()
                tokens = vocabulary.eos_token_ids + ([] if done else tokens)
            if not tokens:
                raise ValueError("lm-format-enforcer found no token that can come next")
            self._last = key, vocabulary.mask(tokens)
        mask[:] = self._last[1]
        if self._is_json and (context := "string" if self._quoted else self._mark) in FAULTS:
            mask &= ~self._backend.faults[context]

    def fork(self) -> "Enforcer":
        return copy.copy(self)  # A parser is never changed, only replaced.

    def advance(self, token: int) -> None:
        if token in self._backend.vocabulary.eos_token_ids:
            self._parser = lmfe.StringParser("")
            return
        for character in self._backend.texts[token]:
            if character not in self._parser.get_allowed_characters():
                raise ValueError(f"token {token} is outside the grammar")
            self._parser = self._parser.add_character(character)
            self._mark = "0" if character.isdigit() else character.strip() or self._mark
            self._quoted ^= character == '"' and not self._escaped
            self._escaped = character == "\\" and not self._escaped


def _unanchored(pattern: str) -> str:
    pattern = pattern.removeprefix("^")
    return pattern if pattern.endswith("\\$") else pattern.removesuffix("$")
