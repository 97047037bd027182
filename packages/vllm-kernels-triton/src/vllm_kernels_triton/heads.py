"""A norm and RoPE for each head."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import HeadNormOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for

_ELEMENTS = 1024  # For a program, unless a head has more.


@triton.jit
def _head_norm(
    x: tl.tensor,
    gains: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    TOKEN_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    GAINS_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROTARY: tl.constexpr,
    FIRST: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SIGN: tl.constexpr,
    LAG: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is tokens, `ROWS` heads. RoPE rotates the features from `FIRST` on."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, features = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)[None, :]
    heads = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    own, inside = x + token * TOKEN_STRIDE + heads * HEAD_STRIDE, (heads < HEADS) & (features < DIM)
    values = tl.load(own + features, inside, other=0).to(tl.float32)
    scale = tl.full([ROWS, 1], 1, tl.float32)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / DIM + EPS)
    values *= scale
    if gains is not None:
        values *= tl.load(gains + heads * GAINS_STRIDE + features, inside, other=0)
    if ROTARY:
        half: tl.constexpr = ROTARY // 2
        places = tl.maximum(features - FIRST, 0)
        rotary = (features >= FIRST) & (places < ROTARY)
        partners = FIRST + (places ^ 1 if INTERLEAVED else (places + half) % ROTARY)
        other = tl.load(own + partners, inside & rotary, other=0).to(tl.float32) * scale
        if gains is not None:
            other *= tl.load(gains + heads * GAINS_STRIDE + partners, inside & rotary, other=0)
        position = tl.maximum(tl.load(positions + token) - LAG, 0).to(tl.int64)
        angles = rope + position * ROTARY + (places // 2 if INTERLEAVED else places % half)
        cos, sin = tl.load(angles, rotary, other=1), tl.load(angles + half, rotary, other=0) * SIGN
        leads = places % 2 == 0 if INTERLEAVED else places < half
        values = values * cos + other * tl.where(leads, -sin, sin)
    tl.store(out + (token * HEADS + heads) * DIM + features, values, inside)


class TritonHeadNorm(TritonOp, HeadNormOp):
    def __call__(
        self,
        x: Tensor,
        gains: Tensor | None = None,
        rope: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        out, heads, width = x.new_empty(x.shape), x.shape[1], triton.next_power_of_2(self.dim)
        rows = min(triton.next_power_of_2(heads), max(1, _ELEMENTS // width))
        _head_norm[len(x), triton.cdiv(heads, rows)](
            x,
            gains,
            rope if self.rotary_dim else None,
            positions if self.rotary_dim else None,
            out,
            TOKEN_STRIDE=x.stride(0),
            HEAD_STRIDE=x.stride(1),
            GAINS_STRIDE=self.dim if gains is not None and gains.ndim > 1 else 0,
            HEADS=heads,
            DIM=self.dim,
            EPS=self.eps,
            ROTARY=self.rotary_dim,
            FIRST=self.dim - self.rotary_dim if self.trailing else 0,
            INTERLEAVED=self.interleaved,
            SIGN=-1 if self.inverse else 1,
            LAG=self.lag,
            ROWS=rows,
            WIDTH=width,
            num_warps=warps_for(rows * width, per_thread=8),
            **self.tuning.launch,
        )
        return out
