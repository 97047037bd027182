"""Where later prompts may part from a sequence's tokens.

Full attention can resume after any block. Recurrent state and sliding windows can resume only
where the cache has kept what they need, and it has room for a few such places in each prompt.
"""

from collections.abc import Sequence
from typing import NamedTuple

# A chat ends with the opening of the reply, at most this long. The next turn may respell it.
_REPLY_OPENING = 64
_MAX_POINTS = 3  # As many snapshots as two steps can take.
_MIN_BLOCKS = 4  # In fewer new ones than this, a guess would save less than its step costs.


class Branches(NamedTuple):
    """Positions at the ends of blocks, at which a hit may be wanted."""

    likely: list[int]
    guesses: list[int]
    system: int  # The end of the first message, even if that is in the cache. Or else 0.


def find_branches(
    length: int, message_ends: Sequence[int], cached: int, fork: int, block_size: int
) -> Branches:
    """For `length` tokens, of which an earlier sequence had `fork` and the cache gives `cached`."""

    def new_blocks(*positions: int) -> list[int]:
        ends = dict.fromkeys(position // block_size * block_size for position in positions)
        return [end for end in ends if end > cached]

    is_chat = bool(message_ends) and message_ends[-1] >= length - _REPLY_OPENING
    *earlier, last = message_ends if is_chat else (*message_ends, length - 1)
    system = next((end // block_size * block_size for end in earlier if end >= block_size), 0)
    if is_chat and cached and fork <= cached + block_size:  # As a conversation's last turn left it.
        fork = 0
    known = max(cached, fork)
    likely = new_blocks(fork, last, system if system > known else 0)
    if 2 * known >= length:
        return Branches(likely, [], system)
    # Mostly new, so it may be the first of many that differ only in their last message.
    likely = new_blocks(*likely, *(end for end in earlier[-1:] if end > known))[:_MAX_POINTS]
    guesses = []
    new = length - known
    if new >= _MIN_BLOCKS * block_size and sum(end > known for end in likely) == 1:
        guesses = new_blocks(length - new // 2, length - new // 8)
    guesses = [end for end in guesses if known < end < max(likely)]
    return Branches(likely, guesses[: _MAX_POINTS - len(likely)], system)
