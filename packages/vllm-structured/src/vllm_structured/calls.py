"""Leaves a reply free, except for the tool calls in it."""

import copy
from collections.abc import Callable
from typing import Self

import numpy as np

from vllm.api import TokenConstraint, Vocabulary, allows, fork

GAP_TOKENS = 2  # Of whitespace, between the marker and the call.


class CallMasks:
    """What may be written outside calls, each of which follows `marker`."""

    def __init__(self, marker: str, vocabulary: Vocabulary) -> None:
        self.marker, self.pieces = marker.encode(), vocabulary.pieces
        self.eos = vocabulary.eos_token_ids[0]
        pieces = list(enumerate(self.pieces))
        anything = vocabulary.mask(range(len(pieces)))
        # No token may both end the marker and start the call. `free[n]` follows `n` bytes of it.
        closers = [(token, piece) for token, piece in pieces if self.marker[-1:] in piece]
        self.free = [
            anything
            & ~vocabulary.mask(t for t, x in closers if self._overshoots(self.marker[:n] + x))
            for n in range(len(self.marker))
        ]
        self.spaces = vocabulary.mask(token for token, piece in pieces if piece.isspace())
        self.objects = vocabulary.mask(t for t, x in pieces if x.lstrip().startswith(b"{"))

    def _overshoots(self, text: bytes) -> bool:
        return bool(text.partition(self.marker)[2].strip())


class WithinCalls:
    """Holds what follows each marker to a new constraint from `start`, until that is satisfied."""

    def __init__(self, start: Callable[[], TokenConstraint], masks: CallMasks) -> None:
        self._start, self._masks = start, masks
        self._call: TokenConstraint | None = None
        self._matched = 0  # Bytes of the marker that the text ends with.
        self._gap = 0  # Tokens of whitespace that may still come before the call.
        self._after_call = False  # Then another object would be read as a call too.

    def fill_mask(self, mask: np.ndarray) -> None:
        masks = self._masks
        if self._call is not None:
            self._call.fill_mask(mask)
            if not allows(mask, masks.eos):
                mask |= masks.spaces if self._gap else 0
                return
            self._call, self._after_call = None, True
        mask[:] = masks.free[self._matched]
        if self._after_call:
            mask &= ~masks.objects

    def advance(self, token: int) -> None:
        marker, piece = self._masks.marker, self._masks.pieces[token]
        if self._call is not None:
            if self._gap and piece.isspace():
                self._gap -= 1
            else:
                self._gap = 0
                self._call.advance(token)
            return
        self._after_call &= not piece.strip()
        text = marker[: self._matched] + piece
        self._matched = max(n for n in range(len(marker)) if text.endswith(marker[:n]))
        if marker in text:
            self._call, self._gap, self._matched = self._start(), GAP_TOKENS, 0

    def fork(self) -> Self | None:
        forked = copy.copy(self)
        if self._call is not None:
            forked._call = fork(self._call)
        return None if self._call is not None and forked._call is None else forked
