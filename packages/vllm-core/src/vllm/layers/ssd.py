"""Mamba-2's scan, as a layer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext
from vllm.layers.batch import Batch
from vllm.layers.recurrent import Recurrent, StateSpec
from vllm.ops.ssd import SSDOp, SSDWeights
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class SSDScan(Recurrent):
    """See `SSDOp`. It takes its parent's `A_log`, `D` and `dt_bias`, as Mamba-2 stores them.

    If it is `parallel`, ranks shard the groups, each with its heads.
    """

    capturable = True  # If its op is.

    def __init__(
        self,
        heads: int,
        head_dim: int,
        groups: int,
        size: int,
        *,
        dt_limit: Sequence[float] = (0.0, math.inf),
        parallel: bool = False,
    ) -> None:
        super().__init__()
        if groups < 1 or heads % groups:
            raise CheckpointError(
                f"config.json has {heads} recurrent heads, which can't share {groups} groups "
                "(n_groups) evenly."
            )
        if len(dt_limit) != 2 or not dt_limit[0] <= dt_limit[1]:
            raise CheckpointError(
                f"The time_step_limit in config.json is {dt_limit!r:.100}, and must be a least "
                "step and a greatest."
            )
        self.heads, self.head_dim, self.groups, self.size = heads, head_dim, groups, size
        self.dt_limit, self.parallel = (float(dt_limit[0]), float(dt_limit[1])), parallel
        self._own_heads: Shard | None = None

    def parts(self) -> tuple[Part, Part, Part, Part]:
        """Of `x`, `dt`, `B` and `C`. The result's is that of `x`."""
        members, modes = self.heads // self.groups, Part(self.groups, self.size)
        return Part(self.groups, members * self.head_dim), Part(self.groups, members), modes, modes

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        x, dt, B, C = (Split((part,), group).shard() for part in self.parts())
        self._own_heads, self.heads, self.groups = dt, dt.local_size, B.local_size // self.size
        return Sharding(inputs=dict(enumerate((x, dt, B, C))), output=x)

    def bind(self, context: BuildContext, name: str) -> None:
        self.spec = StateSpec((self.heads, self.head_dim, self.size), torch.float32)
        self.op = context.ops.bind(
            SSDOp(self.heads, self.head_dim, self.groups, self.size, self.dt_limit, context.dtype)
        )
        parent = name[: name.rfind(".") + 1]

        def expect(source: str, **options: Any) -> Tensor:
            room = context.allocate((self.heads,), torch.float32)
            return context.expect(parent + source, room, shard=self._own_heads, **options)

        self.weights = SSDWeights(
            expect("A_log", adjust=lambda logs: logs.exp_().neg_()), expect("D"), expect("dt_bias")
        )

    def forward(self, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, batch: Batch) -> Tensor:
        assert batch.states is not None
        return self.op(x, dt, B, C, self.weights, self.state, batch.states)
