"""Layers that multiply a mixer's result by a gate."""

from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.base import BuildContext, Layer
from vllm.ops.gates import GatedNormOp, SigmoidGateOp
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class SigmoidGate(Layer):
    """`x * sigmoid(gate)`, with a gate for each feature or one for each token.

    If `heads` is given, ranks shard those, in both `x` and `gate`.
    """

    def __init__(self, size: int, *, heads: Part | None = None) -> None:
        super().__init__()
        self.size, self.parallel = size, heads is not None
        self._parts = Part.covering([heads] if heads else [], size)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        own = Split(self._parts, group).shard()
        self.size = own.local_size
        return Sharding(inputs={0: own, 1: own}, output=own)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(SigmoidGateOp(self.size, context.dtype))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.op(x, gate)


class GatedRMSNorm(Layer):
    """See `GatedNormOp`. With `shared_gains`, the checkpoint has one group's gains, for them all.

    If it is `parallel`, ranks shard the features in `parts`, whose units must be whole groups.
    """

    def __init__(
        self,
        size: int,
        eps: float,
        *,
        group_size: int | None = None,
        gate_first: bool = False,
        shared_gains: bool = False,
        parallel: bool = False,
        parts: tuple[Part, ...] = (),
    ) -> None:
        super().__init__()
        self.size, self.eps, self.group_size = size, eps, group_size or size
        self.gate_first, self.shared_gains, self.parallel = gate_first, shared_gains, parallel
        groups = Part(size // self.group_size, self.group_size)
        self._parts = Part.covering(parts or [groups], size)
        self._own: Shard | None = None

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._own = own = Split(self._parts, group).shard()
        self.size = own.local_size
        return Sharding(inputs={0: own, 1: own}, output=own)

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(
            GatedNormOp(self.size, self.group_size, self.eps, self.gate_first, context.dtype)
        )
        size, shard = (self.group_size, None) if self.shared_gains else (self.size, self._own)
        room = context.allocate((size,))
        self.weight = context.expect(f"{name}.weight", room, is_gain=True, shard=shard)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.op(x, gate, self.weight)
