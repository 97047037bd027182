"""The recurrent half of a gated delta net."""

import math

import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.exceptions import CheckpointError
from vllm.layers.base import BuildContext
from vllm.layers.batch import Batch
from vllm.layers.recurrent import Recurrent, StateSpec
from vllm.ops.delta import DeltaRuleOp, DeltaRuleWeights
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class DeltaRule(Recurrent):
    """See `DeltaRuleOp`. It takes its parent's `A_log`, `dt_bias` and `norm.weight`.

    Ranks shard the key heads, each with its value heads. The layers around it declare that through
    `qkv_parts`, `ba_parts` and `value_part`, which is the gate's and the result's.
    """

    parallel = True
    capturable = True  # If its op is.

    def __init__(
        self, key_heads: int, value_heads: int, key_dim: int, value_dim: int, eps: float
    ) -> None:
        super().__init__()
        if not 0 < key_heads <= value_heads or value_heads % key_heads:
            raise CheckpointError(
                f"config.json gives linear attention {value_heads} value heads, which can't share "
                f"its {key_heads} key heads evenly."
            )
        self.key_heads, self.value_heads = key_heads, value_heads
        self.key_dim, self.value_dim, self.eps = key_dim, value_dim, eps
        keys, self._heads = Part(key_heads, key_dim), Part(key_heads, value_heads // key_heads)
        self.value_part = Part(key_heads, self._heads.width * value_dim)
        self.qkv_parts, self.ba_parts = (keys, keys, self.value_part), (self._heads, self._heads)
        self._own_heads: Shard | None = None

    def outline(self, x: Tensor, *others: Tensor) -> Tensor:
        return x.new_empty(len(x), math.prod(self.value_part))

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._own_heads = Split((self._heads,), group).shard()
        self.value_heads = self._own_heads.local_size
        self.key_heads = self.value_heads // self._heads.width
        qkv, gate, ba = (
            Split(parts, group).shard()
            for parts in (self.qkv_parts, (self.value_part,), self.ba_parts)
        )
        return Sharding(inputs={0: qkv, 1: gate, 2: ba}, output=gate)

    def bind(self, context: BuildContext, name: str) -> None:
        heads, parent = self.value_heads, name[: name.rfind(".") + 1]
        self.spec = StateSpec((heads, self.value_dim, self.key_dim), torch.float32)
        self.op = context.ops.bind(
            DeltaRuleOp(
                self.key_heads, heads, self.key_dim, self.value_dim, self.eps, context.dtype
            )
        )
        A, dt_bias = (context.allocate((heads,), torch.float32) for _ in range(2))
        gains, own = context.allocate((self.value_dim,)), self._own_heads
        self.weights = DeltaRuleWeights(
            context.expect(f"{parent}A_log", A, shard=own, adjust=lambda x: x.exp_().neg_()),
            context.expect(f"{parent}dt_bias", dt_bias, shard=own),
            context.expect(f"{parent}norm.weight", gains, is_gain=True),
        )

    def forward(self, qkv: Tensor, gate: Tensor, ba: Tensor, batch: Batch) -> Tensor:
        assert batch.states is not None
        return self.op(qkv, gate, ba, self.weights, self.state, batch.states)
