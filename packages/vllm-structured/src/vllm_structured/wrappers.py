"""What is added around any backend's constraint."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np

from vllm.api import Reasoning, TokenConstraint, Vocabulary, allows, fork

GAP_NEWLINES = 2  # Models set their answer off from their reasoning with this many.


class _Wrapper:
    _inner: Any

    @property
    def batcher(self) -> Any:
        return getattr(self._inner, "batcher", None)

    @property
    def active(self) -> Any:
        return self._inner.active

    def fork(self) -> Self | None:
        if (inner := fork(self._inner)) is None:
            return None
        forked = copy.copy(self)
        forked._inner = inner
        return forked


class Validated(_Wrapper):
    """Lets a text end only if `find_violation` has nothing against `inner` and that text."""

    def __init__(
        self,
        inner: TokenConstraint,
        vocabulary: Vocabulary,
        find_violation: Callable[[Any, bytearray], str | None],
    ) -> None:
        self._inner = inner
        self._vocabulary = vocabulary
        self._find_violation = find_violation
        self._text = bytearray()
        self._ended = False

    def fill_mask(self, mask: np.ndarray) -> None:
        self._inner.fill_mask(mask)
        ends = self._vocabulary.eos_token_ids
        if self._ended or not allows(mask, ends[0]):
            return
        if violation := self._find_violation(self._inner, self._text):
            mask &= ~self._vocabulary.mask(ends)
            if not mask.any():  # A bare number may yet get more digits.
                raise ValueError(violation)

    def fork(self) -> Self | None:
        if (forked := super().fork()) is not None:
            forked._text = self._text.copy()
        return forked

    def advance(self, token: int) -> None:
        self._inner.advance(token)
        self._ended = token in self._vocabulary.eos_token_ids
        self._text += self._vocabulary.pieces[token]


class WithStopTokens(_Wrapper):
    """Lets a request's own special stop tokens end the text, wherever the model's may."""

    def __init__(
        self, inner: TokenConstraint, vocabulary: Vocabulary, stops: Collection[int]
    ) -> None:
        self._inner = inner
        self._eos = vocabulary.eos_token_ids[0]
        self._stops = vocabulary.mask(stops)

    def fill_mask(self, mask: np.ndarray) -> None:
        self._inner.fill_mask(mask)
        if allows(mask, self._eos):
            mask |= self._stops

    def advance(self, token: int) -> None:
        self._inner.advance(token)


class ReasoningMasks:
    """What may be written between two tags."""

    def __init__(self, reasoning: Reasoning, opening: list[int], vocabulary: Vocabulary) -> None:
        self.opened = reasoning.opened
        self.pieces = vocabulary.pieces
        self.opening = opening  # The first tag's tokens.
        self.only = [vocabulary.mask([token]) for token in self.opening]
        self.end = end = reasoning.end.encode()
        # An answer is still owed, so the sequence can't end. Nor can one token both close the
        # reasoning and start the answer, unchecked. `after[n]` follows `n` bytes of the tag.
        free = vocabulary.mask(
            token
            for token, piece in enumerate(self.pieces)
            if piece and (token not in vocabulary.special_token_ids or piece in end)
        )
        closers = [token for token, piece in enumerate(self.pieces) if end[-1:] in piece]
        self.after = [
            free & ~vocabulary.mask(token for token in closers if self._overshoots(end[:n], token))
            for n in range(len(end))
        ]
        breaks = {t: len(x) for t, x in enumerate(self.pieces) if x and not x.strip(b"\n")}
        self.gaps = [  # `gaps[n]` allows up to `n` newlines.
            vocabulary.mask(token for token, count in breaks.items() if count <= n)
            for n in range(GAP_NEWLINES + 1)
        ]

    def _overshoots(self, before: bytes, token: int) -> bool:
        """Newlines after the tag are no part of the answer."""
        return bool((before + self.pieces[token]).partition(self.end)[2].strip(b"\n"))


class AfterReasoning(_Wrapper):
    """Holds a constraint back until the reasoning ends. Like the parser, it goes by the text."""

    def __init__(self, inner: TokenConstraint, masks: ReasoningMasks) -> None:
        self._inner = inner
        self._masks = masks
        self._undecided = not masks.opened
        self._answering = False
        self._may_open = False
        self._opened = len(masks.opening) if masks.opened else 0  # In tokens.
        self._closed = 0  # In bytes.
        self._gap = 0  # Newlines that may still come between the reasoning and the answer.

    @property
    def batcher(self) -> Any:
        return super().batcher if self._answering else None

    def fill_mask(self, mask: np.ndarray) -> None:
        masks = self._masks
        if self._answering:
            self._inner.fill_mask(mask)
        elif self._gap:
            self._inner.fill_mask(mask)
            mask |= masks.gaps[self._gap]
        elif self._undecided:
            self._inner.fill_mask(mask)
            # If a part of the tag could start the answer, it does.
            self._may_open = len(masks.opening) == 1 or not allows(mask, masks.opening[0])
            mask |= masks.only[0]
        elif self._opened < len(masks.opening):
            mask[:] = masks.only[self._opened]
        else:
            mask[:] = masks.after[self._closed]

    def advance(self, token: int) -> None:
        masks = self._masks
        if self._gap:
            in_gap = allows(masks.gaps[self._gap], token)
            self._gap = self._gap - len(masks.pieces[token]) if in_gap else 0
            self._answering = not self._gap
            if in_gap:
                return
        elif self._undecided:
            self._undecided = False
            self._answering = not (self._may_open and token == masks.opening[0])
        if self._answering:
            self._inner.advance(token)
        elif self._opened < len(masks.opening):
            self._opened += 1
        else:
            text = masks.end[: self._closed] + masks.pieces[token]
            self._gap = GAP_NEWLINES if masks.end in text else 0
            self._closed = max(n for n in range(len(masks.end)) if text.endswith(masks.end[:n]))
