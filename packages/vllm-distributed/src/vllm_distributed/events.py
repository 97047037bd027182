"""Publishes cache events over ZeroMQ, in the format that cache-aware routers read."""

import itertools
import logging
import queue
import threading
import time
from collections import deque
from typing import Any

import msgspec
import zmq

from vllm.api import (
    BlocksRemoved,
    BlocksStored,
    CacheCleared,
    CacheEvent,
    EngineConfig,
    EventPublisher,
    VLLMValidationError,
    checks,
)

logger = logging.getLogger(__name__)

_END_OF_REPLAY = b"", (-1).to_bytes(8, signed=True), b""
_REPLAY_SECONDS = 0.1  # Between looks at that socket.
_LINGER_MS = 200

_Batch = tuple[int, float, list[CacheEvent]]  # Its number and time.


class ZmqPublisher(EventPublisher):
    """A message is a topic, a number and a batch. A gap in the numbers shows what was lost."""

    def __init__(self, config: EngineConfig) -> None:
        settings = config.events_config
        assert settings is not None
        self._replica = config.parallel_config.replica or 0
        self._topic, self._block_size = settings.topic.encode(), config.cache_config.block_size
        self._short = checks.env_flag("VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES", default=True)
        self._numbers = itertools.count()
        self._queue: queue.Queue[_Batch | None] = queue.Queue(settings.max_queue_size)
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=settings.buffer_steps)
        self._context = zmq.Context()
        self._context.setsockopt(zmq.IPV6, "[" in settings.endpoint)
        self._out, self._replay = self._context.socket(zmq.PUB), None
        self._out.sndhwm = min(settings.hwm, 2**31 - 1)
        try:
            endpoint = self._own(settings.endpoint)
            binds = any(mark in endpoint for mark in ("*", "::", "ipc://", "inproc://"))
            (self._out.bind if binds else self._out.connect)(endpoint)
            if settings.replay_endpoint:
                self._replay = self._context.socket(zmq.ROUTER)
                self._replay.sndhwm = min(2 * (settings.buffer_steps + 1), 2**31 - 1)
                self._replay.bind(endpoint := self._own(settings.replay_endpoint))
        except zmq.ZMQError as error:
            self._context.destroy(0)
            message = f"kv_events_config can't use the endpoint {endpoint!r}: {error}."
            raise VLLMValidationError(message, parameter="kv_events_config") from error
        self._thread = threading.Thread(target=self._run, name="vllm-events", daemon=True)
        self._thread.start()

    def publish(self, events: list[CacheEvent]) -> None:
        number = next(self._numbers)
        if not self._queue.full():
            self._queue.put((number, time.time(), events))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        self._context.destroy(_LINGER_MS)

    def _own(self, endpoint: str) -> str:
        """Each replica has the next port."""
        start, _, port = endpoint.rpartition(":")
        if endpoint.startswith("tcp://") and port.isdecimal():
            return f"{start}:{int(port) + self._replica}"
        return f"{endpoint}_dp{self._replica}" if self._replica else endpoint

    def _run(self) -> None:
        while True:
            while self._replay is not None and self._replay.poll(0):
                self._send_again(self._replay, self._replay.recv_multipart())
            try:
                batch = self._queue.get(timeout=None if self._replay is None else _REPLAY_SECONDS)
            except queue.Empty:
                continue
            if batch is None:
                return
            number, moment, events = batch
            payload = msgspec.msgpack.encode([moment, [*map(self._wire, events)], self._replica])
            self._out.send_multipart([self._topic, number.to_bytes(8), payload])
            if self._replay is not None:
                self._sent.append((number, payload))

    def _send_again(self, socket: zmq.Socket, request: list[bytes]) -> None:
        if len(request) == 3:
            client, first = request[0], int.from_bytes(request[2])
            for number, payload in self._sent:
                if number >= first:
                    socket.send_multipart([client, b"", self._topic, number.to_bytes(8), payload])
            socket.send_multipart([client, b"", *_END_OF_REPLAY])

    def _wire(self, event: CacheEvent) -> dict[str, Any]:
        if isinstance(event, CacheCleared):
            return {"type": "AllBlocksCleared"}
        common = {
            "block_hashes": list(map(self._hash, event.hashes)),
            "medium": "CPU" if event.offloaded else "GPU",
            "group_idx": event.group,
        }
        if isinstance(event, BlocksRemoved):
            return {"type": "BlockRemoved", **common}
        stored: dict[str, Any] = {
            "type": "BlockStored",
            **common,
            "parent_block_hash": event.parent and self._hash(event.parent),
            "token_ids": event.tokens,
            "block_size": self._block_size,
            "lora_id": None,
            "lora_name": event.adapter,
        }
        if event.offloaded:
            return stored
        stored["kv_cache_spec_kind"] = "sliding_window" if event.window else "full_attention"
        if event.window:
            stored["kv_cache_spec_sliding_window"] = event.window
        starts = range(event.start, event.start + len(event.tokens), self._block_size)
        if any(extras := [self._extra_keys(event, start) for start in starts]):
            stored["extra_keys"] = extras
        return stored

    def _extra_keys(self, event: BlocksStored, start: int) -> list[Any] | None:
        """What the hash of the block at `start` covers besides its tokens."""
        keys: list[Any] = [event.adapter] if event.adapter else []
        for content_hash, first, end in event.media:
            if first < start + self._block_size and start < max(end, 1):
                keys.append([content_hash.hex(), first - start])
        if event.salt and not start:
            keys.append(event.salt.encode(errors="replace").decode())
        return keys or None

    def _hash(self, block_hash: bytes) -> int | bytes:
        return int.from_bytes(block_hash[-8:]) if self._short else block_hash
