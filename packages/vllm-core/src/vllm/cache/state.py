"""Which slot holds each sequence's recurrent state, and which earlier states are kept."""

from dataclasses import dataclass

from vllm.cache.branches import Branches
from vllm.cache.hashes import BlockHashes
from vllm.cache.pool import BlockPool
from vllm.cache.spec import NULL_BLOCK, StateMove

_STEP_SNAPSHOTS = 8  # The most that a long prompt's steps take besides those at its branches.
_DRAFT_STRIDE = 64  # Draft tokens stop at each multiple of this, so that a snapshot can be taken.


@dataclass(slots=True)
class _SlotOwner:
    slot: int
    hashes: BlockHashes
    length: int  # The tokens that it came with.
    wanted: dict[int, bool] | None  # Where it takes snapshots, and whether a hit there is likely.
    spacing: int  # Between other snapshots of those tokens.
    last_position: int  # Of its latest snapshot.
    last_output: bytes | None = None  # The block hash of its snapshot among generated tokens.
    rollback: int = NULL_BLOCK  # The slot with its state before the draft tokens in flight.
    moved: bool = False  # Whether the device has yet to hear of `slot`.


class StateSlots:
    """A sequence keeps one slot, which each step overwrites. Free slots hold snapshots.

    A snapshot is the state at the end of a block, under that block's hash. A prefix hit can end
    only at one. A step can take two of a sequence: one at its start, by leaving the old slot to
    the cache, and a copy from its midst. With draft tokens, the copy is the state to roll back to.
    """

    def __init__(self, count: int, block_size: int) -> None:
        self.pool = BlockPool(count)
        self._block_size = block_size
        self._draft_stride = -(-_DRAFT_STRIDE // block_size) * block_size
        self._sequences: dict[int, _SlotOwner] = {}  # By row.
        # Of the step being planned.
        self._moves: dict[int, StateMove] = {}
        self._held: list[tuple[int, bool]] = []  # Snapshots that it uses, and whether likely.
        self._copies: dict[bytes, int] = {}

    def is_coming(self, hashes: BlockHashes, cached: int, limit: int) -> bool:
        """Whether the step being planned takes a snapshot after `cached` tokens, up to `limit`."""
        columns = range(cached // self._block_size, limit // self._block_size)
        return bool(self._copies) and any(hashes[column] in self._copies for column in columns)

    def open(
        self, row: int, hashes: BlockHashes, cached: int, length: int, branches: Branches | None
    ) -> bool:
        """Give `row` a slot, starting from the snapshot at `cached`, or return False.

        With no `branches`, it takes no snapshots.
        """
        pool = self.pool
        source = pool.find(hashes[cached // self._block_size - 1]) if cached else None
        if pool.num_free < 1 + (source is not None and not pool.in_use(source)):
            return False
        if source is not None:
            pool.share(source)
            self._held.append((source, True))
        wanted = None
        if branches is not None:
            wanted = dict.fromkeys(branches.guesses, False) | dict.fromkeys(branches.likely, True)
            if branches.system:
                pool.refresh(hashes[branches.system // self._block_size - 1])
        slot, spacing = pool.allocate(), (length - cached) // _STEP_SNAPSHOTS
        self._sequences[row] = _SlotOwner(slot, hashes, length, wanted, spacing, cached)
        self._moves[row] = StateMove(row, slot, source or NULL_BLOCK)
        return True

    def step_end(self, row: int, start: int, end: int) -> int:
        """`end`, or the place of a second snapshot before it, which the next step will take."""
        sequence = self._sequences[row]
        inside = self._wanted_between(sequence, start, end)
        return inside[1] if len(inside) > 1 and self.pool.num_free > 1 else end

    def advance(self, row: int, start: int, end: int) -> None:
        """Plan the snapshots of a step from `start` to `end`."""
        sequence, size = self._sequences[row], self._block_size
        if sequence.moved:
            sequence.moved = False
            self._moves[row] = self._move(row)
        if sequence.wanted is None:
            return
        if start >= sequence.length:
            if not start % size:
                self._snapshot_output(row, start)
            return
        if start in sequence.wanted:
            self._leave_slot(row, start, sequence.wanted[start])
        if inside := self._wanted_between(sequence, start, end):
            self._copy(row, start, inside[0], sequence.wanted[inside[0]])
        elif end < sequence.length:
            position = (end - 1) // size * size
            if position >= max(start, sequence.last_position + max(sequence.spacing, 1)):
                self._copy(row, start, position, likely=False)

    def draft_room(self, row: int, end: int, count: int) -> int:
        """How many of `count` draft tokens may follow a step's tokens, which stop at `end`."""
        if not self.pool.num_free or self._move(row).snapshot != NULL_BLOCK:
            return 0
        return (
            count if self._sequences[row].wanted is None else min(count, -end % self._draft_stride)
        )

    def keep_rollback(self, row: int, mark: int) -> None:
        """Keep the state after the step's first `mark` tokens, until `settle`."""
        self._sequences[row].rollback = slot = self.pool.allocate()
        self._moves[row] = self._move(row)._replace(snapshot=slot, mark=mark)

    def settle(self, row: int, roll_back: bool) -> None:
        sequence = self._sequences[row]
        if roll_back:
            sequence.slot, sequence.rollback = sequence.rollback, sequence.slot
            sequence.moved = True
        self.pool.release(sequence.rollback)
        sequence.rollback = NULL_BLOCK

    def close(self, row: int) -> None:
        sequence = self._sequences.pop(row)
        self.pool.release(sequence.slot)
        if sequence.rollback != NULL_BLOCK:
            self.pool.release(sequence.rollback)

    def finish_step(self) -> list[StateMove]:
        """Only later steps may read this one's copies, or overwrite what it reads."""
        for block_hash, slot in self._copies.items():
            self.pool.cache_block(slot, block_hash)
        for slot, likely in self._held:
            self.pool.release(slot, likely)
        moves = list(self._moves.values())
        self._moves, self._held, self._copies = {}, [], {}
        return moves

    def _move(self, row: int) -> StateMove:
        slot = self._sequences[row].slot
        return self._moves.get(row) or StateMove(row, slot, slot)

    def _wanted_between(self, sequence: _SlotOwner, start: int, end: int) -> list[int]:
        inside = (position for position in sequence.wanted or () if start < position < end)
        return sorted(each for each in inside if self._new_hash(sequence, each))

    def _new_hash(self, sequence: _SlotOwner, position: int) -> bytes | None:
        """That of a snapshot at `position`, unless there is one already."""
        block_hash = sequence.hashes[position // self._block_size - 1]
        return None if block_hash in self._copies or self.pool.find(block_hash) else block_hash

    def _snapshot_output(self, row: int, start: int) -> None:
        """Only the last is of use, and the others would push prompts out."""
        sequence = self._sequences[row]
        if self.pool.num_free and (block_hash := self._new_hash(sequence, start)):
            if sequence.last_output is not None:
                self.pool.evict(sequence.last_output)
            sequence.last_output = block_hash
            self._leave_slot(row, start, likely=True)

    def _leave_slot(self, row: int, start: int, likely: bool) -> None:
        sequence = self._sequences[row]
        if self.pool.num_free and (block_hash := self._new_hash(sequence, start)):
            old, sequence.slot, sequence.last_position = sequence.slot, self.pool.allocate(), start
            self.pool.cache_block(old, block_hash)
            self._held.append((old, likely))
            self._moves[row] = StateMove(row, sequence.slot, old)

    def _copy(self, row: int, start: int, position: int, likely: bool) -> None:
        sequence = self._sequences[row]
        if self.pool.num_free and (block_hash := self._new_hash(sequence, position)):
            self._copies[block_hash] = slot = self.pool.allocate()
            self._held.append((slot, likely))
            self._moves[row] = self._move(row)._replace(snapshot=slot, mark=position - start)
            sequence.last_position = position
