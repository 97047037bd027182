"""The engine's view of a grammar."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np


class TokenConstraint(Protocol):
    """Limits one sequence's next token. An exception fails that sequence alone.

    A class that is quicker in bulk also has a static `fill_masks`, like the function below. One
    with a method `fork`, which returns a copy that advances apart from it, can be decoded
    speculatively.
    """

    def fill_mask(self, mask: np.ndarray) -> None:
        """Write all of `mask` (int32): bit `t % 32` of word `t // 32` allows token `t`.

        A constraint ends its sequence by allowing only stop tokens.
        """

    def advance(self, token: int) -> None:
        """Take a token that the last mask allowed. Not called for the sequence's last token."""


def fork(constraint: TokenConstraint) -> TokenConstraint | None:
    return constraint.fork() if hasattr(constraint, "fork") else None


def fill_masks(rows: Mapping[int, TokenConstraint], masks: np.ndarray) -> dict[int, Exception]:
    """Fill each constraint's row of `masks`. Returns the error of each row that failed."""
    classes: dict[type, dict[int, TokenConstraint]] = {}
    for row, constraint in rows.items():
        classes.setdefault(type(constraint), {})[row] = constraint
    errors: dict[int, Exception] = {}
    for cls, alike in classes.items():
        try:
            errors |= getattr(cls, "fill_masks", fill_one_by_one)(alike, masks)
        except Exception as error:
            errors |= dict.fromkeys(alike, error)
    return errors


def fill_one_by_one(rows: Mapping[int, TokenConstraint], masks: np.ndarray) -> dict[int, Exception]:
    errors = {}
    for row, constraint in rows.items():
        try:
            constraint.fill_mask(masks[row])
        except Exception as error:
            errors[row] = error
    return errors
