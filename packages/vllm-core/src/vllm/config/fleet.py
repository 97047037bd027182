"""Settings for an engine among others: cache connectors, cache events and several machines."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ConnectorConfig:
    name: str  # In the registry of cache connectors.
    role: str = "kv_both"  # Or "kv_producer" or "kv_consumer".
    host_bytes: int | None = None  # For all of one replica's ranks, as is `disk_bytes`.
    disk_path: str | None = None
    disk_bytes: int = 0
    peers: tuple[str, ...] = ()  # Those that a request may have it dial.
    options: dict[str, Any] = field(default_factory=dict)  # The connector's own.


@dataclass(frozen=True, kw_only=True)
class EventsConfig:
    publisher: str = "zmq"
    endpoint: str = "tcp://*:5557"
    replay_endpoint: str | None = None
    topic: str = ""
    buffer_steps: int = 10_000  # Batches kept for replay.
    hwm: int = 100_000  # Batches queued for a slow subscriber.
    max_queue_size: int = 100_000  # Batches queued for the publisher's thread.


@dataclass(frozen=True, kw_only=True)
class NodesConfig:
    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int
