"""Notes what enters and leaves the prefix cache, for routers that follow it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from vllm.cache.hashes import BlockHashes
from vllm.cache.spec import CacheLayout
from vllm.cache.transfer import BlockKey
from vllm.config import EngineConfig
from vllm.scheduler.request import RequestState


class BlocksStored(NamedTuple):
    """On the device, these follow each other in a sequence. Offloaded ones are bare hashes."""

    group: int
    hashes: list[bytes]
    offloaded: bool = False
    parent: bytes | None = None
    start: int = 0  # The first token's position.
    tokens: Sequence[int] = ()
    window: int | None = None
    adapter: str | None = None
    salt: str | None = None
    media: Sequence[tuple[bytes, int, int]] = ()  # The sequence's: content hash, start and end.


class BlocksRemoved(NamedTuple):
    group: int
    hashes: list[bytes]
    offloaded: bool = False


class CacheCleared(NamedTuple):
    pass


CacheEvent = BlocksStored | BlocksRemoved | CacheCleared


class EventPublisher(ABC):
    """The `publisher` of `kv_events_config`, in the engine's process."""

    @abstractmethod
    def __init__(self, config: EngineConfig) -> None: ...

    @abstractmethod
    def publish(self, events: list[CacheEvent]) -> None:
        """Called between steps, so it must not wait."""

    @abstractmethod
    def close(self) -> None: ...


class CacheEvents:
    """Of attention's blocks. Snapshots of recurrent state are left out."""

    def __init__(self, layout: CacheLayout) -> None:
        self._layout = layout
        self._events: list[CacheEvent] = []
        self._requests: dict[BlockHashes, RequestState] = {}

    def take(self) -> list[CacheEvent]:
        events, self._events = self._events, []
        return events

    def watch(self, request: RequestState) -> None:
        self._requests[request.block_hashes] = request

    def unwatch(self, request: RequestState) -> None:
        del self._requests[request.block_hashes]

    def cached(self, hashes: BlockHashes, group: int, columns: list[int]) -> None:
        self._stored(self._requests[hashes], group, columns)

    def loaded(self, request: RequestState, keys: Collection[BlockKey]) -> None:
        hashes, every = request.block_hashes, range(len(request.tokens) // self._layout.block_size)
        for group in range(len(self._layout.groups)):
            self._stored(request, group, [x for x in every if (group, hashes[x]) in keys])

    def evicted(self, group: int, block_hash: bytes) -> None:
        match self._events[-1:]:
            case [BlocksRemoved(same, hashes, False)] if same == group:
                hashes.append(block_hash)
            case _:
                self._events.append(BlocksRemoved(group, [block_hash]))

    def offloaded(self, keys: Collection[BlockKey]) -> None:
        self._events += (BlocksStored(*each, offloaded=True) for each in self._by_group(keys))

    def dropped(self, keys: Collection[BlockKey]) -> None:
        self._events += (BlocksRemoved(*each, offloaded=True) for each in self._by_group(keys))

    def cleared(self) -> None:
        self._events.append(CacheCleared())

    def _by_group(self, keys: Collection[BlockKey]) -> Iterable[tuple[int, list[bytes]]]:
        for group in range(len(self._layout.groups) if keys else 0):
            if hashes := [block_hash for each, block_hash in keys if each == group]:
                yield group, hashes

    def _stored(self, request: RequestState, group: int, columns: list[int]) -> None:
        hashes, size = request.block_hashes, self._layout.block_size
        for _, pairs in groupby(enumerate(columns), lambda pair: pair[1] - pair[0]):
            run = [column for _, column in pairs]
            start = run[0] * size
            event = BlocksStored(
                group,
                [hashes[column] for column in run],
                parent=hashes[run[0] - 1] if start else None,
                start=start,
                tokens=request.tokens[start : start + len(run) * size],
                window=self._layout.groups[group].retention.window,
                adapter=request.adapter.name if request.adapter else None,
                salt=request.salt,
                media=[(x.content_hash, x.start, x.end) for x in request.encoder_inputs],
            )
            self._events.append(event)
