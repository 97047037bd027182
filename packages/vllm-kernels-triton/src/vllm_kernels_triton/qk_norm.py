"""The norm across all heads of the queries, and of the keys."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import WideQKNormOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for


@triton.jit
def _wide_qk_norm(
    qkv: tl.tensor,
    gains: tl.tensor,
    means: tl.tensor,
    STRIDE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK: tl.constexpr,
    MEANS_WIDTH: tl.constexpr,
    FACTOR: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one token's queries, or its keys. With no `gains` it only writes `means`."""
    pdl_launch_dependents(PDL)
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    size = tl.where(part == 0, QUERIES, KEYS)
    columns, inside = part * QUERIES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < size
    if gains is not None:
        gamma = tl.load(gains + columns, inside).to(tl.float32)
    pdl_wait(PDL)
    values = tl.load(qkv + token * STRIDE + columns, inside, other=0).to(tl.float32)
    if gains is None:
        places = part + 2 * tl.arange(0, MEANS_WIDTH // 2)
        own = tl.where(places == part, tl.sum(values * values) / size * FACTOR, 0)
        tl.store(means + token * MEANS_WIDTH + places, own)
    else:
        if means is None:
            mean = tl.sum(values * values) / size
        else:
            mean = tl.load(means + token * MEANS_WIDTH + part)
        tl.store(qkv + token * STRIDE + columns, values * tl.rsqrt(mean + EPS) * gamma, inside)


class TritonWideQKNorm(TritonOp, WideQKNormOp):
    def mean_squares(self, qkv: Tensor, factor: float) -> Tensor:
        means = qkv.new_empty(len(qkv), self.MEANS_WIDTH, dtype=torch.float32)
        self._launch(qkv, None, means, factor)
        return means

    def __call__(self, qkv: Tensor, gains: Tensor, means: Tensor | None = None) -> Tensor:
        self._launch(qkv, gains, means, 1.0)
        return qkv

    def _launch(
        self, qkv: Tensor, gains: Tensor | None, means: Tensor | None, factor: float
    ) -> None:
        block = triton.next_power_of_2(max(self.queries, self.keys))
        _wide_qk_norm[len(qkv), 2](
            qkv,
            gains,
            means,
            STRIDE=qkv.stride(0),
            QUERIES=self.queries,
            KEYS=self.keys,
            BLOCK=block,
            MEANS_WIDTH=self.MEANS_WIDTH,
            FACTOR=factor,
            EPS=self.eps,
            num_warps=warps_for(block, per_thread=16),
            **self.tuning.launch,
        )
