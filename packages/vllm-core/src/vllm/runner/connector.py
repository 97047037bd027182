"""Cache connectors: what keeps blocks beyond the device, or brings them from elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import torch

from vllm import checks
from vllm.cache.transfer import BlockKey, Transfer, TransferReport
from vllm.config import EngineConfig
from vllm.config.fleet import ConnectorConfig
from vllm.plugins.kinds import CACHE_CONNECTORS
from vllm.runner.cache import GroupTensors
from vllm.runner.feature import RunnerFeature

if TYPE_CHECKING:
    from vllm.runner.runner import Runner

Keys = Future[Collection[BlockKey]]


class CacheConnector(ABC):
    """Each rank has one, for its part of every block. The scheduler decides what moves.

    No method may wait. A future gives the keys with which it succeeded, and any others are a miss.
    One that raises ends the engine. `store` and `load` must come after the device's work so far,
    and their blocks are left alone until their futures are done.
    """

    address: Any = None  # Plain data, for `reply_params`.
    counters: Mapping[str, float] = {}  # Totals since the start, by their names as metrics.

    @classmethod
    def check(cls, config: ConnectorConfig) -> None:
        """Refuse settings that can't work, before anything loads."""
        return None

    @classmethod
    def is_shared(cls, config: ConnectorConfig) -> bool:
        """Whether blocks outlive the engine or leave it. If so, the weights are hashed at start."""
        return True

    @classmethod
    def read_params(cls, params: Mapping[str, Any]) -> dict[str, Any]:
        """Check a request's `kv_transfer_params`, and return what is of use as plain data.

        With `do_remote_prefill`, that goes to `fetch`. With `do_remote_decode`, the request's last
        output waits until its blocks are stored, and has `reply_params`.
        """
        checks.refuse("kv_transfer_params", params, "unset, as this server exchanges no cache")

    @classmethod
    def reply_params(cls, addresses: Sequence[Any]) -> dict[str, Any] | None:
        """What another engine needs to fetch from this one, given each rank's `address`."""
        return None

    @abstractmethod
    def __init__(
        self, config: EngineConfig, rank: int, device: torch.device, block_bytes: Sequence[int]
    ) -> None:
        """The cache has yet to be sized, so this is the time to take any of the device's memory.

        `block_bytes` has the sizes of this rank's blocks, in no order.
        """

    @abstractmethod
    def attach(self, groups: Sequence[GroupTensors]) -> None:
        """The cache is there now. A key's first part is an index in `groups`."""

    @abstractmethod
    def open(self, namespace: bytes | None, erase: bool) -> Keys:
        """Drop all that is held, and give the keys that were kept under `namespace` before.

        That stands for the weights and settings. Under None, nothing may be shared or outlive the
        engine. `erase` is for a reset: what was kept must go too.
        """

    @abstractmethod
    def store(self, keys: list[BlockKey], blocks: list[int], used: list[BlockKey]) -> Keys:
        """Copy from the device. `used` has the sequences' other keys too, earliest block first."""

    @abstractmethod
    def load(self, keys: list[BlockKey], blocks: list[int]) -> Keys:
        """Copy to the device."""

    def fetch(self, keys: list[BlockKey], params: Mapping[str, Any]) -> Keys:
        """Get ready to `load` those of `keys` that a request's `params` lead to."""
        raise NotImplementedError

    @abstractmethod
    def forget(self, keys: list[BlockKey]) -> Keys:
        """These may hold values that aren't finite, even if they are still being stored."""

    @abstractmethod
    def take_dropped(self) -> list[BlockKey]:
        """The keys that it has let go of since the last call."""

    @abstractmethod
    def close(self) -> None:
        """Finish or give up what is under way. This one may wait."""


class Connecting(RunnerFeature):
    """Hands a rank's transfers to its connector. It has no part in a step."""

    def __init__(self, config: EngineConfig, rank: int, device: torch.device) -> None:
        self._config, self._rank, self._device = config, rank, device
        self.connector: CacheConnector | None = None
        self._attached = False
        self._futures: dict[int, Keys] = {}

    def attach(self, runner: "Runner") -> None:
        assert self._config.connector_config is not None
        self._cache = cache = runner.cache
        kind = CACHE_CONNECTORS.load(self._config.connector_config.name)
        sizes = [*cache.block_bytes.values(), cache.slot_bytes]
        self.connector = kind(self._config, self._rank, self._device, list(filter(None, sizes)))

    def transfer(self, transfers: Sequence[Transfer]) -> TransferReport:
        connector, futures = self.connector, self._futures
        assert connector is not None
        if not self._attached:
            width = self._config.parallel_config.tensor_parallel_size
            connector.attach(self._cache.group_tensors(f"{self._rank % width}/{width}"))
            self._attached = True
        for number, method, args in transfers:
            futures[number] = getattr(connector, method)(*args)
        ended = [number for number, future in futures.items() if future.done()]
        done = {number: list(futures.pop(number).result()) for number in ended}
        dropped, counters = connector.take_dropped(), dict(connector.counters)
        return TransferReport(self._rank, done, dropped, connector.address, counters)

    def close(self) -> None:
        if self.connector is not None:
            self.connector.close()


def transfer_on(runner: "Runner", transfers: Sequence[Transfer]) -> TransferReport:
    """One rank's share of `Executor.transfer`."""
    feature = runner.feature(Connecting)
    assert feature is not None
    return feature.transfer(transfers)


def close_connector(runner: "Runner") -> None:
    if (feature := runner.feature(Connecting)) is not None:
        feature.close()
