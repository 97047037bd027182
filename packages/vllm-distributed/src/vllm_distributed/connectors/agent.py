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
_IDLE_MICROSECONDS = 100_000  # Unless the network wakes the progress thread sooner.
_MAX_PEERS = 256

Span = tuple[int, int, int]  # An address here, one there, and a length.


class Agent:
    """Safe in any thread. Each of NIXL's errors becomes a `ConnectionError`."""

    def __init__(self, segments: Sequence[Tensor]) -> None:
        import nixl

        self._nixl, self._lock = nixl, threading.Lock()
        # Not `nixl_agent`, whose progress thread never sleeps and so takes a whole core.
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _IDLE_MICROSECONDS
        self._agent = nixl.nixlAgent(uuid.uuid4().hex, config)
        self._agent.createBackend("UCX", {})
        regions = [(each.data_ptr(), each.nbytes, 0, "") for each in segments]
        self._memory = nixl.nixlRegDList(nixl.DRAM_SEG, regions)
        self._agent.registerMem(self._memory, [])
        self.metadata: bytes = self._agent.getLocalMD()
        self._peers: OrderedDict[Any, tuple[bytes, str]] = OrderedDict()  # Metadata and name.
        self._overdue: list[tuple[Any, Callable[[], None]]] = []

    @contextmanager
    def reading(
        self,
        peer: Any,
        metadata: bytes,
        spans: Sequence[Span],
        seconds: float,
        release: Callable[[], None],
    ) -> Iterator[None]:
        """Entered once `spans` have been read.

        `release` is called after it is left, as soon as nothing more can be written to them.
        """
        nixl, handle, state = self._nixl, None, "DONE"
        try:
            if spans:
                with self._lock, _as_connection_error():
                    self._sweep()
                    state = "ERR"
                    lists = ([(span[side], span[2], 0) for span in spans] for side in (0, 1))
                    here, there = (nixl.nixlXferDList(nixl.DRAM_SEG, each) for each in lists)
                    name = self._meet(peer, metadata)
                    handle = self._agent.createXferReq(nixl.NIXL_READ, here, there, name, b"", [])
                    self._agent.postXferReq(handle, b"")
                    state = self._state(handle)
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
            self._agent.deregisterMem(self._memory, [])
        del self._agent

    def _state(self, handle: Any) -> str:
        states = {self._nixl.NIXL_SUCCESS: "DONE", self._nixl.NIXL_IN_PROG: "PROC"}
        try:
            return "DONE" if handle is None else states[self._agent.getXferStatus(handle)]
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
                    self._agent.releaseXferReq(handle)
            release()

    def _meet(self, peer: Any, metadata: bytes) -> str:
        if self._peers.get(peer, [None])[0] != metadata:  # It is new, or has restarted.
            self._forget(peer)
            if len(self._peers) >= _MAX_PEERS:
                self._forget(next(iter(self._peers)))
            self._peers[peer] = metadata, self._agent.loadRemoteMD(metadata)
        self._peers.move_to_end(peer)
        return self._peers[peer][1]

    def _forget(self, peer: Any) -> None:
        if peer in self._peers:
            with suppress(Exception):
                self._agent.invalidateRemoteMD(self._peers.pop(peer)[1])


@contextmanager
def _as_connection_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's have no base of their own.
        raise ConnectionError(f"NIXL failed: {error}") from error
