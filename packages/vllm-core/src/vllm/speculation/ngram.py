"""Prompt lookup: proposes what followed the last match of a sequence's final n-gram."""

import sys
from collections.abc import Mapping
from typing import Any

from vllm import checks
from vllm.speculation.proposer import Proposer

_DEFAULT_MIN_N, _DEFAULT_MAX_N = 2, 8


class NgramProposer(Proposer):
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._min_n, self._max_n = options["prompt_lookup_min"], options["prompt_lookup_max"]
        self._text = ""  # A character for each token, since strings are quick to search.

    @classmethod
    def check_options(cls, options: dict[str, Any]) -> dict[str, Any]:
        low, high = options.pop("prompt_lookup_min", None), options.pop("prompt_lookup_max", None)
        super().check_options(options)
        high = None if high is None else checks.integer("prompt_lookup_max", high, 1, 1024)
        low = min(_DEFAULT_MIN_N, high or _DEFAULT_MIN_N) if low is None else low
        low = checks.integer("prompt_lookup_min", low, 1, high or 1024)
        return {"prompt_lookup_min": low, "prompt_lookup_max": high or max(low, _DEFAULT_MAX_N)}

    def propose(self, tokens: list[int], max_tokens: int) -> list[int]:
        self._text += "".join([chr(x % sys.maxunicode) for x in tokens[len(self._text) :]])
        text, end = self._text, len(tokens) - 1
        for size in range(self._min_n, self._max_n + 1):
            # A longer match holds a shorter one, so it ends no later.
            if (found := text.rfind(text[-size:], 0, end)) < 0:
                if size == self._min_n:
                    return []
                break
            end, self.confidence_bucket = found + size, size.bit_length()
        following = tokens[end : end + max_tokens]
        return (following * max_tokens)[:max_tokens]  # If it runs into the end, it repeats.
