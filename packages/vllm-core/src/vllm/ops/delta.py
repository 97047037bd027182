"""The gated delta rule, a linear attention whose state is a matrix for each head."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op
from vllm.ops.gates import GatedNormOp
from vllm.ops.state import StateLayout


class DeltaRuleWeights(NamedTuple):
    A: Tensor  # float32 [value_heads], negative
    dt_bias: Tensor  # float32 [value_heads]
    gains: Tensor  # [value_dim]


@dataclass(eq=False)
class DeltaRuleOp(Op):
    """Gated DeltaNet's mixer (Yang et al., 2024). For each token and value head, with S its state:

        q, k = q / |q| / sqrt(key_dim), k / |k|
        S = exp(A * softplus(a + dt_bias)) * S
        S = S + outer(sigmoid(b) * (v - S @ k), k)
        out = rms_norm(S @ q) * gains * silu(gate)

    `qkv` has each token's queries, keys and values side by side, and `ba` its b and a, which have a
    number for each value head. Consecutive value heads share a query and a key. Inputs may have any
    stride between tokens. A slot's state is float32 [value_heads, value_dim, key_dim].
    """

    capturable: ClassVar[bool] = False
    L2_EPS: ClassVar[float] = 1e-6  # Added to the square of each length.

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    eps: float  # Of the RMSNorm.
    dtype: torch.dtype

    def __call__(
        self,
        qkv: Tensor,
        gate: Tensor,
        ba: Tensor,
        weights: DeltaRuleWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        b, a = ba.float().chunk(2, dim=1)
        rates = torch.cat([b.sigmoid(), weights.A * F.softplus(a + weights.dt_bias)], dim=1)
        sizes = self.key_heads, self.value_heads, self.key_dim, self.value_dim
        out = DeltaScanOp(*sizes, torch.float32)(qkv.float(), rates, state, layout)
        return self.norm()(out, gate, weights.gains).to(qkv.dtype)

    def norm(self) -> GatedNormOp:
        """The last step alone."""
        size = self.value_heads * self.value_dim
        return GatedNormOp(size, self.value_dim, self.eps, False, self.dtype)


@dataclass(eq=False)
class DeltaScanOp(Op):
    """The recurrence of `DeltaRuleOp` alone, whose result is `S @ q`.

    `rates` is float32, with each value head's beta and then the log of each one's decay.
    """

    capturable: ClassVar[bool] = False

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype

    def __call__(self, qkv: Tensor, rates: Tensor, state: Tensor, layout: StateLayout) -> Tensor:
        keys, size = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        q, k, v = qkv.float().split([keys, keys, size], dim=1)
        q, k = self._directions(q) * self.key_dim**-0.5, self._directions(k)
        v = v.unflatten(1, (self.value_heads, self.value_dim, 1))
        beta, logs = rates[..., None, None].chunk(2, dim=1)
        decay = logs.exp()
        out = torch.zeros_like(v)
        for tokens, current, after in layout.pieces(state):
            for t in range(tokens.start, tokens.stop):
                current = current * decay[t]
                current.addcmul_(beta[t] * (v[t] - current @ k[t]), k[t].mT)
                out[t] = current @ q[t]
            after.copy_(current)
        return out.flatten(1).to(qkv.dtype)

    def _directions(self, x: Tensor) -> Tensor:
        """Unit vectors, [tokens, value_heads, key_dim, 1]."""
        x = x.unflatten(1, (self.key_heads, self.key_dim, 1))
        x = x * (x.square().sum(2, keepdim=True) + DeltaRuleOp.L2_EPS).rsqrt()
        return x.repeat_interleave(self.value_heads // self.key_heads, dim=1)


@dataclass(eq=False)
class KDAOp(Op):
    """Kimi Delta Attention (Kimi Team, 2025): the delta rule, with a decay for each key feature.

    As `DeltaRuleOp` with as many key heads as value heads, but the result is `S @ q` as it is. `a`
    and `dt_bias` have a number for each key feature, and `A` and `b` one for each head. With a
    `floor`, which is negative, the log of the decay is `floor * sigmoid(-A * (a + dt_bias))`.
    """

    capturable: ClassVar[bool] = False

    heads: int
    dim: int
    floor: float | None
    dtype: torch.dtype

    def __call__(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        q, k, v = qkv.float().unflatten(1, (3, self.heads, self.dim, 1)).unbind(1)
        q, k = (x * (x.square().sum(2, keepdim=True) + DeltaRuleOp.L2_EPS).rsqrt() for x in (q, k))
        dt, A = (a + dt_bias).unflatten(1, (self.heads, 1, self.dim)), A[:, None, None]
        decay = (self.floor * (-A * dt).sigmoid() if self.floor else A * F.softplus(dt)).exp()
        beta, out = b.float().sigmoid()[..., None, None], torch.zeros_like(v)
        for tokens, current, after in layout.pieces(state):
            for t in range(tokens.start, tokens.stop):
                current = current * decay[t]
                current.addcmul_(beta[t] * (v[t] - current @ k[t]), k[t].mT)
                out[t] = current @ q[t]
            after.copy_(current)
        return (out.flatten(1) * self.dim**-0.5).to(qkv.dtype)
