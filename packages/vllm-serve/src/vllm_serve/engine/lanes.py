"""Threads for the work around a request, in which a small job never queues behind large ones."""

import asyncio
import os
from bisect import bisect
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

VALUE_CHARS = 16  # What a number, a list or an object takes to handle, in characters of text.
_BOUNDS = 2**15, 2**18, 2**21  # Between lanes, in characters.
# Keys whose values say nothing of the work that they bring: media, and a stored conversation.
_OPAQUE = frozenset(
    {
        "image_url",
        "image",
        "audio_url",
        "input_audio",
        "video_url",
        "source",
        "previous_response_id",
    }
)


class Size(NamedTuple):
    chars: int
    opaque: bool = False


def size_of(request: Any) -> Size:
    """Of JSON-like data. It counts no further than the last lane's bound, so it is quick."""
    chars, opaque, unseen = 0, False, [request]
    while unseen and chars < _BOUNDS[-1]:
        value = unseen.pop()
        if isinstance(value, str | bytes):
            chars += len(value)
        elif isinstance(value, dict):
            chars += VALUE_CHARS * len(value)
            opaque = opaque or any(value.get(key) is not None for key in _OPAQUE)
            unseen += value.values() if chars < _BOUNDS[-1] else ()
        elif isinstance(value, list | tuple) and value:
            chars += VALUE_CHARS * len(value)
            unseen += value if chars < _BOUNDS[-1] and not isinstance(value[0], int) else ()
    return Size(chars, opaque)


class Lanes:
    """A pool of threads for each size of job. Large jobs get few, which leaves cores for others."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, bool], ThreadPoolExecutor] = {}

    async def run(self, size: Size, job: Callable[[], T]) -> T:
        lane = bisect(_BOUNDS, size.chars), size.opaque
        if lane not in self._pools:
            computes = lane[0] and not size.opaque  # Fetching an image mostly waits.
            few = min(max((os.cpu_count() or 1) // 4, 1), 16)
            self._pools[lane] = ThreadPoolExecutor(few if computes else None)
        return await asyncio.get_running_loop().run_in_executor(self._pools[lane], job)

    def close(self) -> None:
        """Each thread ends once the jobs that it has been given are done."""
        pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.shutdown(wait=False)
