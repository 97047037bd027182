"""Multi-head latent attention (MLA)."""

from typing import Any

import torch
from torch import Tensor

from vllm.layers.attention import Attention
from vllm.layers.base import BuildContext
from vllm.layers.linear import Linear
from vllm.layers.norm import RMSNorm
from vllm.layers.rope import Rope
from vllm.ops.mla import MLASpec, MLAWeights
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Split


class MLAAttention(Attention):
    """Takes what `MLASpec` describes, and caches one short vector a token.

    `norm` applies to the latent, and `expand` makes from it each head's key, less its RoPE
    features, and its value. The caller keeps both as submodules, and makes them first.
    """

    def __init__(
        self,
        num_heads: int,
        head_dim: int,
        norm: RMSNorm,
        expand: Linear,
        *,
        rope: Rope,
        scale: float,
    ) -> None:
        super().__init__(num_heads, 1, head_dim, scale=scale, rope=rope, qk_norms=(norm, norm))
        assert isinstance(expand.out_features, int)
        self._parts, plain = (norm, expand), head_dim - rope.dim
        self._sizes = [plain, expand.out_features // num_heads - plain]

    def input_parts(self) -> tuple[Part, ...]:
        key = self._parts[0].size + self.head_dim - self._sizes[0]
        return Part(self.num_heads, self.head_dim), Part(1, key)

    def output_part(self) -> Part:
        return Part(self.num_heads, self._sizes[1])

    def split_heads(self, group: Group) -> None:
        self._parts[1].split_outputs(Split((Part(self.num_heads, sum(self._sizes)),), group))
        super().split_heads(group)

    def spec(self, context: BuildContext) -> MLASpec:
        shared = vars(super().spec(context))
        return MLASpec(**shared, latent_dim=self._parts[0].size, value_dim=self._sizes[1])

    def prepare(self) -> None:
        norm, expand = self._parts
        keys, values = expand.stored.pack(self._absorb)
        del expand.weights
        assert self._table is not None
        scales = self._cache_scales.tensor()
        self.weights = MLAWeights(self._table, norm.weight, keys, values, scales)

    refresh = Attention.refresh

    def _absorb(self, weights: Any) -> tuple[Tensor, Tensor]:
        """From the weights of `expand` to those of the keys and values."""
        norm, expand = self._parts
        # Its matmul with the identity is its weight, however that is stored.
        identity = torch.eye(norm.size, dtype=norm.weight.dtype, device=norm.weight.device)
        matrix = expand.op(identity, weights)
        keys, values = matrix.unflatten(1, (self.num_heads, -1)).split(self._sizes, dim=2)
        keys, values = (part.permute(1, 2, 0).contiguous() for part in (keys, values))
        return keys, values
