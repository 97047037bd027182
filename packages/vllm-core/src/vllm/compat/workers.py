"""What worker extensions that were written for upstream expect of `self`."""

import os
import socket
import weakref
from functools import cached_property, partial
from typing import Any

import torch.distributed as dist

from vllm import checks
from vllm.config import ModelConfig, ParallelConfig
from vllm.engine.worker import Worker
from vllm.layers.model import CausalLM
from vllm.plugins.kinds import PLATFORMS
from vllm.weights.named import NamedTensors


class ModelRunner:
    def __init__(self, worker: Worker) -> None:
        self.model, self.device = worker.model, worker.device
        self.vllm_config, self.model_config = worker.vllm_config, worker.vllm_config.model_config
        self._worker = weakref.proxy(worker)  # A cycle would keep the weights past their engine.
        # An extension may replace `compute_logits`, to rule some tokens out.
        model: Any = weakref.proxy(self.model)
        if "compute_logits" not in dir(self.model):
            model.compute_logits = partial(type(self.model).logits, model)
            model.logits = lambda hidden: model.compute_logits(hidden)

    def get_model(self) -> CausalLM:
        return self.model

    def reload_weights(self, *args: Any, **options: Any) -> None:
        UpstreamWorker.reload_weights(self._worker, *args, **options)


class UpstreamWorker(Worker):
    def __init__(self, **parts: Any) -> None:
        super().__init__(**parts)
        # Extensions ask torch.distributed for their rank, even where there is only one.
        parallel = self.parallel_config
        if parallel.worker_extension_cls and parallel.world_size == 1 and not dist.is_initialized():
            backend = PLATFORMS.load(self.vllm_config.device_config.platform).collectives
            os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # Loopback.
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    @cached_property
    def model_runner(self) -> ModelRunner:
        return ModelRunner(self)

    @property
    def worker(self) -> Worker:
        return self

    @property
    def model_config(self) -> ModelConfig:
        return self.vllm_config.model_config

    @property
    def parallel_config(self) -> ParallelConfig:
        return self.vllm_config.parallel_config

    def get_model(self) -> CausalLM:
        return self.model

    def reload_weights(
        self,
        weights_path: str | os.PathLike[str] | None = None,
        weights_iterator: NamedTensors | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        if not is_checkpoint_format:
            checks.unsupported("is_checkpoint_format", "update in a kernel's own layout")
        if weights_iterator is None:
            Worker.reload_weights(self, weights_path)
        else:
            self.model.load_weights(weights_iterator)


def process_weights_after_loading(model: CausalLM, *others: object, **options: object) -> None:
    """The engine would do so before its next step."""
    model.reloader.settle()
