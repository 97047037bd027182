"""Layers that multiply a mixer's result by a gate."""

from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.attention import Attention
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.ops.gates import GatedNormOp, SigmoidGateOp, SplitGatesOp
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Partial, Shard, Sharding, Split


class SigmoidGate(Layer):
    """`x * sigmoid(gate)`, with a gate for each feature or one for each token.

    If `partial`, `x` has yet to be all-reduced, as with a shared expert that has a `reduced_by`.
    """

    def __init__(self, size: int, *, partial: bool = False) -> None:
        super().__init__()
        self.size, self.parallel = size, partial

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        return Sharding(inputs={0: Partial(group.size)}, output=Partial(group.size))

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(SigmoidGateOp(self.size, context.dtype))

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.op(x, gate)


class GatedAttention(Attention):
    """Attention with an output gate: each head's query is followed by the gate of its result."""

    def input_parts(self) -> tuple[Part, ...]:
        queries, *others = super().input_parts()
        return Part(queries.units, 2 * queries.width), *others

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self._split = context.ops.bind(SplitGatesOp(self.num_heads, self.head_dim, context.dtype))
        self._gate = context.ops.bind(SigmoidGateOp(self.num_heads * self.head_dim, context.dtype))

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        qkv, gates = self._split(qkv)
        return self._gate(super().forward(qkv, batch), gates)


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
