"""Which slot holds each sequence's recurrent state, and which earlier states are kept."""

from dataclasses import dataclass

from vllm.cache.hashes import BlockHashes
from vllm.cache.pool import BlockPool
from vllm.cache.spec import NULL_BLOCK, StateMove


@dataclass(slots=True)
class _SlotOwner:
    slot: int
    hashes: BlockHashes
    fork: int  # Where its tokens part from those of earlier sequences, as far as is known.
    last_snapshot: bytes | None = None  # Its block hash, if it is among generated tokens.


class StateSlots:
    """A sequence keeps one slot, which each step overwrites. Free slots hold snapshots.

    A snapshot is the state at the end of a block, under that block's hash. A prefix hit can end
    only at one.
    """

    def __init__(self, count: int, block_size: int) -> None:
        self.pool = BlockPool(count)
        self._block_size = block_size
        self._sequences: dict[int, _SlotOwner] = {}  # By row.
        # Of the step being planned.
        self._moves: dict[int, StateMove] = {}
        self._sources: list[int] = []
        self._snapshots: dict[bytes, int] = {}

    def hit_blocks(self, hashes: BlockHashes, limit: int) -> int:
        return next((end for end in range(limit, 0, -1) if self.pool.find(hashes[end - 1])), 0)

    def open(self, row: int, hashes: BlockHashes, cached: int, fork: int) -> bool:
        """Give `row` a slot, starting from the snapshot at `cached`, or return False."""
        pool = self.pool
        source = pool.find(hashes[cached // self._block_size - 1]) if cached else None
        if pool.num_free < 1 + (source is not None and not pool.in_use(source)):
            return False
        if source is not None:
            pool.share(source)
            self._sources.append(source)
        self._sequences[row] = sequence = _SlotOwner(pool.allocate(), hashes, fork)
        self._moves[row] = StateMove(row, sequence.slot, source or NULL_BLOCK)
        return True

    def snapshot(self, row: int, start: int, end: int) -> None:
        """Keep one state from the tokens `start` to `end`, which enter a new block."""
        sequence, size = self._sequences[row], self._block_size
        # A prefix that two sequences share is the likeliest to come again.
        forks = sequence.fork > 0 and start <= sequence.fork < end
        mark = sequence.fork if forks else (end - 1) // size * size
        if not mark or not self.pool.num_free:
            return
        block_hash = sequence.hashes[mark // size - 1]
        if block_hash in self._snapshots or self.pool.find(block_hash):
            return
        if end - start == 1:  # Only the last is of use, and the others would push prompts out.
            if sequence.last_snapshot is not None:
                self.pool.evict(sequence.last_snapshot)
            sequence.last_snapshot = block_hash
        self._snapshots[block_hash] = snapshot = self.pool.allocate()
        move = self._moves.get(row) or StateMove(row, sequence.slot, sequence.slot)
        self._moves[row] = move._replace(snapshot=snapshot, mark=mark - start)

    def close(self, row: int) -> None:
        self.pool.release(self._sequences.pop(row).slot)

    def finish_step(self) -> list[StateMove]:
        """Only later steps may read this one's snapshots, or overwrite what it reads."""
        for block_hash, slot in self._snapshots.items():
            self.pool.cache_block(slot, block_hash)
        for slot in *self._snapshots.values(), *self._sources:
            self.pool.release(slot)
        moves = list(self._moves.values())
        self._moves, self._sources, self._snapshots = {}, [], {}
        return moves
