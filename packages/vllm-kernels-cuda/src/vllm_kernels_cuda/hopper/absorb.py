"""The matmuls on either side of `cross.cu`. `weight` makes all heads' keys, and then their values.

The keys' bias would add the same to all of a query's scores, so it is left out.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.tuning import Tuning

_DIM, _STEP = tl.constexpr(64), tl.constexpr(128)
_SCALE = tl.constexpr(math.log2(math.e) / math.sqrt(_DIM.value))
_TOKENS, _ROWS, _COLUMNS = tl.constexpr(64), tl.constexpr(32), tl.constexpr(32)


@triton.jit(do_not_specialize=["count"])
def _absorb_keys(
    queries: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    head, columns = tl.program_id(1), tl.program_id(2) * _STEP + tl.arange(0, _STEP)[None, :]
    own = head * _DIM + tl.arange(0, _DIM)
    matrix = tl.load(weight + own[:, None] * SIZE + columns)
    pdl_wait(PDL)
    x = tl.load(queries + tokens * HEADS * _DIM + own[None, :], tokens < count, other=0)
    places = out + (tokens * HEADS + head) * SIZE + columns
    tl.store(places, tl.dot(x, matrix) * _SCALE, tokens < count)


@triton.jit(do_not_specialize=["count", "splits"])
def _merge_values(
    sums: tl.tensor,
    lse: tl.tensor,
    slots: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program's rows are the splits of a few tokens, each padded to `SPLITS`."""
    pdl_launch_dependents(PDL)
    few: tl.constexpr = _ROWS // SPLITS
    head, rows = tl.program_id(1), tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    own = head * _DIM + tl.program_id(2) * _COLUMNS + tl.arange(0, _COLUMNS)
    tokens, split = rows // SPLITS, rows % SPLITS
    real = (tl.load(slots + tokens, tokens < count, other=0) != 0) & (split < splits)
    places, steps = (tokens * splits + split) * HEADS + head, tl.arange(0, _STEP)
    pdl_wait(PDL)
    logs = tl.load(lse + places, real, other=-1e30).reshape(few, SPLITS)
    values = tl.zeros([_ROWS, _COLUMNS], tl.float32)
    for first in range(0, SIZE, _STEP):
        x = tl.load(sums + places[:, None] * SIZE + first + steps[None, :], real[:, None], other=0)
        matrix = tl.load(weight + (HEADS * _DIM + own[None, :]) * SIZE + first + steps[:, None])
        values = tl.dot(x, matrix, values)
    shares = tl.exp2(logs - tl.max(logs, 1, keep_dims=True))
    shares /= tl.sum(shares, 1, keep_dims=True)
    merged = tl.sum(values.reshape(few, SPLITS, _COLUMNS) * shares[:, :, None], 1)
    if bias is not None:
        merged += tl.load(bias + HEADS * _DIM + own)[None, :]
    written = tl.program_id(0).to(tl.int64) * few + tl.arange(0, few)[:, None]
    tl.store(out + written * HEADS * _DIM + own[None, :], merged, written < count)


def absorb_keys(queries: Tensor, weight: Tensor, heads: int, tuning: Tuning) -> Tensor:
    """[tokens, heads, size], whose products with features are the scores, in base 2."""
    count, size = len(queries), weight.shape[1]
    out = queries.new_empty(count, heads, size)
    grid = triton.cdiv(count, _TOKENS.value), heads, size // _STEP.value
    _absorb_keys[grid](queries.contiguous(), weight, out, count, heads, size, **tuning.launch)
    return out


def merge_values(
    sums: Tensor, lse: Tensor, slots: Tensor, weight: Tensor, bias: Tensor | None, tuning: Tuning
) -> Tensor:
    """From each split's weighted mean of features, [tokens, splits, heads, size], to the result."""
    count, splits, heads, size = sums.shape
    out, padded = sums.new_empty(count, heads * _DIM.value), triton.next_power_of_2(splits)
    grid = triton.cdiv(count * padded, _ROWS.value), heads, _DIM.value // _COLUMNS.value
    tensors = sums, lse, slots, weight, bias, out
    _merge_values[grid](*tensors, count, splits, heads, size, padded, num_stages=5, **tuning.launch)
    return out
