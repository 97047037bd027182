"""The insides of the JSON strings in which a pattern finds a match, as a terminal."""

from collections.abc import Callable

from vllm_structured.json_grammar.spelling import spellings
from vllm_structured.lark import CHARACTERS, EMPTY, LarkWriter, Ranges, either, repeated
from vllm_structured.pattern_syntax import (
    Alternation,
    Characters,
    LookAhead,
    Mark,
    Node,
    Quantified,
    parse,
)


class Pattern:
    """Unless it is `exact`, `terminal` also allows strings with no match.

    A look-ahead or "$" tests all the rest of the string, so each part is written together with
    what follows it. Inside a loop that can't be done, and the test is left out.
    """

    def __init__(
        self, pattern: str, lark: LarkWriter, spell: Callable[[Ranges], str] = spellings
    ) -> None:
        """`spell` gives the regex for one of some characters, if the string isn't JSON's."""
        self._lark, self._spell = lark, spell
        self._anything = lark.terminal(f"/{spell(CHARACTERS)}*/")
        self.exact = True
        self.terminal = lark.terminal(self._search([parse(pattern)]))

    def _search(self, items: list[Node]) -> str:
        match items:
            case [Mark("^"), *rest]:
                return self._sequence(rest, self._anything)
            case [Alternation(branches) as first, *rest] if _has_test(first):
                return self._lark.terminal(either(self._search([*b, *rest]) for b in branches))
        return f"{self._anything} {self._sequence(items, self._anything)}"

    def _sequence(self, items: list[Node], then: str) -> str:
        for item in reversed(items):
            then = self._followed(item, then) if _has_test(item) else f"{self._plain(item)} {then}"
        return then

    def _followed(self, item: Node, then: str) -> str:
        match item:
            case Mark("$"):
                return EMPTY if then == self._anything else f"({EMPTY} & ({then}))"
            case LookAhead(body, negated):
                was_exact, self.exact = self.exact, True
                ahead = self._sequence([body], self._anything)
                usable = self.exact or not negated
                self.exact &= was_exact
                both = f"({then}) & {'~' * negated}({ahead})"
                return self._lark.terminal(both) if usable else then
            case Alternation(branches):
                shared = then if then == self._anything else self._lark.terminal(then)
                return self._lark.terminal(either(self._sequence(b, shared) for b in branches))
            case Quantified(body, least=0, most=1):
                return self._followed(Alternation([[body], []]), then)
        return f"{self._plain(item)} {then}"

    def _plain(self, item: Node) -> str:
        match item:
            case Characters(ranges):
                return self._lark.terminal(f"/{self._spell(ranges)}/")
            case Alternation(branches):
                options = (" ".join(map(self._plain, branch)) or EMPTY for branch in branches)
                return self._lark.terminal(either(options))
            case Quantified(body, least, most):
                return repeated(self._plain(body), least, most)
        self.exact = False
        return EMPTY


def _has_test(item: Node) -> bool:
    match item:
        case Alternation(branches):
            return any(_has_test(each) for branch in branches for each in branch)
        case Quantified(body):
            return _has_test(body)
    return not isinstance(item, Characters)
