"""Literal and free text. A special token is never spelled by a regex, so it is named by its id."""

import re
from collections.abc import Sequence

from vllm.api import Vocabulary
from vllm_structured.lark import EMPTY, LarkWriter, either, quoted

ANY = "/(?s:.*)/"


class Texts:
    def __init__(self, lark: LarkWriter, vocabulary: Vocabulary) -> None:
        self.lark = lark
        spelled = ((vocabulary.pieces[token], token) for token in vocabulary.special_token_ids)
        self.special = {piece.decode(errors="replace"): token for piece, token in spelled if piece}
        longest_first = sorted(self.special, key=len, reverse=True)
        self._specials = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def literal(self, text: str) -> str:
        return (
            " ".join(
                f"<[{self.special[part]}]>"
                if part in self.special
                else self.lark.terminal(quoted(part))
                for part in self._specials.split(text)
                if part
            )
            or EMPTY
        )

    def free(self, excluded: Sequence[str], body: str = ANY) -> str:
        """What matches `body`, and has none of `excluded` in it."""
        return self.lark.terminal(" & ".join([body, *self._without(excluded, ANY)]))

    def until(self, stop: str, excluded: Sequence[str] = (), body: str = ANY) -> str:
        """`body` and then `stop`. Neither that nor any of `excluded` comes earlier.

        The lexer doesn't go back, so `stop` is part of the same terminal, up to any special token.
        """
        first, *others = self._specials.split(stop)
        after = ANY if others else "/(?s:.+)/"
        conditions = [f"({body} {quoted(first)})", *self._without([stop, *excluded], after)]
        return f"{self.lark.terminal(' & '.join(conditions))} {self.literal(''.join(others))}"

    def _without(self, texts: Sequence[str], after: str) -> list[str]:
        return [f"~({ANY} {either(map(quoted, texts))} {after})"] if texts else []
