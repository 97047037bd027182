"""Which blocks each sequence holds."""

from collections.abc import Callable, Sequence
from functools import partial

from vllm.cache.names import BlockNames
from vllm.cache.pool import BlockPool
from vllm.cache.spec import NULL_BLOCK, CacheLayout, StateMove
from vllm.cache.state import StateSlots

# For each group, the (row, column, block) entries that a step adds to the block table.
NewBlocks = list[list[tuple[int, int, int]]]
# From a sequence's names and a limit, to the most columns that a group can go on from.
_Search = Callable[[BlockNames, int], int]


class Lease:
    """One sequence's blocks. In each group it holds the columns from `firsts[group]` on."""

    __slots__ = ("capacity", "firsts", "names", "published", "row", "tables")

    def __init__(self, row: int, names: BlockNames, groups: int) -> None:
        self.row = row
        self.names = names
        self.tables: list[list[int]] = [[] for _ in range(groups)]
        self.firsts = [0] * groups
        self.published = 0  # Columns offered for reuse so far.
        self.capacity = 0  # In tokens.


class CacheManager:
    """Hands out blocks, and finds the prefixes that earlier sequences left in them."""

    def __init__(self, layout: CacheLayout, prefix_caching: bool) -> None:
        self.block_size = layout.block_size
        self._prefix_caching = prefix_caching
        self._groups = [(group.retention, BlockPool(group.num_blocks)) for group in layout.groups]
        self._pools = [pool for _, pool in self._groups]
        self._searches: list[_Search] = [
            partial(self._cached_columns, group) for group in range(len(self._groups))
        ]
        self._states = None
        if layout.state_slots:
            self._states = StateSlots(layout.state_slots, layout.block_size)
            self._pools.append(self._states.pool)
            self._searches.append(self._states.cached_columns)

    def usage(self) -> float:
        return max((1 - pool.num_free / pool.num_blocks for pool in self._pools), default=0)

    def cached_length(self, names: BlockNames, limit: int) -> int:
        """The most whole blocks, within `limit` tokens, that every group can go on from."""
        return self._agreed_length(self._searches, names, limit)

    def open(
        self, row: int, names: BlockNames, cached: int, length: int, chunk: int, new: NewBlocks
    ) -> Lease | None:
        """Take over `cached` tokens, if there is room to reach `length`, `chunk` at a time."""
        size, hits = self.block_size, []
        for retention, pool in self._groups:
            first = retention.first_needed(cached) // size
            blocks = [pool.find(names[column]) or 0 for column in range(first, cached // size)]
            needed = min(retention.most_blocks(length, chunk, size), -(-length // size) - first)
            if needed - sum(map(pool.in_use, blocks)) > pool.num_free:
                return None
            hits.append((first, blocks))
        if self._states is not None:
            fork = self._agreed_length(self._searches[:-1], names, length - 1) if hits else 0
            if not self._states.open(row, names, cached, fork if fork > cached else 0):
                return None
        lease = Lease(row, names, len(hits))
        lease.published, lease.capacity = cached // size, cached
        for group, (first, blocks) in enumerate(hits):
            lease.firsts[group] = first
            lease.tables[group] = [NULL_BLOCK] * first + blocks
            for column, block in enumerate(blocks, first):
                self._groups[group][1].share(block)
                new[group].append((row, column, block))
        return lease

    def extend(self, lease: Lease, start: int, end: int, new: NewBlocks) -> bool:
        """Make room to compute from `start` to `end`, or return False. Earlier tokens are known."""
        self.publish(lease, start)
        size = self.block_size
        for group, (retention, _) in enumerate(self._groups):
            self._drop(lease, group, retention.first_needed(start) // size)
        columns = range(lease.capacity // size, -(-end // size))
        if any(pool.num_free < len(columns) for _, pool in self._groups):
            return False
        for (_, pool), table, entries in zip(self._groups, lease.tables, new, strict=True):
            for column in columns:
                table.append(block := pool.allocate())
                entries.append((lease.row, column, block))
        lease.capacity += len(columns) * size
        if self._states is not None and (self._prefix_caching or lease.names.shared):
            self._states.snapshot(lease.row, start, end)
        return True

    def publish(self, lease: Lease, length: int) -> None:
        """Offer the first `length` tokens for reuse. A planned step counts as computed."""
        if not (self._prefix_caching or lease.names.shared):
            return
        for column in range(lease.published, length // self.block_size):
            for (_, pool), table in zip(self._groups, lease.tables, strict=True):
                pool.publish(table[column], lease.names[column])
            lease.published = column + 1

    def close(self, lease: Lease) -> None:
        for group, table in enumerate(lease.tables):
            self._drop(lease, group, len(table))
        if self._states is not None:
            self._states.close(lease.row)

    def finish_step(self, moves: list[StateMove]) -> None:
        """Called once a step is planned. Adds to `moves` what it does with recurrent state."""
        if self._states is not None:
            moves += self._states.finish_step()

    def forget(self, names: BlockNames, length: int) -> None:
        """Offer none of a sequence's first `length` tokens for reuse any more."""
        for column in range(length // self.block_size):
            for pool in self._pools:
                pool.forget(names[column])

    def forget_prefixes(self) -> None:
        for pool in self._pools:
            pool.forget_names()

    def _agreed_length(self, searches: Sequence[_Search], names: BlockNames, limit: int) -> int:
        if not searches or not (self._prefix_caching or names.shared):
            return 0
        columns, agreed = limit // self.block_size, 0
        while agreed < len(searches):
            for search in searches:
                accepted = search(names, columns)
                agreed = agreed + 1 if accepted == columns else 1
                columns = accepted
        return columns * self.block_size

    def _drop(self, lease: Lease, group: int, end: int) -> None:
        # Backwards, so that a prefix outlasts what follows it.
        for block in reversed(lease.tables[group][lease.firsts[group] : end]):
            self._groups[group][1].release(block)
        lease.firsts[group] = max(lease.firsts[group], end)

    def _cached_columns(self, group: int, names: BlockNames, limit: int) -> int:
        retention, pool = self._groups[group]
        size = self.block_size
        best = run_start = 0
        last_start = retention.first_needed(limit * size) // size
        for column in range(limit):
            if pool.find(names[column]) is None:
                run_start = column + 1
                if run_start > last_start:
                    break
            elif run_start <= retention.first_needed((column + 1) * size) // size:
                best = column + 1
        return best
