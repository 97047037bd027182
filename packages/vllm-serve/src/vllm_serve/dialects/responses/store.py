"""Responses that a later request may continue."""

import pickle
import threading
from collections import OrderedDict
from typing import Any, NamedTuple

import msgspec

from vllm_serve.dialects.fields import Json
from vllm_serve.dialects.responses.items import Item
from vllm_serve.errors import APIError


class _Entry(NamedTuple):
    response: bytes
    items: bytes  # Only those that it added, so that a conversation takes linear space.
    previous: str | None

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items)


class Store:
    """In memory. Past `capacity` bytes, those that were used least lately are dropped."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self._size = capacity, 0
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._lock = threading.Lock()  # Requests are prepared on threads.

    def add(self, response: Json, items: list[Any], previous: str | None) -> bool:
        """Returns whether it fitted."""
        entry = _Entry(msgspec.json.encode(response), pickle.dumps(items), previous)
        if entry.size > self.capacity:
            return False
        with self._lock:
            self._entries[response["id"]] = entry
            self._size += entry.size
            while self._size > self.capacity:
                self._size -= self._entries.popitem(last=False)[1].size
        return True

    def response(self, id: str) -> bytes:
        with self._lock:
            return self._find(id, "response_id").response

    def delete(self, id: str) -> None:
        with self._lock:
            self._size -= self._find(id, "response_id").size
            del self._entries[id]

    def history(self, id: str | None) -> list[Item]:
        """The conversation up to the end of response `id`."""
        chain = []
        with self._lock:
            while id:
                chain.append(self._find(id, "previous_response_id"))
                id = chain[-1].previous
        items = (item for entry in reversed(chain) for item in pickle.loads(entry.items))
        return [("previous_response_id", item) for item in items]  # No place in this request.

    def _find(self, id: str, parameter: str) -> _Entry:
        if id in self._entries:
            self._entries.move_to_end(id)
            return self._entries[id]
        cause = "It was never stored, or was deleted, or made room (VLLM_RESPONSES_STORE_BYTES)"
        if not self.capacity:
            cause = "The server stores none without VLLM_ENABLE_RESPONSES_API_STORE=1"
        advice = "Send the whole conversation as input."
        raise APIError(404, f"There is no response `{id:.100}`. {cause}. {advice}", parameter)
