"""The adapters that an engine has read."""

import threading
from collections import OrderedDict
from pathlib import Path
from typing import NamedTuple
from weakref import WeakValueDictionary

from vllm.config import EngineConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.peft import find_files, read_adapter
from vllm.types.adapters import Adapter, AdapterTargets
from vllm.types.messages import AdapterSource

_Key = tuple[int, str]  # An id and a path.


class _Cached(NamedTuple):
    adapter: Adapter
    stamp: object  # Changes when its files do.


class AdapterStore:
    """Keeps the latest `max_cpu_loras`, and any that a request holds. Safe in any thread."""

    def __init__(self, config: EngineConfig, targets: AdapterTargets) -> None:
        assert config.lora_config is not None
        self._config, self._targets = config, targets
        self._capacity = config.lora_config.max_cpu_loras
        self._cached: OrderedDict[_Key, _Cached] = OrderedDict()  # Least recently used first.
        self._held: WeakValueDictionary[_Key, Adapter] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._reading = threading.Lock()  # Requests that arrive together share one read.

    def get(self, source: AdapterSource) -> Adapter:
        """Blocks while it is read. Raises `VLLMValidationError` if it can't be used."""
        key = source.id, source.path
        if not source.reload and (adapter := self._find(key)):
            return adapter
        try:
            files = find_files(source.path, self._config)
            stamp = [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files)]
            with self._reading:
                if (cached := self._cached.get(key)) is None or cached.stamp != stamp:
                    adapter = read_adapter(source.name, files, self._targets, self._config)
                    cached = _Cached(adapter, stamp)
                with self._lock:
                    return self._cache(key, cached)
        except (ValueError, OSError) as error:
            cause = str(error)
            if Path(source.path).is_absolute():  # A server's client must not learn its folders.
                cause = cause.replace(f"{source.path}/", "").replace(source.path, source.name)
            message = f"The adapter {source.name!r:.200} can't be used. {cause}"
            raise VLLMValidationError(message, parameter="lora_request") from error

    def remove(self, adapter_id: int) -> bool:
        """Requests that have it go on with it."""
        with self._lock:
            keys = [key for key in self._held if key[0] == adapter_id]
            for key in keys:
                self._held.pop(key, None)
                self._cached.pop(key, None)
        return bool(keys)

    def ids(self) -> set[int]:
        with self._lock:
            return {adapter_id for adapter_id, _ in self._cached}

    def _find(self, key: _Key) -> Adapter | None:
        with self._lock:
            adapter = self._held.get(key)
            return adapter and self._cache(key, self._cached.get(key) or _Cached(adapter, None))

    def _cache(self, key: _Key, cached: _Cached) -> Adapter:
        self._cached[key], self._held[key] = cached, cached.adapter
        self._cached.move_to_end(key)
        if len(self._cached) > self._capacity:
            self._cached.popitem(last=False)
        return cached.adapter
