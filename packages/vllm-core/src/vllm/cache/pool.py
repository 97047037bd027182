"""Reference counts of blocks, and the prefix cache's index of them."""

from collections import OrderedDict
from collections.abc import Callable

from vllm.cache.spec import NULL_BLOCK


class BlockPool:
    """The blocks of one cache group. A cached block that nobody uses is evicted in LRU order.

    Those that are unlikely to be hit queue apart, and go first down to a third of all.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.on_evict: Callable[[bytes], None] | None = None  # Not told of `evict_all`.
        self._first_unused = NULL_BLOCK + 1  # From here on, blocks were never handed out.
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Cached but unused, LRU first.
        self._unlikely: OrderedDict[int, None] = OrderedDict()  # Likewise.
        self._ref_counts: dict[int, int] = {}
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def in_use(self, block: int) -> bool:
        return block in self._ref_counts

    def allocate(self) -> int:
        """A block to write in. `num_free` must be positive."""
        if self._free:
            block = self._free.pop()
        elif self._first_unused <= self.num_blocks:
            block = self._first_unused
            self._first_unused += 1
        else:
            crowding = 2 * len(self._unlikely) > len(self._evictable)
            block, _ = (self._unlikely if crowding else self._evictable).popitem(last=False)
            del self._hash_to_block[block_hash := self._block_to_hash.pop(block)]
            if self.on_evict is not None:
                self.on_evict(block_hash)
        self._ref_counts[block] = 1
        return block

    def cache_block(self, block: int, block_hash: bytes) -> None:
        """Let `find` return a full block, unless it has one with the same contents."""
        if self._hash_to_block.setdefault(block_hash, block) == block:
            self._block_to_hash[block] = block_hash

    def find(self, block_hash: bytes) -> int | None:
        return self._hash_to_block.get(block_hash)

    def share(self, block: int) -> None:
        """Add a reference to a block that `find` returned."""
        self._evictable.pop(block, None)
        self._unlikely.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def release(self, block: int, likely: bool = True) -> None:
        if ref_count := self._ref_counts.pop(block) - 1:
            self._ref_counts[block] = ref_count
        elif block in self._block_to_hash:
            (self._evictable if likely else self._unlikely)[block] = None
        else:
            self._free.append(block)

    def refresh(self, block_hash: bytes) -> None:
        """Count a cached block as just used, if there is one."""
        if (block := self.find(block_hash)) is not None:
            self.share(block)
            self.release(block)

    def evict(self, block_hash: bytes) -> None:
        if (block := self._hash_to_block.pop(block_hash, None)) is not None:
            del self._block_to_hash[block]
            if self.on_evict is not None:
                self.on_evict(block_hash)
            if not self.in_use(block):
                self.share(block)
                self.release(block)

    def evict_all(self) -> None:
        for queue in self._evictable, self._unlikely:
            self._free.extend(queue)
            queue.clear()
        self._hash_to_block.clear()
        self._block_to_hash.clear()
