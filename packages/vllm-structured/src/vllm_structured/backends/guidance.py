"""The llguidance backend."""

from __future__ import annotations

import json
import re
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from vllm.api import Grammar, GrammarBackend, Vocabulary
from vllm_structured.backends.matcher import MAX_SURPLUS, Matcher, MatcherPool
from vllm_structured.gbnf import is_gbnf
from vllm_structured.lark import quoted, regex_terminal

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
        self._surplus: deque[object] = deque(maxlen=MAX_SURPLUS)

    def translate(self, grammar: Grammar) -> tuple[Grammar, bool]:
        """To Lark. The imports are here since only worker processes need them."""
        exact = True
        if grammar.kind == "json":
            from vllm_structured.json_grammar.values import schema_to_lark
            from vllm_structured.schema_drafts import modernize

            text, exact = schema_to_lark(modernize(json.loads(grammar.text)), grammar.whitespace)
        elif grammar.kind == "structural_tag":
            from vllm_structured.tag_grammar.formats import tag_to_lark

            text, exact = tag_to_lark(grammar, self.vocabulary, self._to_lark)
        elif grammar.kind == "regex":
            text = f"start: {regex_terminal(grammar.text)}"
        elif grammar.kind == "choice":
            text = f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, json.loads(grammar.text)))}"
        else:
            text = self._to_lark(grammar.text)
        return Grammar("grammar", text), exact

    def _to_lark(self, text: str) -> str:
        if is_gbnf(text):
            from vllm_structured.gbnf.to_lark import gbnf_to_lark

            return gbnf_to_lark(text, self.vocabulary)
        text = _QUOTED.sub(_double_quoted, text)
        rules = _RULE.findall(text)
        if rules and "start" not in rules:
            return f"{text}\nstart: {'root' if 'root' in rules else rules[0]}"
        return text

    def compile(self, grammar: Grammar) -> Callable[[], Matcher]:
        source = LLMatcher.grammar_from_lark(f"{grammar.text}\n{_OPTIONS}")
        build = partial(LLMatcher, self._tokenizer, source, log_level=0, limits=self._limits)
        return partial(Matcher.start, MatcherPool(build, self._surplus))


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


def _double_quoted(match: re.Match[str]) -> str:
    """vLLM's Lark also has 'literals' in single quotes."""
    if not match["closed"]:
        return match[0]
    swaps = {'"': '\\"', "\\'": "'"}
    return '"' + re.sub(r'\\.|"', lambda m: swaps.get(m[0], m[0]), match["single"]) + '"'
