"""Plans the copies between the device's prefix cache and a connector's."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from vllm.cache.hashes import BlockHashes
from vllm.cache.manager import Allocation, CacheManager
from vllm.cache.transfer import BlockKey, Transfer, TransferReport
from vllm.scheduler.events import CacheEvents
from vllm.scheduler.request import RequestState

_MAX_LOADS = 2  # For one admission. Blocks that came may be evicted while it waits for room.


@dataclass(slots=True)
class _InFlight:
    method: str
    ranks: int  # That have yet to finish it.
    keys: list[BlockKey] = field(default_factory=list)
    pins: list[tuple[BlockKey, int]] = field(default_factory=list)  # Its blocks on the device.
    waiting: list[RequestState] = field(default_factory=list)  # The first asked for it.
    succeeded: set[BlockKey] | None = None  # On every rank so far.
    void: set[BlockKey] | None = field(default_factory=set)  # Keys to disregard. None is all.


class TransferPlanner:
    """A sequence's blocks are stored when it leaves the batch, and loaded before it is admitted.

    Both happen beside the steps. A load fills the device's prefix cache, where admission then finds
    a plain hit. A transfer holds its blocks until it ends, and no longer.
    """

    def __init__(
        self,
        cache: CacheManager,
        ranks: int,
        events: CacheEvents | None,
        wake: Callable[[RequestState], None],
    ) -> None:
        self.num_waiting = 0  # Requests that wait for blocks.
        self.num_pinned = 0  # Blocks that transfers hold.
        self.starved = False  # Whether a running request needs those, in the step being planned.
        self.addresses: list[Any] = [None] * ranks
        self._counters: list[dict[str, float]] = [{}] * ranks
        self._cache, self._ranks, self._events, self._wake = cache, ranks, events, wake
        # What the connector holds. If this is out of date, a load fails or a store is repeated.
        self._held: set[BlockKey] = set()
        self._coming: dict[BlockKey, _InFlight] = {}
        self._leaving: set[BlockKey] = set()
        self._to_store: dict[BlockKey, None] = {}
        self._to_send: list[Transfer] = []
        self._in_flight: dict[int, _InFlight] = {}
        self._ids = itertools.count()

    def is_busy(self) -> bool:
        return bool(self._in_flight or self._to_store)

    def counters(self) -> dict[str, float]:
        """The connector's, summed over ranks."""
        return {x: sum(each.get(x, 0) for each in self._counters) for x in self._counters[0]}

    def unfinished(self, *methods: str) -> set[int]:
        return {number for number, each in self._in_flight.items() if each.method in methods}

    def open(self, namespace: bytes | None, erase: bool = False) -> None:
        """Start afresh, as `CacheConnector.open` does."""
        for transfer in self._in_flight.values():
            transfer.void = None
        self._held, self._to_store = set(), {}
        self._coming, self._leaving = {}, set()
        self._send("open", namespace, erase)

    def store(self, allocation: Allocation, length: int) -> None:
        """A sequence of `length` tokens is about to be freed."""
        self._to_store |= dict.fromkeys(self._cache.worth_keeping(allocation, length))

    def forget(self, hashes: BlockHashes, length: int) -> None:
        groups, columns = range(len(self._cache.pools)), range(length // self._cache.block_size)
        keys = [(group, hashes[column]) for group in groups for column in columns]
        for transfer in self._in_flight.values():
            if transfer.void is not None:
                transfer.void.update(keys)
        self._drop(keys)
        self._send("forget", keys)

    def must_wait(self, request: RequestState, cached: int, limit: int, chunk: int) -> bool:
        """Whether more than the `cached` tokens on the device, up to `limit`, are worth a wait.

        If they are on their way, the request is `loading` until `wake` is called with it.
        """
        cache, hashes = self._cache, request.block_hashes
        if limit - cached < cache.block_size or not cache.caches(hashes):
            return False
        if request.remote_source is not None:
            columns = range(limit // cache.block_size)
            every = ((group, hashes[x]) for x in columns for group in range(len(cache.pools)))
            keys = [key for key in every if key not in self._held and not self._on_device(key)]
            if self._join(request, keys):
                return True
            source, request.remote_source = request.remote_source, None
            if keys:
                self._wait_for(self._send("fetch", keys, source), request, keys)
                return True
        if request.loads >= _MAX_LOADS:
            return False
        if (end := cache.longest_hit(hashes, limit, self._held)) <= cached:
            return False
        needed = cache.hit_keys(hashes, end)
        missing = [key for key in needed if not self._on_device(key)]
        if self._join(request, missing):
            return True
        if not cache.has_room(hashes, end, len(request.tokens), chunk):
            return False
        pins = self._pin(needed)
        loaded = [(key, cache.pools[key[0]].allocate()) for key in missing]
        self.num_pinned += len(loaded)
        transfer = self._send("load", missing, [block for _, block in loaded])
        transfer.pins = sorted(pins + loaded, key=_ranking(needed))
        request.loads += 1
        request.own_hit = min(request.own_hit, cached)
        self._wait_for(transfer, request, missing)
        return True

    def plan(self) -> list[Transfer]:
        """What is to start, after all the steps that have been planned."""
        if self._to_store:
            used, self._to_store = list(self._to_store), {}
            pins = self._pin(x for x in used if x not in self._held and x not in self._leaving)
            keys = [key for key, _ in pins]
            transfer = self._send("store", keys, [block for _, block in pins], used)
            transfer.keys, transfer.pins = keys, pins
            self._leaving.update(keys)
        transfers, self._to_send = self._to_send, []
        return transfers

    def commit(self, report: TransferReport) -> None:
        self.addresses[report.rank], self._counters[report.rank] = report.address, report.counters
        for number, keys in report.done.items():
            transfer = self._in_flight[number]
            before = transfer.succeeded
            transfer.succeeded = set(keys) if before is None else before.intersection(keys)
            transfer.ranks -= 1
            if not transfer.ranks:
                self._finish(self._in_flight.pop(number))
        self._drop(report.dropped)

    def _finish(self, transfer: _InFlight) -> None:
        pools, good = self._cache.pools, set()
        if transfer.void is not None:
            good = (transfer.succeeded or set()) - transfer.void
            self._leaving.difference_update(transfer.keys)
        for key in transfer.keys:
            if self._coming.get(key) is transfer:
                del self._coming[key]
        if transfer.method != "load":
            if self._events is not None:
                self._events.offloaded(good - self._held)
            self._held |= good
        else:
            self._drop(key for key in transfer.keys if key not in good)
            arrived = [(key, x) for key, x in transfer.pins if key in good]
            if self._events is not None:
                new = {key for key, _ in arrived if not self._on_device(key)}
                self._events.loaded(transfer.waiting[0], new)
            for (group, block_hash), block in arrived:
                pools[group].cache_block(block, block_hash)
        for (group, _), block in reversed(transfer.pins):  # So a prefix is evicted last.
            pools[group].release(block)
        self.num_pinned -= len(transfer.pins)
        self.num_waiting -= len(transfer.waiting)
        for request in transfer.waiting:
            request.loading = False
            self._wake(request)

    def _send(self, method: str, *args: Any) -> _InFlight:
        self._to_send.append(Transfer(number := next(self._ids), method, args))
        self._in_flight[number] = transfer = _InFlight(method, self._ranks)
        return transfer

    def _on_device(self, key: BlockKey) -> bool:
        return self._cache.pools[key[0]].find(key[1]) is not None

    def _pin(self, keys: Iterable[BlockKey]) -> list[tuple[BlockKey, int]]:
        """Those that are on the device."""
        pins = []
        for key in keys:
            pool = self._cache.pools[key[0]]
            if (block := pool.find(key[1])) is not None:
                pool.share(block)
                pins.append((key, block))
        self.num_pinned += len(pins)
        return pins

    def _join(self, request: RequestState, keys: list[BlockKey]) -> bool:
        """Wait for another request's transfer, if that brings some of `keys`."""
        other = next(filter(None, map(self._coming.get, keys)), None) if self._coming else None
        if other is not None:
            self._wait_for(other, request, [])
        return other is not None

    def _wait_for(self, transfer: _InFlight, request: RequestState, keys: list[BlockKey]) -> None:
        transfer.keys += keys
        transfer.waiting.append(request)
        self._coming |= dict.fromkeys(keys, transfer)
        self.num_waiting += 1
        request.loading = True

    def _drop(self, keys: Iterable[BlockKey]) -> None:
        gone = self._held.intersection(keys)
        self._held -= gone
        if self._events is not None:
            self._events.dropped(gone)


def _ranking(keys: list[BlockKey]) -> Callable[[tuple[BlockKey, int]], int]:
    places = {key: place for place, key in enumerate(keys)}
    return lambda pin: places[pin[0]]
