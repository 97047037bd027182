"""The two halves of a mixture of experts (MoE)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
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
from vllm.weights.stacked import Stack, Stacking

T = TypeVar("T")

_DOWN = "down."
_DISTINCT_DUMMIES = 32  # Of a layer's quantized experts. To round them all would take long.
_ADDEND = 3  # Its place among the tensors that `Experts` takes.


class Router(Layer):
    """Each token's top-k experts and weights.

    `bias` names a stored correction to the scores, and `scales` a stored factor for each expert's
    weight. With `logit_bias`, the matmul has a bias.
    """

    def __init__(
        self,
        size: int,
        routing: Routing,
        bias: str | None = None,
        *,
        logit_bias: bool = False,
        scales: str | None = None,
    ) -> None:
        super().__init__()
        self.size, self.routing = size, routing
        self._vector_names = bias, "bias" if logit_bias else None, scales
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

        def vector(kind: str | None, is_gain: bool = False) -> Tensor | None:
            if kind is None:
                return None
            room = context.allocate((experts,), torch.float32)
            return context.expect(f"{name}.{kind}", room, is_gain)

        bias, logit_bias, scales = self._vector_names
        self.bias, self.logit_bias = vector(bias), vector(logit_bias)
        self.scales = vector(scales, is_gain=True)

    def forward(self, x: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        return self.op(x, self.weight, self.bias, batch.count, self.logit_bias, self.scales)


@dataclass(frozen=True)
class _Projection:
    """One of the experts' two matmuls. Each expert's merges modules, with `parts`' outputs."""

    owner: str
    experts: int
    bias: bool
    inputs: int
    parts: Mapping[str, int]
    stack: Stack | None = None

    def matrix(self, context: BuildContext, own: range) -> LinearWeights:
        plain = LinearOp(self.inputs, sum(self.parts.values()), self.bias, context.dtype)
        return LinearWeights(context, [self._modules(expert) for expert in own], plain)

    def targets(self, matrix: LinearWeights, own: range, tensors: Tensors) -> TargetGroups:
        each = [{kind: x[place] for kind, x in tensors.items()} for place in range(len(own))]
        twins = [None] * _DISTINCT_DUMMIES + each
        by_expert = {
            expert: matrix.targets(self._modules(expert), each[place], twin=twins[place])
            for place, expert in enumerate(own)
        }
        if self.stack:
            return self.stack.targets(by_expert)
        return [group for groups in by_expert.values() for group in groups]

    def bias_names(self) -> list[str]:
        if not self.bias:
            return []
        if self.stack:
            return [f"{self.owner}.{self.stack.name}_bias"]
        return [f"{name}.bias" for each in range(self.experts) for name in self._modules(each)]

    def _modules(self, expert: int) -> dict[str, int]:
        return {f"{self.owner}.{expert}.{part}": size for part, size in self.parts.items()}


class Experts(Layer):
    """MLPs, stored as numbered modules whose gate, up and down projections have `names`.

    With two names they have no gate. With `stacking`, a checkpoint may instead stack them, as
    `gate_up_proj` (or `up_proj`) and `down_proj`. If `weighs_inputs`, the routing weight multiplies
    an expert's input, and not its result.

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
        names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
        *,
        bias: bool = False,
        stacking: Stacking | None = None,
        weighs_inputs: bool = False,
    ) -> None:
        super().__init__()
        self.count, self.top_k, self.size, self.inner = count, top_k, size, inner
        self.activation, self.names = activation_name(activation), names
        self.gated, self.has_bias = len(names) == 3, bias
        self.stacking, self.weighs_inputs = stacking, weighs_inputs
        if weighs_inputs and top_k > 1:
            raise CheckpointError(
                f"config.json asks for {top_k} experts a token. Experts whose inputs are weighted "
                "are implemented for one."
            )

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._group, self._whole = group, config.parallel_config.enable_expert_parallel
        self._adds = self.partial_addend or not group.rank
        return Sharding(inputs={_ADDEND: Partial(group.size)} if self.partial_addend else {})

    def bind(self, context: BuildContext, name: str) -> None:
        gate_up, down = self._projections(context, name)
        own, inner = range(self.count), None
        self._expert_map: Tensor | None = None
        if self._group and (inner := self._inner_split(context, down, self._group)) is None:
            own = self._assign_experts(context, name, self._group)
        first, second = gate_up.matrix(context, own), down.matrix(context, own)
        if inner:
            first.keep_outputs(inner.repeated(1 + self.gated).shard())
            second.keep_inputs(inner.shard(), self.has_bias and not inner.group.rank)
            for bias in down.bias_names():  # Only the first rank has them.
                context.slots.ignore(bias)
        gate_up_op, down_op = context.ops.bind(first.op), context.ops.bind(second.op)
        forms = _joined(gate_up_op.tensors(), down_op.tensors())

        def find_targets(joined: Tensors) -> TargetGroups:
            widening, narrowing = _halves(joined)
            return [*gate_up.targets(first, own, widening), *down.targets(second, own, narrowing)]

        self.stored = context.expect_packed(
            {kind: ((len(own), *shape), dtype) for kind, (shape, dtype) in forms.items()},
            find_targets,
        )
        activation = context.ops.bind(ActivationOp(self.activation, self.gated, context.dtype))
        activated = context.ops.bind(ActivatedLinearOp(gate_up_op, activation))
        max_tokens = context.config.step_tokens
        self.op = context.ops.bind(ExpertsOp(len(own), self.top_k, activated, down_op, max_tokens))

    def _projections(self, context: BuildContext, name: str) -> tuple[_Projection, _Projection]:
        """The two matmuls, as this checkpoint stores them."""
        projection = partial(_Projection, name, self.count, self.has_bias)
        if stacking := self.stacking:
            stored, wide = context.slots.stored(name)[1], self.inner * (1 + self.gated)
            stack = partial(Stack, name, experts=self.count, stored=stored)
            up = stack("gate_up_proj" if self.gated else "up_proj", outputs=wide, stacking=stacking)
            in_order = replace(stacking, interleaved=False)
            down = stack("down_proj", outputs=self.size, stacking=in_order)
            if stored is None or up.kinds() or down.kinds():
                up.list_modules(context.slots)
                down.list_modules(context.slots)
                return (
                    projection(self.size, {up.name: wide}, up),
                    projection(self.inner, {down.name: self.size}, down),
                )
        return (
            projection(self.size, dict.fromkeys(self.names[:-1], self.inner)),
            projection(self.inner, {self.names[-1]: self.size}),
        )

    def prepare(self) -> None:
        self.weights = self.stored.pack(lambda stacks: self.op.prepare(*_halves(stacks)))
        if unpack := self.op.unpacker(self.weights):
            self.stored.unpack = lambda: _joined(*unpack())

    refresh = Layer.refresh  # Packing is repeated without it.

    def forward(
        self, x: Tensor, ids: Tensor, topk_weights: Tensor, addend: Tensor | None = None
    ) -> Tensor:
        """`ids` and `topk_weights` are a `Router`'s. `addend` may be a shared expert's result."""
        if self.weighs_inputs:
            x, topk_weights = (x * topk_weights).to(x.dtype), torch.ones_like(topk_weights)
        if self._group is None:
            return self.op(x, ids, topk_weights, self.weights, addend)
        ids = ids if self._expert_map is None else self._expert_map[ids]
        addend = addend if self._adds else None
        return self._group.all_reduce(self.op(x, ids, topk_weights, self.weights, addend))

    def _inner_split(self, context: BuildContext, down: _Projection, group: Group) -> Split | None:
        """None if the experts must stay whole."""
        part = Part.aligned(self.inner, group.size, context.quantization is not None)
        if self._whole or part is None:
            return None
        split = Split((part,), group)
        return split if down.matrix(context, range(self.count)).can_split_inputs(split) else None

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
