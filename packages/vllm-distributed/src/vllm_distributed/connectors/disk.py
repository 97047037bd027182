"""Blocks as files, which outlive the engine."""

import logging
import os
import re
import threading
import uuid
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import BinaryIO

from vllm.api import BlockKey, VLLMValidationError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"([0-9a-f]{32})-(\d+)-([0-9a-f]{64})(\.[0-9a-f]{32})?")  # Then, if unfinished.
_CHECKSUM_BYTES = 4
_ALLOCATION_BYTES = 4096  # A file counts for a multiple of this.


class DiskCache:
    """A file's name has its namespace and key. A checksum of that name and the block ends it.

    All namespaces' files count toward the limit, and go in LRU order. One thread writes.
    """

    def __init__(self, root: str, rank: int, limit: int) -> None:
        self.path = os.path.join(root, f"kv-{os.getuid()}-{rank}")
        self.evicted: deque[BlockKey] = deque()
        self._folder = _open_private(self.path)
        self._limit, self._used, self._writable = limit, 0, True
        self._lock = threading.Lock()
        self._sizes: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        found = []
        with os.scandir(self._folder) as files:
            for file in files:
                with suppress(OSError):
                    if _NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        found.append((file.stat().st_mtime_ns, file.name, file.stat().st_size))
        for _, name, size in sorted(found):
            self._add(name, size)
        self._make_room(0)

    def has(self, namespace: bytes, key: BlockKey) -> bool:
        return _name(namespace, key) in self._sizes

    def keys(self, namespace: bytes) -> list[BlockKey]:
        with self._lock:
            parts = filter(None, map(_NAME.fullmatch, self._sizes))
            own = (each for each in parts if each[1] == namespace[:16].hex() and not each[4])
            return [(int(each[2]), bytes.fromhex(each[3])) for each in own]

    def read(self, namespace: bytes, key: BlockKey, buffers: Sequence[memoryview]) -> bool:
        """A file that is cut off, damaged or another's is removed."""
        if (name := _name(namespace, key)) not in self._sizes:
            return False
        with suppress(OSError), self._open(name, "rb") as file:
            whole = all(file.readinto(each) == len(each) for each in buffers)  # type: ignore[attr-defined]
            if whole and file.read(_CHECKSUM_BYTES + 1) == _checksum(namespace, name, buffers):
                return True
        self._remove(name)
        return False

    def write(self, namespace: bytes, key: BlockKey, buffers: Sequence[memoryview]) -> None:
        name, size = _name(namespace, key), sum(map(len, buffers)) + _CHECKSUM_BYTES
        if not self._writable or name in self._sizes or _on_disk(size) > self._limit:
            return
        self._make_room(_on_disk(size))
        unfinished = f"{name}.{uuid.uuid4().hex}"
        try:
            with self._open(unfinished, "xb") as file:
                file.writelines([*buffers, _checksum(namespace, name, buffers)])
            os.rename(unfinished, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)
        except OSError as error:
            logger.warning("No more KV cache will be written to %s: %s", self.path, error)
            self._writable = False
            self._remove(unfinished)
        else:
            self._add(name, size)

    def touch(self, namespace: bytes, keys: Sequence[BlockKey]) -> None:
        """The first of them will be the last to be evicted."""
        for name in (_name(namespace, key) for key in reversed(keys)):
            with suppress(KeyError, OSError):
                with self._lock:
                    self._sizes.move_to_end(name)
                os.utime(name, dir_fd=self._folder)

    def remove(self, namespace: bytes, keys: Iterable[BlockKey]) -> None:
        for key in keys:
            self._remove(_name(namespace, key))

    def close(self) -> None:
        os.close(self._folder)

    def _open(self, name: str, mode: str) -> BinaryIO:
        def opener(name: str, flags: int) -> int:
            return os.open(name, flags | os.O_NOFOLLOW, 0o600, dir_fd=self._folder)

        return open(name, mode, opener=opener)  # type: ignore[return-value]

    def _add(self, name: str, size: int) -> None:
        with self._lock:
            self._sizes[name] = _on_disk(size)
            self._used += _on_disk(size)

    def _make_room(self, size: int) -> None:
        while self._used + size > self._limit:
            with self._lock:
                oldest = next(iter(self._sizes), "")
            self._remove(oldest)
            if parts := _NAME.fullmatch(oldest):
                self.evicted.append((int(parts[2]), bytes.fromhex(parts[3])))

    def _remove(self, name: str) -> None:
        with self._lock:
            self._used -= self._sizes.pop(name, 0)
        with suppress(OSError):
            os.unlink(name, dir_fd=self._folder)


def _name(namespace: bytes, key: BlockKey) -> str:
    return f"{namespace[:16].hex()}-{key[0]}-{key[1].hex()}"


def _on_disk(size: int) -> int:
    return -(-size // _ALLOCATION_BYTES) * _ALLOCATION_BYTES


def _checksum(namespace: bytes, name: str, buffers: Sequence[memoryview]) -> bytes:
    value = zlib.crc32(namespace + name.encode())
    for buffer in buffers:
        value = zlib.crc32(buffer, value)
    return value.to_bytes(_CHECKSUM_BYTES)


def _open_private(path: str) -> int:
    """Blocks give away their prompts, and decide answers. So only this user may enter."""
    try:
        os.makedirs(path, 0o700, exist_ok=True)
        folder = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(folder).st_uid != os.getuid():
                raise PermissionError("it belongs to another user")
            os.fchmod(folder, 0o700)
        except OSError:
            os.close(folder)
            raise
    except OSError as error:
        raise VLLMValidationError(
            f"kv_offloading_disk_path needs a private folder at {path}, which can't be a link: "
            f"{error}. Choose another path.",
            parameter="kv_offloading_disk_path",
        ) from error
    return folder
