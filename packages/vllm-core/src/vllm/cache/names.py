"""What identifies a block's contents."""

from array import array
from collections.abc import Sequence
from hashlib import sha256

from vllm.engine.messages import Image


class BlockNames:
    """A hash for each full block of a growing token list, covering all that comes before it."""

    __slots__ = ("_block_size", "_images", "_last", "_names", "_root", "_tokens", "shared")

    def __init__(
        self,
        tokens: list[int],
        block_size: int,
        salt: str | None,
        images: Sequence[Image] = (),
        adapter: bytes = b"",
    ) -> None:
        self.shared = False  # Whether its blocks are shared even with prefix caching off.
        self._tokens = tokens
        self._block_size = block_size
        self._names: list[bytes] = []
        self._images: dict[int, bytes] = {}  # By the first token of the block where they start.
        for image in images:
            start = image.start - image.start % block_size
            identity = image.start.to_bytes(8) + image.name
            self._images[start] = self._images.get(start, b"") + identity
        # Hashed twice, so that no salt can spell another chain's link.
        root = sha256((salt or "").encode(errors="surrogatepass")).digest()
        self._root = self._last = sha256(root + adapter).digest()

    def restart(self, tag: bytes) -> None:
        """Start a chain that shares no hash with this one, for other keys from the same tokens."""
        self._names, self._last = [], sha256(self._root + tag).digest()

    def __getitem__(self, column: int) -> bytes:
        names, size = self._names, self._block_size
        while len(names) <= column:
            start = len(names) * size
            contents = self._last + array("i", self._tokens[start : start + size])
            if start in self._images:
                contents += self._images[start]
            self._last = sha256(contents).digest()
            names.append(self._last)
        return names[column]
