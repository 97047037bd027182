"""A constraint's masks for the tokens sampled after draft tokens."""

from collections.abc import Sequence

import numpy as np

from vllm.types.constraint import TokenConstraint, fork


def draft_masks(
    constraint: TokenConstraint, mask: np.ndarray, drafts: Sequence[int]
) -> tuple[np.ndarray, dict[int, Exception]]:
    """A row after each of `drafts`, and the error of any that failed.

    `mask` is the constraint's own, which comes before them. A row past a draft token that is ruled
    out allows nothing, and its sample is never used. One that failed allows nothing too.
    """
    masks = np.zeros((len(drafts), len(mask)), np.int32)
    forked = None
    for row, token in enumerate(drafts):
        if not mask[token >> 5] >> (token & 31) & 1:
            break
        try:
            if (forked := forked or fork(constraint)) is None:
                break
            forked.advance(token)
            forked.fill_mask(mask := masks[row])
        except Exception as error:
            masks[row] = 0
            return masks, {row: error}
    return masks, {}
