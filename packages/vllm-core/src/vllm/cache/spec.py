"""What a layer keeps between steps."""

from dataclasses import dataclass
from typing import NamedTuple

# Block 0 is never handed out. It stands in a block table where there is no block.
NULL_BLOCK = 0


@dataclass(frozen=True)
class Retention:
    """Full or sliding-window attention. Layers that agree on it share a block table."""

    window: int | None = None  # How many tokens a query sees, itself included. None is all.

    def first_needed(self, position: int) -> int:
        """The earliest token that a query at `position`, or later, reads."""
        return 0 if self.window is None else max(0, position + 1 - self.window)

    def max_blocks(self, length: int, chunk: int, block_size: int) -> int:
        """The most blocks held at once by `length` tokens, computed `chunk` at a time."""
        whole = -(-length // block_size)
        if self.window is None:
            return whole
        return min(whole, -(-(self.window - 1 + chunk) // block_size) + 1)


@dataclass(frozen=True)
class CacheGroup:
    retention: Retention
    num_blocks: int  # Besides the null block.


@dataclass(frozen=True)
class CacheLayout:
    """The cache that a device has set aside. With no groups and no slots, each row has its own."""

    groups: tuple[CacheGroup, ...]
    block_size: int
    max_model_len: int
    state_slots: int = 0  # For recurrent state, besides the null block. None, or at least two.
    # If set, a sequence that passes this length gets other RoPE frequencies, and so other keys.
    rope_original_length: int = 0
    # For cross-attention, each of which holds one encoder input's KV or features.
    cross_slots: int = 0
    rows: int = 0  # If set, no more requests run at once.


class StateMove(NamedTuple):
    """What a step does with a row's recurrent state, other than to update it in place."""

    row: int
    slot: int  # Where it is kept from now on.
    source: int  # Where it starts from. The null block means zeros.
    snapshot: int = NULL_BLOCK  # Gets a copy of the state after the step's first `mark` tokens.
    mark: int = 0
