"""A model's tokens, as bytes."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Vocabulary:
    pieces: list[bytes]  # What each of the model's ids adds to a text. Padding adds nothing.
    eos_token_ids: list[int]
    special_token_ids: frozenset[int]  # Those too. They are never part of a text.

    def mask(self, tokens: Iterable[int]) -> np.ndarray:
        """The mask that allows only `tokens`."""
        bits = np.zeros(-(-len(self.pieces) // 32) * 32, np.bool_)
        bits[list(tokens)] = True
        return np.packbits(bits, bitorder="little").view(np.int32)

    def reduced(self) -> "Vocabulary":
        """One that spells the same texts, but only by single characters and tags like <think>."""

        def is_kept(token: int, piece: bytes) -> bool:
            is_tag = piece.startswith(b"<") and piece.endswith(b">")
            is_single = len(piece.decode(errors="replace")) == 1
            return is_tag or is_single or token in self.special_token_ids

        pieces = [piece if is_kept(t, piece) else b"" for t, piece in enumerate(self.pieces)]
        return replace(self, pieces=pieces)


def allows(mask: np.ndarray, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)
