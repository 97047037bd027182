"""Log probabilities, in the shapes of the API."""

from collections.abc import Sequence
from typing import Any

from vllm.api import Logprob, TokenBytes

FLOOR = -9999.0  # JSON has no infinity.

Position = dict[int, Logprob]


class LogprobWriter:
    """`count` alternatives for each position, or with None all that it has."""

    def __init__(self, pieces: TokenBytes | None, as_ids: bool, count: int | None) -> None:
        self._pieces, self._count = pieces, count
        self._names = None if as_ids else pieces

    def for_completion(
        self, tokens: Sequence[int], positions: Sequence[Position | None], offset: int
    ) -> tuple[dict[str, list[Any]], int]:
        """Also returns the offset of the next token."""
        names, scores, tops, offsets = [], [], [], []
        for token, position in zip(tokens, positions, strict=True):
            names.append(self._name(token))
            offsets.append(offset)
            offset += len(names[-1] if self._pieces is None else self._pieces.text(token))
            scores.append(None if position is None else _finite(position[token]))
            tops.append(None if position is None else self._by_name(token, position))
        lists = {"tokens": names, "token_logprobs": scores, "top_logprobs": tops}
        return {**lists, "text_offset": offsets}, offset  # type: ignore[dict-item]

    def for_chat(self, tokens: Sequence[int], positions: Sequence[Position]) -> dict[str, Any]:
        content = [
            self._entry(token, position)
            | {"top_logprobs": [self._entry(other, position) for other in self._best(position)]}
            for token, position in zip(tokens, positions, strict=True)
        ]
        return {"content": content}

    def _best(self, position: Position) -> list[int]:
        return _best(position, self._count)

    def _by_name(self, token: int, position: Position) -> dict[str, float]:
        scores: dict[str, float] = {}
        for other in *self._best(position), token:  # Of two that read alike, the likelier stays.
            scores.setdefault(self._name(other), _finite(position[other]))
        return scores

    def _entry(self, token: int, position: Position) -> dict[str, Any]:
        data = None if self._pieces is None else list(self._pieces[token])
        return {"token": self._name(token), "logprob": _finite(position[token]), "bytes": data}

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._names is None else self._names.text(token)


def for_prompt(positions: Sequence[Position | None], count: int) -> list[Any]:
    """The `prompt_logprobs` field: the actual token, and the `count` likeliest."""

    def shown(position: Position) -> dict[int, dict[str, Any]]:
        tokens = [next(iter(position)), *_best(position, None if count == -1 else count)]
        return {
            token: {"logprob": _finite(x), "rank": x.rank, "decoded_token": x.decoded_token}
            for token in tokens
            for x in [position[token]]
        }

    return [position and shown(position) for position in positions]


def _best(position: Position, count: int | None) -> list[int]:
    return sorted(position, key=lambda token: -position[token].logprob)[:count]


def _finite(entry: Logprob) -> float:
    return entry.logprob if entry.logprob > FLOOR else FLOOR
