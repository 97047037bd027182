"""Hyper-connections (Zhu et al., 2024): several residual streams, which each block reads a mix of.

`streams` is [tokens, count * size], with each token's streams side by side.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.base import Op


@dataclass(eq=False)
class HyperMixOp(Op):
    """The manifold-constrained kind (mHC; Xie et al., 2025). Returns (a block's input, post, comb).

    Logits are `rms_norm(streams) @ weight.T * scales + bias`, all in float32: `count` to weigh the
    streams, `count` for `post`, and `count * count` from which Sinkhorn's iterations make `comb`
    doubly stochastic. `scales` has a factor for each of the three. `post` and `comb` are for
    `HyperJoinOp`. With no `iterations` there are only the first logits, and those two mean nothing.
    """

    count: int
    size: int
    iterations: int
    eps: float
    norm_eps: float
    dtype: torch.dtype

    def __call__(
        self, streams: Tensor, weight: Tensor, bias: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        n, wide = self.count, streams.float()
        logits = F.linear(F.rms_norm(wide, wide.shape[1:], eps=self.norm_eps), weight)
        pre = (logits[:, :n] * scales[0] + bias[:n]).sigmoid() + self.eps
        x = (pre[..., None] * wide.unflatten(1, (n, -1))).sum(1).to(streams.dtype)
        if not self.iterations:
            return x, pre, pre
        post = logits[:, n : 2 * n] * scales[1] + bias[n : 2 * n]
        comb = (logits[:, 2 * n :] * scales[2] + bias[2 * n :]).unflatten(1, (n, n))
        comb = comb.softmax(2) + self.eps
        for step in range(1, 2 * self.iterations):  # Columns and rows by turns.
            comb = comb / (comb.sum(2 - step % 2, keepdim=True) + self.eps)
        return x, post, comb


@dataclass(eq=False)
class HyperGateOp(Op):
    """A block's input, as the sum of `streams * sigmoid(gates)` over the streams."""

    count: int
    size: int
    dtype: torch.dtype

    def __call__(self, streams: Tensor, gates: Tensor) -> Tensor:
        gated = streams * gates.float().sigmoid()
        return gated.unflatten(1, (self.count, -1)).sum(1).to(streams.dtype)


@dataclass(eq=False)
class HyperJoinOp(Op):
    """Stream j becomes `2 * sigmoid(post[j]) * x` plus the sum over i of `comb[i, j]` * stream i.

    `post` is [tokens, count], with any stride between tokens. `comb` is float32 [tokens, count,
    count], or None to leave the streams unmixed.
    """

    count: int
    size: int
    dtype: torch.dtype

    def __call__(self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
        kept = streams.float().unflatten(1, (self.count, -1))
        kept = kept if comb is None else comb.mT @ kept
        return (kept + 2 * post.float().sigmoid()[..., None] * x[:, None]).flatten(1).to(x.dtype)
