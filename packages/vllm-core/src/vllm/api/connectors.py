"""For cache connectors, and publishers of cache events."""

from typing import TYPE_CHECKING

from vllm.api._lazy import export

if TYPE_CHECKING:
    from vllm.cache.transfer import BlockKey as BlockKey
    from vllm.cache.transfer import Transfer as Transfer
    from vllm.cache.transfer import TransferReport as TransferReport
    from vllm.config.fleet import ConnectorConfig as ConnectorConfig
    from vllm.config.fleet import EventsConfig as EventsConfig
    from vllm.config.fleet import NodesConfig as NodesConfig
    from vllm.plugins.kinds import EXECUTORS as EXECUTORS
    from vllm.runner.cache import GroupTensors as GroupTensors
    from vllm.runner.connector import CacheConnector as CacheConnector
    from vllm.runner.connector import transfer_on as transfer_on
    from vllm.scheduler.events import BlocksRemoved as BlocksRemoved
    from vllm.scheduler.events import BlocksStored as BlocksStored
    from vllm.scheduler.events import CacheCleared as CacheCleared
    from vllm.scheduler.events import CacheEvent as CacheEvent
    from vllm.scheduler.events import EventPublisher as EventPublisher
else:
    __all__, __getattr__ = export(__name__)
