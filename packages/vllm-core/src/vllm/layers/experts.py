"""The two halves of a mixture of experts (MoE)."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.layers.linear import activation_name
from vllm.layers.linear_weights import LinearWeights
from vllm.ops.dense import ActivatedLinearOp, ActivationOp, LinearOp
from vllm.ops.experts import ExpertsOp, RouteOp, Routing
from vllm.ops.scheme import Tensors
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Partial, Sharding, Split, partition
from vllm.weights.packed import TargetGroups
from vllm.weights.sliced import Target

T = TypeVar("T")

_DOWN = "down."
_ADDEND = 3  # Its place among the tensors that `Experts` takes.


class Router(Layer):
    """Each token's top-k experts and weights. `bias` names a stored correction to the scores."""

    def __init__(self, size: int, routing: Routing, bias: str | None = None) -> None:
        super().__init__()
        self.size, self.routing, self._bias_name = size, routing, bias
        members, left_over = divmod(routing.experts, max(routing.groups, 1))
        if left_over or not 0 < routing.top_groups <= routing.groups:
            raise CheckpointError(
                f"config.json asks for the best {routing.top_groups} of {routing.groups} equal "
                f"groups of its {routing.experts} experts, which can't be."
            )
        if not 0 < routing.top_k <= members * routing.top_groups:
            raise CheckpointError(
                f"config.json asks for {routing.top_k} experts a token, of the "
                f"{members * routing.top_groups} that it may choose from."
            )

    def outline(self, x: Tensor, *others: object) -> tuple[Tensor, Tensor]:
        topk_weights = x.new_zeros(len(x), self.routing.top_k, dtype=torch.float32)
        return topk_weights.int(), topk_weights

    def bind(self, context: BuildContext, name: str) -> None:
        experts = self.routing.experts
        self.op = context.ops.bind(RouteOp(self.size, self.routing, context.dtype))
        self.weight = context.expect(f"{name}.weight", context.allocate((experts, self.size)))
        self.bias: Tensor | None = None
        if self._bias_name:
            room = context.allocate((experts,), torch.float32)
            self.bias = context.expect(f"{name}.{self._bias_name}", room)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.op(x, self.weight, self.bias, batch.count)


class Experts(Layer):
    """Gated MLPs, stored as numbered modules whose gate, up and down projections have `names`.

    Ranks take a part of every expert's inner features, or else whole experts.
    """

    parallel = True
    partial_addend = False  # The addend has yet to be all-reduced, as the experts' result has.
    _group: Group | None = None

    def __init__(
        self,
        count: int,
        top_k: int,
        size: int,
        inner: int,
        activation: str,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        super().__init__()
        self.count, self.top_k, self.size, self.inner = count, top_k, size, inner
        self.activation, self.names = activation_name(activation), names

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._group, self._whole = group, config.parallel_config.enable_expert_parallel
        self._adds = self.partial_addend or not group.rank
        return Sharding(inputs={_ADDEND: Partial(group.size)} if self.partial_addend else {})

    def bind(self, context: BuildContext, name: str) -> None:
        own, inner = range(self.count), None
        self._expert_map: Tensor | None = None
        if self._group and (inner := self._inner_split(context, name, self._group)) is None:
            own = self._assign_experts(context, name, self._group)
        gate, up, down = self.names
        gate_up_sources = _by_expert(name, own, {gate: self.inner, up: self.inner})
        down_sources = _by_expert(name, own, {down: self.size})
        first = _linear_weights(context, gate_up_sources, self.size)
        second = _linear_weights(context, down_sources, self.inner)
        if inner:
            first.keep_outputs(inner.repeated(2).shard())
            second.keep_inputs(inner.shard())
        gate_up_op, down_op = context.ops.bind(first.op), context.ops.bind(second.op)
        forms = _joined(gate_up_op.tensors(), down_op.tensors())
        self.stored = context.expect_packed(
            {kind: ((len(own), *shape), dtype) for kind, (shape, dtype) in forms.items()},
            partial(_targets, (first, second), (gate_up_sources, down_sources)),
        )
        activation = context.ops.bind(ActivationOp(self.activation, True, context.dtype))
        gate_up = context.ops.bind(ActivatedLinearOp(gate_up_op, activation))
        max_tokens = context.config.step_tokens
        self.op = context.ops.bind(ExpertsOp(len(own), self.top_k, gate_up, down_op, max_tokens))

    def prepare(self) -> None:
        self.weights = self.stored.pack(lambda stacks: self.op.prepare(*_halves(stacks)))
        if unpack := self.op.unpacker(self.weights):
            self.stored.unpack = lambda: _joined(*unpack())

    refresh = Layer.refresh  # Packing is repeated without it.

    def forward(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, addend: Tensor | None = None
    ) -> Tensor:
        """`ids` and `topk_weights` are a `Router`'s. `addend` may be a shared expert's result."""
        if self._group is None:
            return self.op(x, ids, topk_weights, self.weights, addend)
        ids = ids if self._expert_map is None else self._expert_map[ids]
        addend = addend if self._adds else None
        return self._group.all_reduce(self.op(x, ids, topk_weights, self.weights, addend))

    def _inner_split(self, context: BuildContext, name: str, group: Group) -> Split | None:
        """None if the experts must stay whole."""
        part = Part.aligned(self.inner, group.size, context.quantization is not None)
        if self._whole or part is None:
            return None
        split = Split((part,), group)
        downs = _by_expert(name, range(self.count), {self.names[2]: self.size})
        return (
            split if _linear_weights(context, downs, self.inner).can_split_inputs(split) else None
        )

    def _assign_experts(self, context: BuildContext, name: str, group: Group) -> range:
        if self.count < group.size:
            expected = f"at most {self.count}, as these experts are quantized and can't be cut"
            checks.refuse("tensor_parallel_size", group.size, expected)
        own = partition(self.count, group.rank, group.size)
        # Others' experts become -1. So does -1 itself, through the last entry.
        expert_map = [
            own.index(expert) if expert in own else -1 for expert in range(self.count + 1)
        ]
        self._expert_map = torch.tensor(
            expert_map, dtype=torch.int32, device=context.platform.device
        )
        for expert in set(range(self.count)).difference(own):
            context.slots.ignore(f"{name}.{expert}")
        return own


def _joined(gate_up: Mapping[str, T], down: Mapping[str, T]) -> dict[str, T]:
    """What belongs to each of the two matmuls, in one mapping."""
    return {**gate_up, **{_DOWN + kind: each for kind, each in down.items()}}


def _halves(joined: Tensors) -> tuple[Tensors, Tensors]:
    gate_up = {kind: x for kind, x in joined.items() if not kind.startswith(_DOWN)}
    down = {kind.removeprefix(_DOWN): x for kind, x in joined.items() if kind not in gate_up}
    return gate_up, down


def _targets(
    matrices: Sequence[LinearWeights], sources: Sequence[list[dict[str, int]]], joined: Tensors
) -> TargetGroups:
    groups: list[Mapping[str, Target]] = []
    for matrix, experts, stacks in zip(matrices, sources, _halves(joined), strict=True):
        for expert, modules in enumerate(experts):
            groups += matrix.targets(modules, {kind: x[expert] for kind, x in stacks.items()})
    return groups


def _by_expert(name: str, experts: range, parts: dict[str, int]) -> list[dict[str, int]]:
    return [{f"{name}.{each}.{part}": size for part, size in parts.items()} for each in experts]


def _linear_weights(
    context: BuildContext, experts: list[dict[str, int]], inputs: int
) -> LinearWeights:
    plain = LinearOp(inputs, sum(experts[0].values()), False, context.dtype)
    return LinearWeights(context, experts, plain)
