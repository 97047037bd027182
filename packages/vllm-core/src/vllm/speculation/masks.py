"""A constraint's masks for the draws that follow draft tokens."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from vllm.engine.constraint import TokenConstraint, fork


def draft_masks(constraint: TokenConstraint, mask: np.ndarray, drafts: Sequence[int]) -> np.ndarray:
    """A row after each of `drafts`. `mask` is the constraint's own, which comes before them.

    A row past a draft token that is ruled out allows nothing, and its draw is never used.
    """
    masks = np.zeros((len(drafts), len(mask)), np.int32)
    filled = 0
    with suppress(Exception):  # If the token is accepted, the original fails alike.
        copy = None
        for token in drafts:
            if not mask[token >> 5] >> (token & 31) & 1:
                break
            if (copy := copy or fork(constraint)) is None:
                break
            copy.advance(token)
            copy.fill_mask(mask := masks[filled])
            filled += 1
    masks[filled : filled + 1] = 0
    return masks
