"""The KV cache manager: which blocks each sequence holds, and prefix caching."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

from vllm.cache.branches import Branches, find_branches
from vllm.cache.hashes import BlockHashes
from vllm.cache.pool import BlockPool
from vllm.cache.spec import NULL_BLOCK, CacheLayout, Retention, StateMove
from vllm.cache.state import StateSlots
from vllm.cache.transfer import BlockKey

# For each group, the (row, column, block) entries that a step adds to the block table.
NewBlocks = list[list[tuple[int, int, int]]]
# From a sequence's block hashes and a limit, to one group's longest prefix hit, in blocks.
_HitFinder = Callable[[BlockHashes, int], int]
_Find = Callable[[bytes], object]  # Whether a group has the block with some hash.


class Allocation:
    """One sequence's block tables. A sliding window has freed those before `first_columns`."""

    __slots__ = (
        "branches",
        "capacity",
        "first_columns",
        "hashes",
        "num_cached_blocks",
        "row",
        "tables",
    )

    def __init__(self, row: int, hashes: BlockHashes, groups: int) -> None:
        self.row = row
        self.hashes = hashes
        self.tables: list[list[int]] = [[] for _ in range(groups)]
        self.first_columns = [0] * groups
        self.num_cached_blocks = 0  # Those put in the prefix cache so far.
        self.capacity = 0  # In tokens.
        self.branches: list[int] = []  # Where a later hit is likely to end, and so needs a window.


class CacheManager:
    """Allocates blocks, and finds prefix cache hits."""

    def __init__(self, layout: CacheLayout, prefix_caching: bool) -> None:
        self.block_size = layout.block_size
        self._prefix_caching = prefix_caching
        self._groups = [(group.retention, BlockPool(group.num_blocks)) for group in layout.groups]
        self.pools = [pool for _, pool in self._groups]  # Then that of recurrent state, if any.
        # Told of a sequence's blocks that are new to a group's prefix cache, by their columns.
        self.on_cache: Callable[[BlockHashes, int, list[int]], None] | None = None
        self._hit_finders = [
            self._finder(group, pool.find) for group, pool in enumerate(self.pools)
        ]
        # Full attention keeps every block, so it shows where a sequence parts from earlier ones.
        pairs = zip(self._groups, self._hit_finders, strict=True)
        full = [finder for (retention, _), finder in pairs if retention == Retention()]
        self._fork_finders = full or self._hit_finders.copy()
        self._resumes_anywhere = len(full) == len(self._groups) and not layout.state_slots
        self.states = None
        if layout.state_slots:
            self.states = StateSlots(layout.state_slots, layout.block_size)
            self.pools.append(self.states.pool)
            self._hit_finders.append(self._finder(len(self._groups), self.states.pool.find))

    def usage(self) -> float:
        return max((1 - pool.num_free / pool.num_blocks for pool in self.pools), default=0)

    def caches(self, hashes: BlockHashes) -> bool:
        return self._prefix_caching or hashes.shared

    def longest_hit(
        self, hashes: BlockHashes, limit: int, elsewhere: Container[BlockKey] | None = None
    ) -> int:
        """The longest prefix hit that every group has, in tokens: whole blocks, up to `limit`."""
        if elsewhere is None:
            return self._common_hit(self._hit_finders, hashes, limit)

        def finder(group: int, pool: BlockPool) -> _HitFinder:
            return self._finder(group, lambda each: pool.find(each) or (group, each) in elsewhere)

        return self._common_hit([finder(*each) for each in enumerate(self.pools)], hashes, limit)

    def hit_keys(self, hashes: BlockHashes, end: int) -> list[BlockKey]:
        """What a hit that ends at `end` consists of, earliest first."""
        last = end // self.block_size - 1
        columns = [self._window_columns(retention, end) for retention, _ in self._groups]
        columns += [range(last, last + 1)] if self.states else []
        return [
            (group, hashes[column])
            for column in range(min(each.start for each in columns), last + 1)
            for group, each in enumerate(columns)
            if column in each
        ]

    def worth_keeping(self, allocation: Allocation, length: int) -> Iterator[BlockKey]:
        """What later hits on a sequence's first `length` tokens are likely to need."""
        hashes, size = allocation.hashes, self.block_size
        ends = [each for each in (*allocation.branches, length) if each <= length]
        windows = [[self._window_columns(x, end) for end in ends] for x, _ in self._groups]
        for column in range(length // size if self.caches(hashes) else 0):
            for group, ranges in enumerate(windows):
                if any(column in each for each in ranges):
                    yield group, hashes[column]
            if self.states is not None and self.states.pool.find(hashes[column]):
                yield len(windows), hashes[column]

    def has_room(self, hashes: BlockHashes, cached: int, length: int, chunk: int) -> bool:
        """Whether `allocate` would succeed, once `cached` tokens were on the device."""
        fits = self._hits(hashes, cached, length, chunk) is not None
        return fits and (self.states is None or self.states.pool.num_free > 1)

    def branches(
        self, hashes: BlockHashes, cached: int, length: int, message_ends: Sequence[int]
    ) -> Branches | None:
        """Where to keep windows and recurrent state for later hits, if the model has either."""
        if self._resumes_anywhere or not (self._prefix_caching or hashes.shared):
            return None
        fork = self._common_hit(self._fork_finders, hashes, length - 1)
        return find_branches(length, message_ends, cached, fork, self.block_size)

    def allocate(
        self,
        row: int,
        hashes: BlockHashes,
        cached: int,
        length: int,
        chunk: int,
        branches: Branches | None,
        new_blocks: NewBlocks,
    ) -> Allocation | None:
        """Take over `cached` tokens, if there is room to reach `length`, `chunk` at a time."""
        size = self.block_size
        if (hits := self._hits(hashes, cached, length, chunk)) is None:
            return None
        if self.states is not None and not self.states.open(row, hashes, cached, length, branches):
            return None
        allocation = Allocation(row, hashes, len(hits))
        if branches is not None:
            allocation.branches = [cached, length, branches.system, *branches.likely]
            self._refresh_windows(hashes, branches.system)
        allocation.num_cached_blocks, allocation.capacity = cached // size, cached
        for group, (first, blocks) in enumerate(hits):
            allocation.first_columns[group] = first
            allocation.tables[group] = [NULL_BLOCK] * first + blocks
            for column, block in enumerate(blocks, first):
                self._groups[group][1].share(block)
                new_blocks[group].append((row, column, block))
        return allocation

    def extend(self, allocation: Allocation, start: int, end: int, new_blocks: NewBlocks) -> bool:
        """Make room to compute from `start` to `end`, or return False. Earlier tokens are known."""
        self.cache_blocks(allocation, start)
        size = self.block_size
        for group, (retention, _) in enumerate(self._groups):
            if retention.window is not None:
                self._slide_window(allocation, group, retention.first_needed(start) // size)
        columns = range(allocation.capacity // size, -(-end // size))
        if any(pool.num_free < len(columns) for _, pool in self._groups):
            return False
        for (_, pool), table, entries in zip(
            self._groups, allocation.tables, new_blocks, strict=True
        ):
            for column in columns:
                table.append(block := pool.allocate())
                entries.append((allocation.row, column, block))
        allocation.capacity += len(columns) * size
        return True

    def cache_blocks(self, allocation: Allocation, length: int) -> None:
        """Put the first `length` tokens in the prefix cache. A planned step counts as computed."""
        if not (self._prefix_caching or allocation.hashes.shared):
            return
        columns = range(allocation.num_cached_blocks, length // self.block_size)
        if self.on_cache is not None:
            for group, (_, pool) in enumerate(self._groups):
                if new := [each for each in columns if not pool.find(allocation.hashes[each])]:
                    self.on_cache(allocation.hashes, group, new)
        for column in columns:
            for (_, pool), table in zip(self._groups, allocation.tables, strict=True):
                pool.cache_block(table[column], allocation.hashes[column])
            allocation.num_cached_blocks = column + 1

    def free(self, allocation: Allocation) -> None:
        for (_, pool), table, first in zip(
            self._groups, allocation.tables, allocation.first_columns, strict=True
        ):
            for block in reversed(table[first:]):  # So a prefix is evicted after what follows it.
                pool.release(block)
        if self.states is not None:
            self.states.close(allocation.row)

    def finish_step(self, moves: list[StateMove]) -> None:
        """Called once a step is planned. Adds to `moves` what it does with recurrent state."""
        if self.states is not None:
            moves += self.states.finish_step()

    def evict_prefix(self, hashes: BlockHashes, length: int) -> None:
        """Evict a sequence's first `length` tokens from the prefix cache."""
        for column in range(length // self.block_size):
            for pool in self.pools:
                pool.evict(hashes[column])

    def reset_prefix_cache(self) -> None:
        for pool in self.pools:
            pool.evict_all()

    def _hits(
        self, hashes: BlockHashes, cached: int, length: int, chunk: int
    ) -> list[tuple[int, list[int]]] | None:
        """Each group's first column and the blocks from there on, or None if there is no room."""
        size, hits = self.block_size, []
        for retention, pool in self._groups:
            first = retention.first_needed(cached) // size
            columns = range(first, cached // size)
            blocks = [pool.find(hashes[column]) or NULL_BLOCK for column in columns]
            needed = min(retention.max_blocks(length, chunk, size), -(-length // size) - first)
            if needed - sum(map(pool.in_use, blocks)) > pool.num_free:
                return None
            hits.append((first, blocks))
        return hits

    def _finder(self, group: int, find: _Find) -> _HitFinder:
        if group == len(self._groups):
            return partial(_last_snapshot, find)
        return partial(self._hit_blocks, self._groups[group][0], find)

    def _common_hit(self, finders: Sequence[_HitFinder], hashes: BlockHashes, limit: int) -> int:
        if not finders or not (self._prefix_caching or hashes.shared):
            return 0
        # A shorter hit in one group may be no hit in another, so go round until all agree.
        columns, agreed = limit // self.block_size, 0
        while agreed < len(finders):
            for find_hit in finders:
                accepted = find_hit(hashes, columns)
                agreed = agreed + 1 if accepted == columns else 1
                columns = accepted
        return columns * self.block_size

    def _window_columns(self, retention: Retention, position: int) -> range:
        """The blocks that a hit needs, to end at `position`."""
        size = self.block_size
        return range(retention.first_needed(position // size * size) // size, position // size)

    def _slide_window(self, allocation: Allocation, group: int, end: int) -> None:
        """Free the blocks before column `end`. Those that a branch needs stay cached longest."""
        (retention, pool), first = self._groups[group], allocation.first_columns[group]
        windows = [self._window_columns(retention, each) for each in allocation.branches]
        for column in reversed(range(first, end)):
            likely = any(column in window for window in windows)
            pool.release(allocation.tables[group][column], likely)
        allocation.first_columns[group] = max(first, end)

    def _refresh_windows(self, hashes: BlockHashes, position: int) -> None:
        for retention, pool in self._groups:
            if retention.window is not None:
                for column in self._window_columns(retention, position):
                    pool.refresh(hashes[column])

    def _hit_blocks(
        self, retention: Retention, find: _Find, hashes: BlockHashes, limit: int
    ) -> int:
        size = self.block_size
        best = run_start = 0
        last_start = retention.first_needed(limit * size) // size
        for column in range(limit):
            if not find(hashes[column]):
                run_start = column + 1
                if run_start > last_start:
                    break
            elif run_start <= retention.first_needed((column + 1) * size) // size:
                best = column + 1
        return best


def _last_snapshot(find: _Find, hashes: BlockHashes, limit: int) -> int:
    return next((end for end in range(limit, 0, -1) if find(hashes[end - 1])), 0)
