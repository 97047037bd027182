"""The kernels for batch invariance, where the usual one depends on the number of tokens.

Tensor cores add up a dot product in steps along K, the same in any tile. So a matmul may still
choose its tiles by the batch, as long as it has no split-K and no GEMV.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import ActivatedLinearOp, ActivationOp, LinearOp, Platform, ScaleOp
from vllm_kernels_triton.experts import TritonExperts, TritonRoute
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.quantized import TritonQuantizedExperts, TritonQuantizedLinear, tiling
from vllm_kernels_triton.quantized.linear import Weights
from vllm_kernels_triton.sampling import TritonLogprobs

_TILE = tl.constexpr(64)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["x"])
def _matmul(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.int32,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    rows = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * _TILE + tl.arange(0, _TILE)[:, None]
    total = tl.zeros((_TILE, _TILE), tl.float32)
    for done in range(0, INPUTS, _TILE):
        across, down = done + tl.arange(0, _TILE)[None, :], done + tl.arange(0, _TILE)[:, None]
        left = tl.load(x + tokens * INPUTS + across, (tokens < count) & (across < INPUTS), other=0)
        right = tl.load(weight + rows * INPUTS + down, (rows < OUTPUTS) & (down < INPUTS), other=0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + rows, rows < OUTPUTS)
    tl.store(out + tokens * OUTPUTS + rows, total, (tokens < count) & (rows < OUTPUTS))


class InvariantLinear(TritonOp, LinearOp):
    """For any sizes, in one tiling."""

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        out, count = x.new_empty(*x.shape[:-1], self.out_features), math.prod(x.shape[:-1])
        grid = triton.cdiv(self.out_features, _TILE.value), triton.cdiv(count, _TILE.value)
        sizes = count, self.in_features, self.out_features
        _matmul[grid](x.contiguous(), *weights, out, *sizes, **self.tuning.launch)
        return out


class InvariantActivatedLinear(TritonOp, ActivatedLinearOp):
    """One kernel after the other, each of which answers for itself."""

    priority = 1


class InvariantQuantizedLinear(TritonQuantizedLinear):
    _split_k = False

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._act_quants = {}  # A norm would round its result for us only if it had many tokens.
        self._has_scaled_mm = False

    def multiply(self, x: Tensor, weights: Weights, activation: ActivationOp | None) -> Tensor:
        size = next((size for size in tiling.SIZES if size >= len(x)), tiling.SIZES[-1])
        return self._tiled(x, weights, activation, size)


class InvariantRoute(TritonRoute):
    _few_tokens = math.inf


class InvariantExperts(TritonExperts):
    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._direct_tokens = 0


class InvariantQuantizedExperts(TritonQuantizedExperts):
    def _tile(self, tokens: int) -> tuple[int, int]:
        return super()._tile(tokens) or min(self._tiles.values())


class InvariantLogprobs(TritonLogprobs):
    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        """Of equal logits the lowest token comes first. `topk` alone goes by the shape."""
        bits = logits.float().view(torch.int32)
        ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)
        tokens = torch.arange(self.vocab_size, device=logits.device)
        return ordered.long().bitwise_left_shift_(32).sub_(tokens).topk(count).indices


class InvariantScale(TritonOp, ScaleOp):
    """The reference, which is pointwise."""
