"""Tokenizes a conversation's new turn without tokenizing its earlier ones again.

A fast tokenizer first splits a text at its added tokens, and then treats each piece alone. So a
text that is cut just before such a token gives the same ids in segments as it does whole.
"""

import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import cached_property
from hashlib import sha256
from itertools import islice
from typing import Any

_MAX_MARKERS = 32  # The search for them slows with their number.
_ENTRY_BYTES = 256  # Of a key, and of the objects around it and its ids.


class TokenCache:
    """The ids of prompts' segments. Past `capacity` bytes, those used least lately are dropped.

    As with a KV block, a segment's hash covers the salt and all the text before it. So the time
    that a request takes tells nothing of a prompt whose salt and start it doesn't have.
    """

    def __init__(
        self,
        tokenizer: Any,
        tokenize: Callable[[str], list[int]],
        capacity: int = 2**26,
        segment_chars: int = 2**11,
    ) -> None:
        """`tokenize` adds no special tokens. Each segment but the last has `segment_chars`."""
        self._tokenizer, self._tokenize = tokenizer, tokenize
        self._capacity, self._segment_chars = capacity, segment_chars
        self._entries: OrderedDict[bytes, array[int]] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()  # Requests are prepared on threads.

    def encode(self, text: str, salt: str | None) -> list[int]:
        ids: list[int] = []
        start, key = 0, sha256(ascii(salt).encode()).digest()
        for end in self._cuts(text):
            segment = text[start:end]
            key = sha256(key + segment.encode()).digest()
            if (known := self._find(key)) is None:
                self._add(key, known := array("i", self._tokenize(segment)))
            ids += known
            start = end
        return ids + self._tokenize(text[start:])

    def _cuts(self, text: str) -> Iterator[int]:
        """Each depends only on the text up to its marker, so a longer text has them too."""
        at = 0
        while len(text) - at > self._segment_chars and self._markers is not None:
            if (marker := self._markers.search(text, at + self._segment_chars)) is None:
                return
            yield (at := marker.start())

    def _find(self, key: bytes) -> "array[int] | None":
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def _add(self, key: bytes, ids: "array[int]") -> None:
        with self._lock:
            if key in self._entries or _bytes(ids) > self._capacity:
                return
            self._entries[key] = ids
            self._size += _bytes(ids)
            while self._size > self._capacity:
                self._size -= _bytes(self._entries.popitem(last=False)[1])

    @cached_property
    def _markers(self) -> re.Pattern[str] | None:
        markers = list(islice(_markers(self._tokenizer), _MAX_MARKERS))
        return re.compile("|".join(map(re.escape, markers))) if markers else None


def _bytes(ids: "array[int]") -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)


def _markers(tokenizer: Any) -> Iterator[str]:
    """The added tokens before which the tokenizer always splits. Those of its template first."""
    from transformers import PreTrainedTokenizerFast

    methods = "encode", "_encode_plus"  # A subclass's own may do anything to a text.
    if tokenizer.split_special_tokens or any(
        getattr(type(tokenizer), name, None) is not getattr(PreTrainedTokenizerFast, name)
        for name in methods
    ):
        return
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    # A token that is normalized is looked for later, within the pieces.
    tokens = [token for _, token in sorted(added.items()) if not token.normalized]
    template = f"{tokenizer.chat_template} {tokenizer.eos_token}"
    spellings = [token.content for token in tokens]
    endings = {spelling[start:] for spelling in spellings for start in range(1, len(spelling))}
    for token in sorted(tokens, key=lambda token: token.content not in template):
        text = token.content
        # Nothing before the token may affect its match, or be affected by it.
        if token.lstrip or token.single_word or not re.match(r"[<\[\]]", text):
            continue
        overlapped = any(text[:end] in endings for end in range(1, len(text)))
        if not overlapped and not any(text in other and text != other for other in spellings):
            yield text
