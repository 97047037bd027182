"""A runner's weights and cache, which leave the device and come back apart."""

from collections.abc import Callable, Collection

from torch import Tensor

from vllm.layers.attention import Attention
from vllm.layers.cross_attention import CrossAttention
from vllm.layers.recurrent import Recurrent
from vllm.platform import Platform
from vllm.runner.runner import Runner

_DROPPED = "The weights were dropped by sleep(level=2), and may have differed from the files'."


class Sleeper:
    """Small tensors, such as norms' gains and RoPE tables, stay where they are."""

    def __init__(self, runner: Runner, platform: Platform) -> None:
        self._runner, self._platform = runner, platform
        self._reloader = runner.model.reloader
        self._restores: dict[str, list[Callable[[], None]]] = {}  # By tag, while it is asleep.
        self._lacks_graphs = False

    def sleep(self, level: int) -> None:
        runner, reloader, release = self._runner, self._reloader, self._platform.release
        runner.forget()
        self._lacks_graphs = self._platform.drop_graphs()
        if "kv_cache" not in self._restores:
            self._restores["kv_cache"] = [release(self._cache(), False)]
        if "weights" not in self._restores:
            keep = level == 1 or not reloader.can_reload()
            restores = self._restores["weights"] = [release(reloader.matrices(), keep)]
            reloader.asleep = True
            if not keep:
                reloader.forget_matrices(_DROPPED)
            if runner.draft_model:  # No update would bring it back.
                restores.append(release(runner.draft_model.reloader.matrices(), True))

    def wake_up(self, tags: Collection[str]) -> None:
        """After a failure, another call goes on from there."""
        for tag in sorted(self._restores.keys() & tags, reverse=True):
            while restores := self._restores[tag]:
                restores[-1]()
                restores.pop()
            del self._restores[tag]
            self._reloader.asleep = "weights" in self._restores

    def capture(self) -> None:
        """For all ranks at once, when all are awake."""
        if self._lacks_graphs:
            self._runner.capture_again()
            self._lacks_graphs = False

    def _cache(self) -> list[Tensor]:
        models = filter(None, [self._runner.model, self._runner.draft_model])
        layers = [layer for model in models for layer in model.modules()]
        return [x.cache for x in layers if isinstance(x, Attention | CrossAttention)] + [
            x.state for x in layers if isinstance(x, Recurrent)
        ]
