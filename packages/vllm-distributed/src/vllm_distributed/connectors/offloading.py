"""`OffloadingConnector`: keeps blocks in host memory, and perhaps on disk."""

import os
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Any

import torch

from vllm.api import BlockKey, CacheConnector, ConnectorConfig, EngineConfig, GroupTensors, checks
from vllm_distributed.connectors.copier import Copier, steps_so_far
from vllm_distributed.connectors.disk import DiskCache
from vllm_distributed.connectors.host import Entry, HostCache, page_bytes

Keys = Future[Collection[BlockKey]]

_DEFAULT_BYTES = 4 * 2**30  # For each rank.
_LOAD_THREADS = 4  # So that a load from disk holds up none from memory.
_READ_THREADS = 8
_READ_BLOCKS = 64  # At a time.
_COUNTERS = [f"kv_offload_{way}_{what}" for way in ("load", "store") for what in ("bytes", "time")]


class OffloadingConnector(CacheConnector):
    """Threads do all the work. The disk is written behind host memory, and read through it."""

    @classmethod
    def check(cls, config: ConnectorConfig) -> None:
        if config.peers:
            checks.refuse("kv_transfer_peers", config.peers, "unset without NixlConnector")

    @classmethod
    def is_shared(cls, config: ConnectorConfig) -> bool:
        return config.disk_path is not None

    def __init__(
        self, config: EngineConfig, rank: int, device: torch.device, block_bytes: Sequence[int]
    ) -> None:
        assert config.connector_config is not None
        self.settings, parallel = config.connector_config, config.parallel_config
        self.rank, self.index = rank, (parallel.replica or 0) * parallel.world_size + rank
        self.counters = dict.fromkeys(_COUNTERS, 0.0)
        if device.type != "cpu" and device.index is None:
            device = torch.device(device.type, torch.accelerator.current_device_index())
        self._device, self._page = device, page_bytes(block_bytes)
        largest = -(-max(block_bytes) // self._page) * self._page
        self._capacity = _DEFAULT_BYTES
        if self.settings.host_bytes:
            self._capacity = self.settings.host_bytes // parallel.world_size
        if self._capacity < 2 * largest:
            expected = f"at least {2 * largest * parallel.world_size / 2**30:.2g} GiB, two blocks"
            checks.refuse("kv_offloading_size", (self.settings.host_bytes or 0) / 2**30, expected)
        if self._capacity > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
            expected = f"GiB that fit in this machine's {memory / 2**30:.0f}"
            checks.refuse("kv_offloading_size", self._capacity / 2**30, expected)
        self._disk = None
        if path := self.settings.disk_path:
            limit = self.settings.disk_bytes // parallel.world_size
            self._disk = DiskCache(path, self.index, limit)
        self._out, self._in = Copier(device, largest, lanes=1), Copier(device, largest, lanes=2)
        self._storer = ThreadPoolExecutor(1, "vllm-store")
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "vllm-load")
        self._writer = ThreadPoolExecutor(1, "vllm-write")
        self._readers = ThreadPoolExecutor(_READ_THREADS, "vllm-read")
        self._counting = threading.Lock()
        self._namespace: bytes | None = None  # It covers what this rank keeps of a block too.

    def attach(self, groups: Sequence[GroupTensors]) -> None:
        self._groups = [group.tensors for group in groups]
        self._layout = repr([group.pieces for group in groups]).encode()
        self.sizes = [sum(size for _, size in group.pieces) for group in groups]
        self.host = HostCache(self._capacity, self._page, self._device)

    def open(self, namespace: bytes | None, erase: bool) -> Keys:
        self.host.clear()
        self._namespace = namespace = namespace and sha256(namespace + self._layout).digest()

        def kept(disk: DiskCache, namespace: bytes) -> list[BlockKey]:
            if not erase:
                return disk.keys(namespace)
            disk.remove(namespace, disk.keys(namespace))
            return []

        return self._on_disk(kept, namespace)

    def store(self, keys: list[BlockKey], blocks: list[int], used: list[BlockKey]) -> Keys:
        after, generation, namespace = self._now()

        def store() -> list[BlockKey]:
            entries = {each.key: each for each in self.host.acquire(used, generation)}
            pairs = []
            for key, block in zip(keys, blocks, strict=True):
                if key not in entries:
                    if (entry := self.host.reserve(key, self.sizes[key[0]], generation)) is None:
                        break
                    entries[key] = entry
                    pairs.append((entry, block))
            self._copy("store", pairs, after)
            self.host.publish(entry for entry, _ in pairs)
            self.host.release([entries[key] for key in used if key in entries])
            self._on_disk(partial(self._write, used, generation), namespace)
            return [key for key in keys if key in entries]

        return self._storer.submit(store)

    def load(self, keys: list[BlockKey], blocks: list[int]) -> Keys:
        (after, generation, namespace), places = self._now(), dict(zip(keys, blocks, strict=True))

        def read(key: BlockKey) -> Entry | None:
            assert self._disk is not None and namespace is not None
            if (entry := self.host.reserve(key, size := self.sizes[key[0]], generation)) is None:
                return None
            if self._disk.read(namespace, key, self.host.buffers(entry, size)):
                self.host.publish([entry])
                return entry
            self.host.release([entry])
            return None

        def to_device(entries: list[Entry]) -> list[BlockKey]:
            self._copy("load", [(entry, places[entry.key]) for entry in entries], after)
            self.host.release(entries)
            return [entry.key for entry in entries]

        def load() -> set[BlockKey]:
            loaded = set(to_device(self.host.acquire(keys, generation)))
            rest = [key for key in keys if key not in loaded] if self._disk and namespace else []
            # Few enough that all loads together find room in host memory.
            count = self._capacity // (2 * _LOAD_THREADS * max(self.sizes))
            for start in range(0, len(rest), count := max(1, min(count, _READ_BLOCKS))):
                entries = self._readers.map(read, rest[start : start + count])
                loaded.update(to_device(list(filter(None, entries))))
            return loaded

        return self._loaders.submit(load)

    def forget(self, keys: list[BlockKey]) -> Keys:
        namespace = self._namespace

        def forget() -> list[BlockKey]:
            self.host.drop(keys)
            self._on_disk(lambda disk, namespace: disk.remove(namespace, keys), namespace)
            return []

        return self._storer.submit(forget)

    def take_dropped(self) -> list[BlockKey]:
        disk, namespace, keys = self._disk, self._namespace, []
        for evicted in self.host.evicted, disk.evicted if disk else None:
            while evicted:
                keys.append(evicted.popleft())
        if disk and namespace:
            keys = [key for key in keys if not disk.has(namespace, key)]
        return [key for key in keys if key not in self.host]

    def close(self) -> None:
        for threads in self._storer, self._loaders, self._readers, self._writer:
            threads.shutdown()
        if self._disk is not None:
            self._disk.close()
        if hasattr(self, "host"):
            self.host.close()

    def count(self, **amounts: float) -> None:
        with self._counting:
            totals = {name: self.counters.get(name, 0) + x for name, x in amounts.items()}
            self.counters = {**self.counters, **totals}

    def _now(self) -> tuple[Any, int, bytes | None]:
        """What a transfer must remember of the time that it was asked for."""
        return steps_so_far(self._device), self.host.generation, self._namespace

    def _copy(self, way: str, pairs: list[tuple[Entry, int]], after: Any) -> None:
        copier, began = self._in if way == "load" else self._out, time.perf_counter()
        copier.copy(self._groups, self.host, pairs, after=after, to_device=way == "load")
        size = sum(self.sizes[entry.key[0]] for entry, _ in pairs)
        seconds = time.perf_counter() - began
        self.count(**{f"kv_offload_{way}_bytes": size, f"kv_offload_{way}_time": seconds})

    def _on_disk(self, job: Callable[[DiskCache, bytes], Any], namespace: bytes | None) -> Keys:
        """After all that the disk has been asked to do so far."""
        if self._disk is not None and namespace is not None:
            with suppress(RuntimeError):  # The interpreter is exiting.
                return self._writer.submit(job, self._disk, namespace)
        nothing: Keys = Future()
        nothing.set_result([])
        return nothing

    def _write(
        self, keys: list[BlockKey], generation: int, disk: DiskCache, namespace: bytes
    ) -> None:
        """A disk that falls behind misses what has left host memory, and holds up nothing."""
        disk.touch(namespace, keys)
        new = [key for key in keys if not disk.has(namespace, key)]
        for key in new:
            for entry in self.host.acquire([key], generation):
                disk.write(namespace, key, self.host.buffers(entry, self.sizes[key[0]]))
                self.host.release([entry])
        if new:
            disk.touch(namespace, keys)
            self.host.release(self.host.acquire(keys, generation))
