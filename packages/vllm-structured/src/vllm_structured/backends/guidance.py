"""The llguidance backend."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, regex_to_lark

from vllm.api import Grammar, GrammarBackend, Vocabulary
from vllm_structured.backends.matcher import Matcher, MatcherPool
from vllm_structured.gbnf import is_gbnf

# Sets of tokens that are allowed in one go where possible. The short ones serve `maxLength`.
_SLICE_LENGTHS = (2, 3, 4, 5, 6, 8, 10, 13, 16, 30, "")
SLICES = [r"[ \n\r\t]+", *(rf'[^"\\\x00-\x1F\x7F]{{1,{n}}}' for n in _SLICE_LENGTHS)]
# llguidance's own limits end ordinary grammars, which only need a little longer.
LIMITS: dict[str, Any] = {
    "initial_lexer_fuel": 5_000_000,
    "step_lexer_fuel": 5_000_000,
    "step_max_items": 5_000_000,
    "max_items_in_row": 100_000,
}

# Forcing would call back into Python, from the mask threads, to tokenize each fixed stretch.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
_QUOTED = re.compile(
    r"""(?://|\#).* | "(?:[^"\\\n]|\\.)*"? | /(?:[^/\\\n]|\\.)*/?
    | '(?P<single>(?:[^'\\\n]|\\.)*)(?P<closed>')?""",
    re.VERBOSE,
)
_RULE = re.compile(r"^[ \t]*[?!]?([a-z_]\w*)[ \t]*:", re.MULTILINE)


class GuidanceBackend(GrammarBackend):
    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        tokens = TokenizerWrapper(_Tokens(vocabulary))
        self._tokenizer = LLTokenizer(tokens, eos_token=vocabulary.eos_token_ids, slices=SLICES)
        self._limits = LLParserLimits(verbose_errors=False, **LIMITS)

    def translate(self, grammar: Grammar) -> tuple[Grammar, bool]:
        """To Lark. The imports are here since only worker processes need them."""
        exact = True
        if grammar.kind == "json":
            from vllm_structured.json_grammar.values import schema_to_lark
            from vllm_structured.schema_drafts import modernize

            text, exact = schema_to_lark(modernize(json.loads(grammar.text)), grammar.whitespace)
        elif grammar.kind == "grammar" and is_gbnf(grammar.text):
            from vllm_structured.gbnf.to_lark import gbnf_to_lark

            text = gbnf_to_lark(grammar.text, self.vocabulary)
        else:
            text = _lark(grammar)
        return Grammar("grammar", text), exact

    def compile(self, grammar: Grammar) -> Callable[[], Matcher]:
        source = LLMatcher.grammar_from_lark(f"{grammar.text}\n{_OPTIONS}")
        pool = MatcherPool(
            partial(LLMatcher, self._tokenizer, source, log_level=0, limits=self._limits)
        )
        return partial(Matcher.start, pool)


class _Tokens:
    """A tokenizer as llguidance takes one.

    Its own reader treats every added token as special, so no grammar could hold "<think>".
    """

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.tokens = vocabulary.pieces
        self.eos_token_id = vocabulary.eos_token_ids[0]
        self.special_token_ids = sorted(vocabulary.special_token_ids)
        self._bytes = {piece[0]: t for t, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._bytes[byte] for byte in text if byte in self._bytes]


def _lark(grammar: Grammar) -> str:
    match grammar.kind:
        case "regex":
            if (len(grammar.text) - len(grammar.text.rstrip("\\"))) % 2:
                raise ValueError("the regex ends with a lone backslash")
            return f"start: /{regex_to_lark(grammar.text, 'd') or '(?:)'}/"
        case "choice":
            return f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, json.loads(grammar.text)))}"
    text = _QUOTED.sub(_double_quoted, grammar.text)
    rules = _RULE.findall(text)
    if rules and "start" not in rules:
        return f"{text}\nstart: {'root' if 'root' in rules else rules[0]}"
    return text


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _double_quoted(match: re.Match[str]) -> str:
    """vLLM's Lark also has 'literals' in single quotes."""
    if not match["closed"]:
        return match[0]
    swaps = {'"': '\\"', "\\'": "'"}
    return '"' + re.sub(r'\\.|"', lambda m: swaps.get(m[0], m[0]), match["single"]) + '"'
