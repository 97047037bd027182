"""Which LoRA adapters have a slot on the device, and so which waiting request may start."""

from collections import Counter, OrderedDict

from vllm.scheduler.policy import WaitingQueue
from vllm.scheduler.request import RequestState
from vllm.types.adapters import Adapter, AdapterUse


class AdapterQueue:
    """A queue for each adapter, and one for the base model.

    While the first request waits for a slot, others that need no new one may pass it. Requests for
    adapters pass only if they were queued before that wait began, so a slot is sure to come free.
    """

    def __init__(self, slots: int) -> None:
        self._queues: dict[bytes, WaitingQueue] = {}
        self._unused = list(reversed(range(slots)))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # Least recently used first.
        self._ref_counts: Counter[bytes] = Counter()  # Of running requests.
        self._names: dict[bytes, str] = {}  # Likewise.
        self._length = self._latest = 0
        self._stall: tuple[bytes, int] | None = None  # Who waits, and the latest arrival by then.

    def __len__(self) -> int:
        return self._length

    def add(self, request: RequestState) -> None:
        self._queues.setdefault(_key(request), WaitingQueue()).add(request)
        self._length += 1
        self._latest = max(self._latest, request.order[-1])

    def remove(self, request: RequestState) -> None:
        queue = self._queues[key := _key(request)]
        queue.remove(request)
        self._length -= 1
        if not queue:
            del self._queues[key]

    def first(self) -> RequestState | None:
        """None if all must wait for a slot."""
        heads = sorted((queue.first() for queue in self._queues.values()), key=lambda x: x.order)
        key = _key(heads[0])
        has_free_slot = len(self._ref_counts) < len(self._slots) + len(self._unused)
        if not key or key in self._slots or has_free_slot:
            self._stall = None
            return heads[0]
        if self._stall is None or self._stall[0] != key:
            self._stall = key, self._latest
        for request in heads:
            arrival = request.order[-1]
            if not request.adapter or (_key(request) in self._slots and arrival <= self._stall[1]):
                return request
        return None

    def take_slot(self, adapter: Adapter) -> AdapterUse:
        """For a request that `first` returned."""
        key, slots = adapter.identity, self._slots
        missing = key not in slots
        if missing and self._unused:
            slots[key] = self._unused.pop()
        elif missing:
            slots[key] = slots.pop(next(each for each in slots if each not in self._ref_counts))
        self._ref_counts[key] += 1
        self._names[key] = adapter.name
        return AdapterUse(slots[key], adapter if missing else None)

    def release_slot(self, adapter: Adapter) -> None:
        key = adapter.identity
        self._slots.move_to_end(key)
        self._ref_counts[key] -= 1
        if not self._ref_counts[key]:
            del self._ref_counts[key], self._names[key]

    def names(self) -> tuple[list[str], list[str]]:
        """The adapters of running requests, and of waiting ones."""
        waiting = (queue.first().adapter for queue in self._queues.values())
        return list(self._names.values()), [adapter.name for adapter in waiting if adapter]


def _key(request: RequestState) -> bytes:
    return request.adapter.identity if request.adapter else b""
