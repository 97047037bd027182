"""From `thinking_token_budget` to the tokens that the sampler watches for."""

from functools import cached_property
from typing import Any

from vllm import checks
from vllm.parsers import Parsers
from vllm.types.messages import ReasoningBudget


class ReasoningBudgets:
    def __init__(self, tokenizer: Any, parser_name: str | None) -> None:
        self._tokenizer, self._parser_name = tokenizer, parser_name

    def after(self, prompt: list[int], tokens: int, max_tokens: int) -> ReasoningBudget | None:
        """None if the budget can't be passed."""
        name, parser = "thinking_token_budget", self._parsers.reasoning_parser
        if parser is None or self._tokenizer is None:
            checks.refuse(name, tokens, "unset without a reasoning_parser (--reasoning-parser)")
        if tokens >= max_tokens or (state := self._parsers.reasoning_state(prompt)) == "closed":
            return None
        if (ids := self._parsers.budget_tokens) is None:
            expected = (
                f"unset, as this model has no single tokens for {parser.start} and {parser.end}"
            )
            checks.refuse(name, tokens, expected)
        return ReasoningBudget(tokens, *ids, opened=state == "open")

    @cached_property
    def _parsers(self) -> Parsers:
        return Parsers(self._tokenizer, reasoning_parser=self._parser_name)
