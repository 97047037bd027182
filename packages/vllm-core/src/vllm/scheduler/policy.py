"""The order in which requests are served."""

import heapq
from collections.abc import Callable

from vllm.scheduler.request import RequestState
from vllm.types.messages import EngineRequest

# From a request and its number of arrival to a unique sort key.
POLICIES: dict[str, Callable[[EngineRequest, int], tuple[int, ...]]] = {
    "fcfs": lambda request, arrival: (arrival,),
    "priority": lambda request, arrival: (request.priority, arrival),
}


class WaitingQueue:
    """Requests by their `order`. No operation's cost grows faster than the log of its length."""

    def __init__(self) -> None:
        self._heap: list[tuple[int, ...]] = []  # May hold the keys of removed requests.
        self._requests: dict[tuple[int, ...], RequestState] = {}

    def __len__(self) -> int:
        return len(self._requests)

    def add(self, request: RequestState) -> None:
        self._requests[request.order] = request
        heapq.heappush(self._heap, request.order)

    def remove(self, request: RequestState) -> None:
        del self._requests[request.order]
        if len(self._heap) > 2 * len(self._requests):
            self._heap = sorted(self._requests)

    def first(self) -> RequestState:
        while self._heap[0] not in self._requests:
            heapq.heappop(self._heap)
        return self._requests[self._heap[0]]
