"""What the engine does between steps for a cache connector, and for cache events."""

import json
import time
from dataclasses import replace
from hashlib import sha256

from vllm.config import EngineConfig, ModelConfig
from vllm.engine.executor import Executor
from vllm.plugins.kinds import CACHE_CONNECTORS, EVENT_PUBLISHERS
from vllm.scheduler.events import CacheCleared, EventPublisher
from vllm.scheduler.scheduler import Scheduler
from vllm.types.messages import EngineOutput
from vllm.version import __version__

_POLL_SECONDS = 0.0005  # While there is nothing to do but wait for a transfer.


class Connections:
    """It outlasts the executor and the scheduler, which a sleep replaces."""

    def __init__(self, config: EngineConfig) -> None:
        self._changed = False
        self._executor: Executor | None = None
        self._publisher: EventPublisher | None = None
        # Outputs that another engine will act on, each with the stores that it waits for.
        self._withheld: list[tuple[set[int], EngineOutput]] = []
        if events := config.events_config:
            self._publisher = EVENT_PUBLISHERS.load(events.publisher)(config)

    def attach(self, config: EngineConfig, executor: Executor, scheduler: Scheduler) -> None:
        self._executor, self._scheduler = executor, scheduler
        self._namespace = None
        if self._publisher is not None:
            scheduler.record_events()
        if connector := config.connector_config:
            self._kind = CACHE_CONNECTORS.load(connector.name)
            if self._kind.is_shared(connector) and not self._changed:
                self._namespace = cache_namespace(config)
            scheduler.connect(config.parallel_config.world_size).open(self._namespace)
            self._settle("open")

    def detach(self) -> None:
        """The device's cache is about to go."""
        self._settle("store")
        self._executor = None
        if self._publisher is not None:
            self._publisher.publish([CacheCleared()])

    def has_work(self) -> bool:
        transfers = self._scheduler.transfers
        return transfers is not None and transfers.is_busy()

    def after_step(self, outputs: list[EngineOutput], idle: bool) -> list[EngineOutput]:
        if (transfers := self._scheduler.transfers) is not None and transfers.is_busy():
            progress = self._exchange()
            if self._scheduler.exported or self._withheld:
                outputs = self._withhold(outputs, transfers.unfinished("store"))
            if idle and not (progress or outputs):
                time.sleep(_POLL_SECONDS)
        elif self._scheduler.exported:
            outputs = self._withhold(outputs, set())
        self._publish()
        return outputs

    def reset(self) -> None:
        """The device's prefix cache has been reset."""
        if (transfers := self._scheduler.transfers) is not None and self._executor is not None:
            transfers.open(self._namespace, erase=True)
            self._settle("open")
        self._publish()

    def weights_changed(self) -> None:
        """They are no longer the checkpoint's, so from now on blocks are this engine's alone."""
        self._changed, self._namespace = True, None
        self.reset()

    def close(self) -> None:
        if self._publisher is not None:
            self._publisher.publish([CacheCleared()])
            self._publisher.close()
        self._publisher = self._executor = None

    def _exchange(self) -> bool:
        """Whether any transfer has got on."""
        transfers = self._scheduler.transfers
        assert transfers is not None and self._executor is not None
        reports = self._executor.transfer(transfers.plan())
        for report in reports:
            transfers.commit(report)
        return any(report.done for report in reports)

    def _settle(self, method: str) -> None:
        while (transfers := self._scheduler.transfers) is not None:
            self._exchange()
            if not transfers.unfinished(method):
                return
            time.sleep(_POLL_SECONDS)

    def _withhold(self, outputs: list[EngineOutput], stores: set[int]) -> list[EngineOutput]:
        exported, self._scheduler.exported = self._scheduler.exported, []
        for output in exported:
            if output.first is not None and self._scheduler.transfers is not None:
                params = self._kind.reply_params(self._scheduler.transfers.addresses)
                output.first = replace(output.first, kv_transfer_params=params)
        last = {id(output): output for output in exported if output.finish_reason}
        self._withheld += ((stores, output) for output in last.values())
        outputs = [output for output in outputs if id(output) not in last]
        outputs += (output for awaited, output in self._withheld if not awaited & stores)
        self._withheld = [pair for pair in self._withheld if pair[0] & stores]
        return outputs

    def _publish(self) -> None:
        recorder = self._scheduler.events
        if self._publisher is not None and recorder is not None and (events := recorder.take()):
            self._publisher.publish(events)


def cache_namespace(config: EngineConfig) -> bytes:
    """A hash of all that a block's contents depend on, but for what its own hash covers."""
    cache = config.cache_config
    draft = config.speculative_config and config.speculative_config.model_config
    parts = [
        __version__,
        *(_describe(model) for model in (config.model_config, draft) if model),
        [cache.block_size, cache.kv_cache_dtype],
        config.image_config.mm_processor_kwargs,
    ]
    return sha256(json.dumps(parts, sort_keys=True, default=str).encode()).digest()


def _describe(model: ModelConfig) -> list[object]:
    from vllm.weights.digest import weights_digest  # It imports torch.

    def placeless(values: dict[str, object]) -> dict[str, object]:
        return {key: x for key, x in values.items() if key != "_name_or_path"}

    settings = json.loads(model.hf_config.to_json_string(use_diff=False), object_hook=placeless)
    weights = weights_digest(model).hex()
    length = model.max_model_len  # Some RoPE scalings depend on it.
    return [weights, settings, model.architecture, model.dtype, model.quantization, length]
