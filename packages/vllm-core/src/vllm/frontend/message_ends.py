"""Where a prompt's messages end, which is where other prompts most often part from it."""

from itertools import compress, count, pairwise
from typing import Any

_TAIL = 64  # Tokens, among which a chat's last message ends.


class MessageEnds:
    """Reads them from the tokens, so a chat that a client rendered itself has them too."""

    def __init__(self, tokenizer: Any, eos_token_ids: frozenset[int]) -> None:
        self._eos = eos_token_ids
        added = getattr(tokenizer, "added_tokens_decoder", {})
        self._special = eos_token_ids | {token for token, entry in added.items() if entry.special}

    def find(self, ids: list[int]) -> tuple[int, ...]:
        """Most templates end a message as the model ends a reply. Others have special tokens."""
        marks = self._special if self._eos.isdisjoint(ids[-_TAIL:]) else self._eos
        positions = compress(count(), map(marks.__contains__, ids))
        return tuple(end for before, end in pairwise([-1, *positions]) if end > before + 1)
