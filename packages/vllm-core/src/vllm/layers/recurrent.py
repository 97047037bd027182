"""Layers that keep a state of fixed size for each sequence."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.layers.linear import activation_name
from vllm.ops.state import ConvolutionOp, ScanOp, ScanWeights
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class StateSpec(NamedTuple):
    """What one layer keeps for one sequence."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Recurrent(Layer):
    """Sets `spec` in `bind`, and moves through `state` as `batch.states` says."""

    # Whether a step with it may be captured and replayed, as a CUDA graph is. Its `forward` must
    # then read only the shape and the tensors of `batch.states`, and never wait for the device.
    capturable: ClassVar[bool] = False
    spec: StateSpec
    state: Tensor  # [slots, *spec.shape], set by the runner. A new slot may hold anything.
    channel_shard: Shard | None = None  # Once it is set, `channels` counts one rank's.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "forward" in vars(cls) and "capturable" not in vars(cls):
            cls.capturable = False  # What its base said was about another `forward`.

    def split_features(self, split: Split) -> None:
        self.channel_shard = split.shard()
        self.channels = self.channel_shard.local_size


class Convolution(Recurrent):
    """Mixes each channel with its last `width - 1` values. Stored as a depthwise `nn.Conv1d`.

    If it is `parallel`, ranks shard the channels, in the `parts` of the layer that makes them.
    """

    featurewise: ClassVar[tuple[int, ...]] = (0,)
    capturable = True  # If its op is.

    def __init__(
        self,
        channels: int,
        width: int,
        bias: bool = False,
        activation: str | None = None,
        *,
        parallel: bool = False,
        parts: Sequence[Part] = (),
    ) -> None:
        super().__init__()
        self.parallel, self._parts = parallel, Part.covering(parts, channels)
        self.channels, self.width, self.has_bias = channels, width, bias
        self.activation = None if activation is None else activation_name(activation)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        if not self._parts:
            return super().shard(group, config)
        split = Split(self._parts, group)
        self.split_features(split)
        return Sharding(inputs={0: split.shard()}, output=split.shard())

    def bind(self, context: BuildContext, name: str) -> None:
        self.spec = StateSpec((self.width - 1, self.channels), context.dtype)
        self.op = context.ops.bind(
            ConvolutionOp(self.channels, self.width, self.activation, context.dtype)
        )
        self.weight = context.allocate((self.width, self.channels))
        self.bias = context.allocate((self.channels,)) if self.has_bias else None
        self.expect(context, name)

    def expect(self, context: BuildContext, name: str) -> None:
        """Say where the checkpoint keeps `weight` and `bias`."""
        context.expect(f"{name}.weight", self.weight.t()[:, None], shard=self.channel_shard)
        if self.bias is not None:
            context.expect(f"{name}.bias", self.bias, shard=self.channel_shard)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        assert batch.states is not None
        return self.op(x, self.weight, self.bias, self.state, batch.states)


class SelectiveScan(Recurrent):
    """See `ScanOp`. It takes its parent's `A_log`, `D` and `dt_proj.bias`, as Mamba stores them."""

    featurewise = 0, 1, 4
    capturable = True  # If its op is.

    def __init__(self, channels: int, size: int, *, parallel: bool = False) -> None:
        super().__init__()
        self.channels, self.size, self.parallel = channels, size, parallel

    def bind(self, context: BuildContext, name: str) -> None:
        self.spec = StateSpec((self.channels, self.size), torch.float32)
        self.op = context.ops.bind(ScanOp(self.channels, self.size, context.dtype))
        parent, vector = name[: name.rfind(".") + 1], (self.channels,)

        def expect(source: str, shape: tuple[int, ...], **options: Any) -> Tensor:
            room = context.allocate(shape, torch.float32)
            return context.expect(parent + source, room, shard=self.channel_shard, **options)

        self.weights = ScanWeights(
            expect("A_log", self.spec.shape, adjust=lambda logs: logs.exp_().neg_()),
            expect("D", vector),
            expect("dt_proj.bias", vector),
        )

    def forward(
        self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, gate: Tensor, batch: Batch
    ) -> Tensor:
        assert batch.states is not None
        return self.op(x, dt, B, C, gate, self.weights, self.state, batch.states)
