"""A norm and RoPE for heads that no attention backend prepares."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.attention import rotate
from vllm.ops.base import Op


@dataclass(eq=False)
class HeadNormOp(Op):
    """An RMSNorm of each head, if there is an `eps`, and then RoPE, if there is a `rotary_dim`.

    `x` is [tokens, heads, dim], with any strides but the last, and the result is contiguous.
    `gains` is [dim], [heads, dim] or None. `rope` is as in `AttentionWeights`.
    """

    dim: int
    dtype: torch.dtype
    eps: float | None = None
    rotary_dim: int = 0
    interleaved: bool = False  # RoPE pairs neighbouring features.
    trailing: bool = False  # It rotates a head's last features, and not its first.
    inverse: bool = False  # It rotates the other way.
    lag: int = 0  # It takes the position that is this much earlier, or else the first.

    def __call__(
        self,
        x: Tensor,
        gains: Tensor | None = None,
        rope: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        out = x.float() if self.eps is None else F.rms_norm(x.float(), (self.dim,), eps=self.eps)
        out = out if gains is None else out * gains
        if self.rotary_dim:
            assert rope is not None and positions is not None
            cos, sin = rope[(positions - self.lag).clamp(min=0), None].chunk(2, dim=-1)
            first = self.dim - self.rotary_dim if self.trailing else 0
            rotated = rotate(out[..., first:], cos, -sin if self.inverse else sin, self.interleaved)
            out = torch.cat([out[..., :first], rotated], -1)
        return out.to(x.dtype).contiguous()
