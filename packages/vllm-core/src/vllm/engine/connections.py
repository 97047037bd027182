"""What the engine does between steps for a cache connector, and for cache events."""

import json
import time
from dataclasses import replace
from hashlib import sha256

from vllm import checks
from vllm.config import EngineConfig, ModelConfig
from vllm.engine.executor import Executor
from vllm.plugins.kinds import CACHE_CONNECTORS, EVENT_PUBLISHERS
from vllm.scheduler.events import CacheCleared, EventPublisher
from vllm.scheduler.scheduler import Scheduler
from vllm.scheduler.transfers import TransferPlanner
from vllm.types.messages import EngineOutput
from vllm.version import __version__

_POLL_SECONDS = 0.0005  # While there is nothing to do but wait for a transfer.


class Connections:
    """It outlasts the executor and the scheduler, which a sleep may replace."""

    def __init__(self) -> None:
        self._executor: Executor | None = None
        self._transfers: TransferPlanner | None = None
        self._publisher: EventPublisher | None = None
        self._namespace: bytes | None = None
        self._updated = False  # Whether the weights were ever other than the checkpoint's.
        self._owes_reset = False
        # Outputs that another engine will act on, each with the stores that it waits for.
        self._withheld: list[tuple[set[int], EngineOutput]] = []

    def attach(self, config: EngineConfig, executor: Executor, scheduler: Scheduler) -> None:
        """If this fails, it closes the executor."""
        self._executor, self._scheduler = executor, scheduler
        try:
            if events := config.events_config:
                self._publisher = self._publisher or EVENT_PUBLISHERS.load(events.publisher)(config)
                scheduler.record_events()
            if connector := config.connector_config:
                if executor.lockstep:
                    checks.reject("kv_transfer_config", "and offloading can't run in lockstep.")
                self._kind = CACHE_CONNECTORS.load(connector.name)
                shared = self._kind.is_shared(connector) and not self._updated
                self._namespace = cache_namespace(config) if shared else None
                self._transfers = scheduler.connect(config.parallel_config.world_size)
                self._open(erase=self._owes_reset)
        except BaseException:
            self.close()
            executor.close()
            raise

    def detach(self) -> None:
        """The executor is about to be closed."""
        self._executor = self._transfers = None
        if self._publisher is not None:
            self._publisher.publish([CacheCleared()])

    def close(self) -> None:
        self.detach()
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()

    def has_work(self) -> bool:
        return bool(self._withheld) or (self._transfers is not None and self._transfers.is_busy())

    def after_step(self, outputs: list[EngineOutput], idle: bool) -> list[EngineOutput]:
        waiting = self.has_work() and not self._exchange()
        outputs = self._withhold(outputs)
        self._publish()
        if idle and waiting and not outputs:
            time.sleep(_POLL_SECONDS)
        return outputs

    def drain(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Wait until no transfer uses the device's cache."""
        self._finish("store", "load")
        return self._withhold(outputs)

    def reset(self) -> None:
        """The device's prefix cache has been reset."""
        self._open(erase=True)
        self._publish()

    def after_control(self, weights_changed: bool) -> None:
        """Blocks of other weights than the checkpoint's are this engine's alone."""
        if weights_changed:
            self._updated, self._namespace = True, None
            self._open(erase=False)
        self._publish()

    def _open(self, erase: bool) -> None:
        self._owes_reset |= erase
        if self._transfers is not None:
            self._transfers.open(self._namespace, erase)
            self._finish("open")
            self._owes_reset = False

    def _exchange(self) -> bool:
        """Whether any transfer has got on."""
        if self._transfers is None or self._executor is None:
            return False
        reports = self._executor.transfer(self._transfers.plan())
        for report in reports:
            self._transfers.commit(report)
        return any(report.done for report in reports)

    def _finish(self, *methods: str) -> None:
        self._exchange()
        while self._transfers is not None and self._transfers.unfinished(*methods):
            time.sleep(_POLL_SECONDS)
            self._exchange()

    def _withhold(self, outputs: list[EngineOutput]) -> list[EngineOutput]:
        """Returns those that may go, of these and of earlier ones."""
        if self._transfers is None or not (self._scheduler.exported or self._withheld):
            return outputs
        exported, self._scheduler.exported = self._scheduler.exported, []
        params = self._kind.reply_params(self._transfers.addresses)
        for output in exported:
            output.first = output.first and replace(output.first, kv_transfer_params=params)
        stores = self._transfers.unfinished("store")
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
        config.media_config.mm_processor_kwargs,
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
