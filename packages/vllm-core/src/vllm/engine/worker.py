"""What `collective_rpc` reaches on each rank."""

import os
import pkgutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import EngineAsleepError
from vllm.layers.model import CausalLM
from vllm.plugins.kinds import WEIGHT_LOADERS
from vllm.weights.named import NamedTensors

T = TypeVar("T")

_WITH_UPSTREAMS_NAMES = "vllm.compat.workers:UpstreamWorker"


class Worker:
    """The class that `worker_extension_cls` names adds its methods to these."""

    def __init__(
        self,
        *,
        vllm_config: EngineConfig,
        model: CausalLM,
        device: torch.device,
        rank: int,
        local_rank: int,
    ) -> None:
        self.vllm_config, self.model, self.device = vllm_config, model, device
        self.rank, self.local_rank = rank, local_rank

    def apply_model(self, function: Callable[[CausalLM], T]) -> T:
        if self.model.reloader.asleep:
            raise EngineAsleepError
        return function(self.model)

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """Whole tensors, of which this rank keeps its part."""
        return self.model.load_weights(weights)

    def reload_weights(self, weights_path: str | os.PathLike[str] | None = None) -> None:
        """From the model's files, or from another checkpoint of the same shapes and format."""
        source = self.vllm_config.model_config
        if weights_path is not None:
            path = (
                os.fspath(weights_path) if isinstance(weights_path, os.PathLike) else weights_path
            )
            kind = "auto" if source.load_format == "dummy" else source.load_format
            path = os.path.expanduser(checks.text("weights_path", path))
            source = replace(source, model=path, revision=None, load_format=kind)
        self.model.reloader.reload(WEIGHT_LOADERS.load(source.load_format)(source))
        self.model.reloader.ledger.from_files = weights_path is None


def worker_class(config: EngineConfig) -> type[Worker]:
    plain = pkgutil.resolve_name(_WITH_UPSTREAMS_NAMES)
    if (name := config.parallel_config.worker_extension_cls) is None:
        return plain
    try:
        extension: Any = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        checks.reject("worker_extension_cls", f"{name!r} can't be imported: {error}")
    if not isinstance(extension, type):
        checks.refuse("worker_extension_cls", name, "the name of a class")
    return type(extension.__name__, (extension, plain), {"__init__": plain.__init__})
