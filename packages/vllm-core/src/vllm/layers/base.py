"""What a layer is, and what it is given while a model is built."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from vllm.config import EngineConfig
from vllm.exceptions import PluginError
from vllm.layers.rope import RopeTables
from vllm.ops.attention import AttentionBackend, AttentionSpec
from vllm.ops.base import OpBinder
from vllm.platform import Platform
from vllm.plugins.kinds import ATTENTION_BACKENDS, QUANTIZATION_METHODS
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split
from vllm.weights.packed import PackedWeights, TargetGroups
from vllm.weights.sliced import Adjusted, sliced
from vllm.weights.slots import Slots

T = TypeVar("T")


class Layer(nn.Module):
    """A module whose constructor only notes sizes. Its tensors and kernels come with `bind`."""

    # Whether tensor parallelism shards it, through `shard`.
    parallel: bool = False
    # If it treats each of its `channels` apart from the others: the places of the tensors among its
    # arguments whose features are those of its result. It then needs only `split_features`.
    featurewise: ClassVar[tuple[int, ...]] = ()
    channels: int

    def outline(self, x: Tensor, *others: Any) -> Any:
        """Before `bind`: something shaped like the result, for following a model's flow."""
        return torch.empty_like(x)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        """Before `bind`: keep only this rank's part. Returns what it then takes and gives."""
        split = feature_split(self.channels, group, config)
        self.split_features(split)
        return Sharding(inputs=dict.fromkeys(self.featurewise, split.shard()), output=split.shard())

    def split_features(self, split: Split) -> None:
        """Before `bind`: keep only this rank's shard of the features."""
        raise NotImplementedError

    def bind(self, context: BuildContext, name: str) -> None:
        """Allocate, declare the checkpoint's tensors, and bind ops. `name` is the module's path."""

    def prepare(self) -> None:
        """Called once the weights are loaded."""

    def refresh(self) -> None:
        """Called after weights were loaded again: update in place what `prepare` derived from them.

        A model can only be loaded again if each class that has a `prepare` has this too.
        """


def feature_split(size: int, group: Group, config: EngineConfig) -> Split:
    """For features that may be cut anywhere. All layers cut an axis of one size alike."""
    quantized = config.model_config.quantization is not None
    return Split((Part.aligned(size, group.size, quantized) or Part(size, 1),), group)


class BuildContext:
    def __init__(
        self, config: EngineConfig, platform: Platform, ops: OpBinder, slots: Slots
    ) -> None:
        model = config.model_config
        self.config = config
        self.dtype = model.dtype
        self.platform = platform
        self.ops = ops
        self.slots = slots
        self.quantization = (
            QUANTIZATION_METHODS.load(model.quantization)(model) if model.quantization else None
        )
        self.backends: dict[AttentionSpec, AttentionBackend] = {}
        self.rope_tables = RopeTables(model.max_model_len)
        self.packed_weights: list[PackedWeights] = []
        self.weight_bytes = 0
        self.free_bytes = platform.free_memory()
        self._shared: dict[Hashable, Any] = {}

    def fits(self) -> bool:
        return self.free_bytes is None or self.weight_bytes <= self.free_bytes

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        """Room for weights. Past the device's memory it only counts, to report the whole need."""
        dtype = dtype or self.dtype
        self.weight_bytes += math.prod(shape) * dtype.itemsize
        device = self.platform.device if self.fits() else "meta"
        return torch.empty(shape, dtype=dtype, device=device)

    def expect(
        self,
        name: str,
        target: Tensor,
        is_gain: bool = False,
        shard: Shard | None = None,
        adjust: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """Have the checkpoint's tensor `name` copied into `target`, which is returned.

        With a `shard`, only that much of its first axis is. `adjust` then changes it in place.
        """
        self.slots.add(name, sliced(Adjusted(target, adjust) if adjust else target, shard), is_gain)
        return target

    def expect_packed(
        self,
        forms: Mapping[str, tuple[tuple[int, ...], torch.dtype]],
        find_targets: Callable[[dict[str, Tensor]], TargetGroups],
    ) -> PackedWeights:
        """Allocate tensors that a kernel may repack. `find_targets` says how they are filled."""
        tensors = {kind: self.allocate(*form) for kind, form in forms.items()}
        self.packed_weights.append(packed := PackedWeights(tensors, find_targets))
        for name, target in packed.targets.items():
            self.slots.add(name, target)
        return packed

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """One value for all of the model's layers that ask with `key`."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def attention_backend(self, spec: AttentionSpec) -> AttentionBackend:
        if spec not in self.backends:
            self.backends[spec] = self._choose_backend(spec)
        return self.backends[spec]

    def _choose_backend(self, spec: AttentionSpec) -> AttentionBackend:
        asked = self.config.device_config.attention_backend
        refusals: dict[str, str] = {}
        asked = spec.reference if asked == "reference" else asked
        for name in [asked] if asked else [*self.platform.attention_backends, spec.reference]:
            backend = ATTENTION_BACKENDS.load(name)
            if lacking := [option for option in spec.options() if option not in backend.options]:
                refusals[name] = f"it lacks {', '.join(lacking)}"
            elif reason := backend.refusal(spec, self.platform):
                refusals[name] = reason
            else:
                self.ops.record("Attention", name, refusals)
                return backend(spec, self.platform)
        argument = "kv_cache_dtype" if "cache_dtype" in lacking else "attention_backend"
        raise PluginError(
            f"The attention backend {name!r} can't serve this model: {refusals[name]}. "
            f"Leave {argument} unset."
        )
