"""The engine's view of a grammar."""

from typing import Protocol

import numpy as np


class TokenConstraint(Protocol):
    """Limits one sequence's next token. An exception fails that sequence alone.

    Its methods run on any thread, one at a time. One with a method `fork`, which returns a copy
    that advances apart from it, can be decoded speculatively. One may have a `batcher`: a function
    that is given the constraints that have it, and the words of a mask, and computes their next
    masks ahead, all at once.
    """

    def fill_mask(self, mask: np.ndarray) -> None:
        """Write all of `mask` (int32): bit `t % 32` of word `t // 32` allows token `t`.

        A constraint ends its sequence by allowing only stop tokens.
        """

    def advance(self, token: int) -> None:
        """Take a token that the last mask allowed. Not called for the sequence's last token."""


def fork(constraint: TokenConstraint) -> TokenConstraint | None:
    return constraint.fork() if hasattr(constraint, "fork") else None
