"""Block hashes, the keys of the prefix cache."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from vllm.types.encoder_input import EncoderInput


class BlockHashes:
    """A hash for each full block of a growing token list, covering all that comes before it."""

    __slots__ = ("_block_size", "_hashes", "_inputs", "_parent_hash", "_root", "_tokens", "shared")

    def __init__(
        self,
        tokens: list[int],
        block_size: int,
        salt: str | None,
        encoder_inputs: Sequence[EncoderInput] = (),
        adapter: bytes = b"",
    ) -> None:
        self.shared = False  # Whether its blocks are shared even with prefix caching off.
        self._tokens = tokens
        self._block_size = block_size
        self._hashes: list[bytes] = []
        self._inputs: dict[int, bytes] = {}  # By the first token of the block where they start.
        for each in encoder_inputs:
            start = each.start - each.start % block_size
            identity = each.start.to_bytes(8) + each.content_hash
            self._inputs[start] = self._inputs.get(start, b"") + identity
        # Hashed twice, so that no salt can collide with a block hash of another chain.
        root = sha256((salt or "").encode(errors="surrogatepass")).digest()
        self._root = self._parent_hash = sha256(root + adapter).digest()

    def restart(self, tag: bytes) -> None:
        """Start a chain that shares no hash with this one, for another KV of the same tokens."""
        self._hashes, self._parent_hash = [], sha256(self._root + tag).digest()

    def __getitem__(self, column: int) -> bytes:
        hashes, size = self._hashes, self._block_size
        while len(hashes) <= column:
            start = len(hashes) * size
            contents = self._parent_hash + array("i", self._tokens[start : start + size])
            if start in self._inputs:
                contents += self._inputs[start]
            self._parent_hash = sha256(contents).digest()
            hashes.append(self._parent_hash)
        return hashes[column]
