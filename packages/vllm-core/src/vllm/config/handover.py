"""What another process needs to go on from a config that this one resolved."""

import pickle
import sys
from typing import NamedTuple, Self

from vllm.config import EngineConfig
from vllm.plugins import kinds
from vllm.plugins.registry import Registry
from vllm.process.startup import prepare_process


class Handover(NamedTuple):
    path: list[str]
    plugins: dict[tuple[str, str], str]  # What `register` added, as "module:name".
    config: bytes  # It may hold classes that only `path` and the plugins make available.

    @classmethod
    def of(cls, config: EngineConfig) -> Self:
        plugins = {
            (kind, name): x if isinstance(x, str) else f"{x.__module__}:{x.__qualname__}"
            for kind, registry in vars(kinds).items()
            if isinstance(registry, Registry)
            for name, x in registry.from_code().items()
        }
        return cls(sys.path, plugins, pickle.dumps(config))

    def take(self) -> EngineConfig:
        """In the other process."""
        sys.path[:] = [*self.path, *(each for each in sys.path if each not in self.path)]
        prepare_process()
        for (registry, name), target in self.plugins.items():
            getattr(kinds, registry).register(name, target)
        return pickle.loads(self.config)
