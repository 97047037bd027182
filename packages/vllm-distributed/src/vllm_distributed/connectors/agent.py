"""Reads another process's memory through NIXL."""

import threading
import time
import uuid
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from torch import Tensor

_POLL_SECONDS = 0.0002
_MAX_PEERS = 256


class Agent:
    """Safe in any thread. Each of NIXL's errors becomes a `ConnectionError`."""

    def __init__(self, segments: Sequence[Tensor], page: int) -> None:
        import nixl

        self._page, self._lock = page, threading.Lock()
        self._agent = nixl.nixl_agent(uuid.uuid4().hex, nixl.nixl_agent_config(backends=["UCX"]))
        self._memory = self._agent.register_memory(list(segments))
        self.metadata: bytes = self._agent.get_agent_metadata()
        self._peers: OrderedDict[Any, tuple[bytes, str]] = OrderedDict()  # Metadata and name.
        self._overdue: list[tuple[Any, Callable[[], None]]] = []

    @contextmanager
    def reading(
        self,
        peer: Any,
        metadata: bytes,
        local: list[int],
        remote: list[int],
        seconds: float,
        release: Callable[[], None],
    ) -> Iterator[None]:
        """Entered once the `remote` pages are in the `local` ones.

        `release` is called after it is left, as soon as nothing more can be written to them.
        """
        handle, state = None, "DONE"
        try:
            if local:
                with self._lock, _as_connection_error():
                    self._sweep()
                    state = "ERR"
                    lists = ([(at, self._page, 0) for at in each] for each in (local, remote))
                    descriptors = (self._agent.get_xfer_descs(each, "DRAM") for each in lists)
                    name = self._meet(peer, metadata)
                    handle = self._agent.initialize_xfer("READ", *descriptors, name)
                    state = self._agent.transfer(handle)
            deadline = time.monotonic() + seconds
            while state == "PROC" and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                with self._lock:
                    state = self._state(handle)
            if state != "DONE":
                raise ConnectionError(f"NIXL's read {'failed' if state == 'ERR' else 'timed out'}.")
            yield
        finally:
            with self._lock:
                if state == "ERR":
                    self._forget(peer)
                self._overdue.append((handle, release))
                self._sweep()

    def close(self) -> None:
        with self._lock, suppress(Exception):
            for peer in list(self._peers):
                self._forget(peer)
            self._agent.deregister_memory(self._memory)
        del self._agent

    def _state(self, handle: Any) -> str:
        try:
            return "DONE" if handle is None else self._agent.check_xfer_state(handle)
        except Exception:
            return "ERR"

    def _sweep(self) -> None:
        reads, self._overdue = self._overdue, []
        for handle, release in reads:
            if self._state(handle) == "PROC":
                self._overdue.append((handle, release))
                continue
            if handle is not None:
                with suppress(Exception):
                    handle.release()
            release()

    def _meet(self, peer: Any, metadata: bytes) -> str:
        if self._peers.get(peer, [None])[0] != metadata:  # It is new, or has restarted.
            self._forget(peer)
            if len(self._peers) >= _MAX_PEERS:
                self._forget(next(iter(self._peers)))
            self._peers[peer] = metadata, self._agent.add_remote_agent(metadata)
        self._peers.move_to_end(peer)
        return self._peers[peer][1]

    def _forget(self, peer: Any) -> None:
        if peer in self._peers:
            with suppress(Exception):
                self._agent.remove_remote_agent(self._peers.pop(peer)[1])


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no base of their own.
        raise ConnectionError(f"NIXL failed: {error}") from error
