"""Token ids to text.

Text is the UTF-8 reading of the tokens' bytes, joined. So it is the same however the tokens are
grouped, a token costs one lookup, and a character that is cut short is left out.
"""

import re
from typing import Any

from vllm.outputs import Logprob
from vllm.types.messages import TokenLogprobs

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class TokenBytes(dict[int, bytes]):
    """Each token's bytes as they read in the middle of a text, found on first use."""

    def __init__(self, tokenizer: Any, skip_special: bool = False, spaced: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skip_special = skip_special
        self._decoder = getattr(tokenizer, "backend_tokenizer", tokenizer)
        self._size = len(tokenizer) if self._decoder is tokenizer else 2**32
        # Decoders treat a text's first token differently, so another one goes before it.
        self._lead = tokenizer.encode("a", add_special_tokens=False)
        self._lead_length = len(self._decode([]))
        self.added_tokens = tokenizer.added_tokens_decoder
        for token, added in self.added_tokens.items():
            if skip_special and added.special:
                self[token] = b""
            elif not spaced:
                self[token] = added.content.encode()

    def __missing__(self, token: int) -> bytes:
        # A model's vocabulary may be padded past its tokenizer's.
        text = self._decode([token])[self._lead_length :] if token < self._size else ""
        self[token] = value = self._partial(token, text) if "\ufffd" in text else text.encode()
        return value

    def text(self, token: int) -> str:
        return self[token].decode(errors="replace")

    def _decode(self, ids: list[int]) -> str:
        return self._decoder.decode(self._lead + ids, skip_special_tokens=self._skip_special)

    def _partial(self, token: int, text: str) -> bytes:
        """The bytes of a token that holds part of a character."""
        spelling = self._tokenizer.convert_ids_to_tokens(token)
        if isinstance(spelling, bytes):
            return spelling
        if match := re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", spelling):
            return bytes.fromhex(match[1])
        if set(spelling) <= _BYTE_OF.keys():
            return bytes(map(_BYTE_OF.__getitem__, spelling))
        return text.encode()


def logprob_dict(position: TokenLogprobs, pieces: TokenBytes | None) -> dict[int, Logprob]:
    entries: dict[int, Logprob] = {}
    for token, logprob, rank in zip(*position, strict=True):
        if token not in entries:
            entries[token] = Logprob(logprob, rank, None if pieces is None else pieces.text(token))
    return entries
