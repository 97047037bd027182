"""Linear layers that tensor parallelism shards. On one rank, each is a plain `Linear`."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.attention import Attention
from vllm.layers.base import BuildContext, feature_split
from vllm.layers.experts import Experts
from vllm.layers.linear import Linear, moves_rows
from vllm.layers.linear_weights import LinearWeights
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Partial, Sharding, Split


class ColumnParallelLinear(Linear):
    """Each rank computes some of the outputs, which a `RowParallelLinear` later takes.

    `heads` is the attention layer that they go to, and is then sharded too. Heads of any other kind
    are given as `parts` of the result. Otherwise, each module that the layer merges is sharded
    apart, as is each of `chunks` equal chunks of its result.
    """

    parallel = True

    def __init__(
        self,
        in_features: int,
        out_features: int | Mapping[str, int],
        bias: bool = False,
        *,
        heads: Attention | None = None,
        parts: Sequence[Part] = (),
        chunks: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, **options)
        self.chunks = chunks
        self._parts = Part.covering(parts, self.outputs // (2 if self.gated else 1))
        if self.transform:  # A rank has only its own rows, so it can't work one out from others.
            with torch.device("cpu"):
                whole = isinstance(out_features, int)
                self.parallel = whole and moves_rows(self.transform, self.outputs)
        if heads:
            heads.parallel = True
            self._parts = self._parts or _adjacent_parts(heads.input_parts(), self.outputs)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        parts = self._parts or tuple(
            part for width in self._widths() for part in feature_split(width, group, config).parts
        )
        split = Split(parts, group)
        self.split_outputs(split)
        return Sharding(output=split.shard())

    def _widths(self) -> list[int]:
        if self.gated or self.chunks > 1:
            return [self.outputs // (2 if self.gated else 1) // self.chunks] * self.chunks
        return list(self.sources("").values())


def _adjacent_parts(parts: tuple[Part, ...], width: int) -> tuple[Part, ...]:
    """Of queries, keys and values, the first run that has `width` features."""
    for start, stop in combinations(range(len(parts) + 1), 2):
        if sum(map(math.prod, parts[start:stop])) == width:
            return parts[start:stop]
    raise ValueError(
        f"A layer of {width} outputs can't feed `heads`, whose inputs have "
        f"{[math.prod(part) for part in parts]} features."
    )


class RowParallelLinear(Linear):
    """Each rank takes its shard of the inputs, and an all-reduce adds up their results.

    `heads` is the attention layer that they come from, and is then sharded too. Heads of any other
    kind are given as `parts` of the input. If the result is the addend of the experts
    `reduced_by`, their all-reduce serves both.
    """

    parallel = True

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        heads: Attention | None = None,
        parts: Sequence[Part] = (),
        reduced_by: Experts | None = None,
        transposed: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, transposed=transposed)
        self._reduced_by = [reduced_by] if reduced_by else []  # In a list, to be no submodule.
        self.parts = Part.covering(parts, in_features)
        self._group: Group | None = None
        if heads:
            heads.parallel = True
            self.parts = (heads.output_part(),)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._group = group
        if self.parts:
            self._inputs = Split(self.parts, group)
        else:
            self._inputs = feature_split(self.in_features, group, config)
        for experts in self._reduced_by:
            experts.partial_addend = True
        output = Partial(group.size) if self._reduced_by else None
        return Sharding(inputs={0: self._inputs.shard()}, output=output)

    def keep_shard(self, context: BuildContext, matrix: LinearWeights, name: str) -> None:
        if (group := self._group) is None:
            return
        if matrix.can_split_inputs(self._inputs):
            self.columns = self._inputs.shard()
            matrix.keep_inputs(self.columns, self.has_bias and not group.rank)
            if self.has_bias:
                context.slots.ignore(f"{name}.bias")
            return
        # The cuts would go through groups of inputs that share a scale, so the outputs are cut.
        self._input_widths = self._inputs.widths()
        if part := Part.aligned(self.outputs, group.size):
            outputs = Split((part,), group)
            self.split_outputs(outputs)
            self._output_widths = outputs.widths()
        super().keep_shard(context, matrix, name)

    def forward(self, x: Tensor) -> Tensor:
        if (group := self._group) is None:
            return self.adapter(x) if self.adapter else self.op(x, self.weights)
        if self.columns:
            out = super().forward(x)
            return out if self._reduced_by else group.all_reduce(out)
        out = super().forward(group.all_gather(x, self._input_widths))
        if self.rows:
            out = group.all_gather(out, self._output_widths)
        return torch.zeros_like(out) if self._reduced_by and group.rank else out
