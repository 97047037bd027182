"""Blocks in host memory."""

import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm.api import BlockKey

logger = logging.getLogger(__name__)

_SEGMENT_BYTES = 2**28  # PyTorch rounds pinned memory up to a power of two.
_SEGMENT_SHIFT = 40  # A page's number has its segment's above this bit.


@dataclass(slots=True, eq=False)
class Entry:
    key: BlockKey
    pages: list[int]
    generation: int
    users: int = 1


def page_bytes(block_bytes: Sequence[int]) -> int:
    """All groups share one pool of pages, and a block takes a whole number of them."""
    smallest = min(block_bytes)
    if all(size % smallest == 0 for size in block_bytes):
        return smallest
    return -(-smallest // 256) * 64


class HostCache:
    """Evicts in LRU order, among entries that nobody uses. Safe in any thread.

    Pinning takes seconds for each few GiB, so a thread does it a segment at a time.
    """

    def __init__(self, capacity: int, page: int, device: torch.device) -> None:
        self.page = page
        self.generation = 0  # An entry that was begun before the last `clear` never shows.
        self.evicted: deque[BlockKey] = deque()
        self._lock, self._growing = threading.Lock(), threading.Lock()
        self._entries: dict[BlockKey, Entry] = {}
        self._idle: OrderedDict[BlockKey, None] = OrderedDict()
        self._free: list[int] = []
        self._segments: list[Tensor] = []
        self._allocator = ThreadPoolExecutor(1, "vllm-pinning")
        self._coming: deque[Future[Tensor]] = deque(
            self._allocator.submit(_allocate, size, device)
            for size in _segment_sizes(capacity, page, pinned=device.type != "cpu")
        )

    def __contains__(self, key: BlockKey) -> bool:
        return key in self._entries

    def segments(self) -> list[Tensor]:
        """Waits for all of them."""
        while self._grow():
            pass
        return self._segments

    def reserve(self, key: BlockKey, size: int, generation: int) -> Entry | None:
        """Room to write a block in, to `publish` and then `release`. None if all is in use."""
        count = -(-size // self.page)
        while len(self._free) < count and self._grow():
            pass
        with self._lock:
            while len(self._free) < count and self._idle:
                self.evicted.append(oldest := next(iter(self._idle)))
                self._remove(oldest)
            if len(self._free) < count:
                return None
            return Entry(key, [self._free.pop() for _ in range(count)], generation)

    def publish(self, entries: Iterable[Entry]) -> None:
        with self._lock:
            for entry in entries:
                if entry.generation == self.generation:
                    self._entries.setdefault(entry.key, entry)

    def acquire(self, keys: Iterable[BlockKey], generation: int) -> list[Entry]:
        """Those that are here. They stay as they are until `release`."""
        with self._lock:
            if generation != self.generation:
                return []
            entries = list(filter(None, map(self._entries.get, keys)))
            for entry in entries:
                entry.users += 1
                self._idle.pop(entry.key, None)
            return entries

    def hold(self, entries: Iterable[Entry]) -> None:
        """Entries that are in use, until one more `release`."""
        with self._lock:
            for entry in entries:
                entry.users += 1

    def release(self, entries: Sequence[Entry]) -> None:
        """The first of them will be the last to be evicted."""
        with self._lock:
            for entry in reversed(entries):
                entry.users -= 1
                if not entry.users and self._entries.get(entry.key) is entry:
                    self._idle[entry.key] = None
                elif not entry.users:
                    self._free += reversed(entry.pages)

    def drop(self, keys: Iterable[BlockKey]) -> None:
        with self._lock:
            for key in filter(self._entries.__contains__, keys):
                self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self.generation += 1
            for key in list(self._entries):
                self._remove(key)

    def runs(self, entries: Iterable[Entry]) -> Iterator[Tensor]:
        """The entries' pages in order, in as few pieces as can be."""
        first = count = 0
        for page in (page for entry in entries for page in entry.pages):
            if count and page != first + count:
                yield self._view(first, count)
                count = 0
            first, count = first if count else page, count + 1
        if count:
            yield self._view(first, count)

    def buffers(self, entry: Entry, size: int) -> list[memoryview]:
        """An entry's first `size` bytes. The rest is padding."""
        views = []
        for run in self.runs([entry]):
            views.append(run.numpy().data[:size])
            size -= len(views[-1])
        return views

    def addresses(self, entry: Entry) -> list[int]:
        places = (divmod(page, 1 << _SEGMENT_SHIFT) for page in entry.pages)
        return [self._segments[segment].data_ptr() + at * self.page for segment, at in places]

    def close(self) -> None:
        self._allocator.shutdown(cancel_futures=True)
        self._coming.clear()
        self._segments = []

    def _view(self, first: int, count: int) -> Tensor:
        segment, at = divmod(first, 1 << _SEGMENT_SHIFT)
        return self._segments[segment][at * self.page : (at + count) * self.page]

    def _remove(self, key: BlockKey) -> None:
        if not (entry := self._entries.pop(key)).users:
            del self._idle[key]
            self._free += reversed(entry.pages)

    def _grow(self) -> bool:
        with self._growing:
            if not self._coming:
                return False
            try:
                segment = self._coming.popleft().result()
            except RuntimeError as error:
                held = sum(map(len, self._segments)) / 2**30
                logger.warning("Offloading goes on with %.2f GiB of host memory: %s", held, error)
                while self._coming:
                    self._coming.pop().cancel()
                return False
            first = len(self._segments) << _SEGMENT_SHIFT
            self._segments.append(segment)
            with self._lock:
                self._free[:0] = reversed(range(first, first + len(segment) // self.page))
            return True


def _segment_sizes(capacity: int, page: int, pinned: bool) -> Iterator[int]:
    if not pinned:
        yield capacity
        return
    largest = max(_SEGMENT_BYTES, 1 << (16 * page - 1).bit_length())
    while capacity and (size := min(largest, 1 << capacity.bit_length() - 1)) >= page:
        yield size
        capacity -= size


def _allocate(size: int, device: torch.device) -> Tensor:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)
    return torch.empty(size, dtype=torch.uint8, pin_memory=device.type != "cpu")
