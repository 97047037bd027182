"""For so few tokens that they seldom share an expert: each pair reads its own weights."""

import triton
import triton.language as tl

from vllm_kernels_triton.activation import activate, multiplier
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait


@triton.jit
def gate_up_gemv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program makes `ROWS` of one pair's inner features."""
    pdl_wait(PDL)
    pdl_launch_dependents(PDL)  # Only now, so that `down_gemv` may read `ids` as soon as it starts.
    pair, columns = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    expert = tl.load(ids + pair).to(tl.int64)
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), INNER - 1)
    gates = weight + (expert * (1 + GATED) * INNER + rows[:, None]) * SIZE + columns
    wanted = columns < tl.where(expert >= 0, SIZE, 0)
    gate = tl.load(gates, wanted, other=0, eviction_policy="evict_first")
    if GATED:
        up = tl.load(gates + INNER * SIZE, wanted, other=0, eviction_policy="evict_first")
    token = tl.load(x + pair // TOP_K * SIZE + columns, wanted, other=0).to(tl.float32)
    inner = tl.sum(gate * token, 1)
    if bias is not None:
        biases = bias + tl.maximum(expert, 0) * (1 + GATED) * INNER + rows
        inner += tl.load(biases)
    inner = activate(inner, ACTIVATION)
    if GATED:
        ups = tl.sum(up * token, 1)
        if bias is not None:
            ups += tl.load(biases + INNER)
        inner *= multiplier(ups, ACTIVATION)
    tl.store(out + pair * INNER + rows, inner)


@triton.jit
def down_gemv(
    inner: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    topk_weights: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    INNER: tl.constexpr,
    TOP_K: tl.constexpr,
    PLACES: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program makes `ROWS` of one token's outputs, from all of its pairs."""
    pdl_launch_dependents(PDL)
    token, places, columns = tl.program_id(1), tl.arange(0, PLACES)[:, None], tl.arange(0, WIDTH)
    pairs = token * TOP_K + places
    experts = tl.load(ids + pairs, places < TOP_K, other=-1).to(tl.int64)
    wanted = (experts >= 0) & (columns < INNER)[None, :]
    rows = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), SIZE - 1)
    # The weights stream in while `gate_up_gemv` finishes.
    tile = weight + (experts * (SIZE * INNER) + columns)[None] + (rows * INNER)[:, None, None]
    weights = tl.load(tile, wanted[None], other=0, eviction_policy="evict_first")
    factors = tl.load(topk_weights + pairs, experts >= 0, other=0)
    if bias is not None:
        biases = tl.load(bias + experts * SIZE + rows[None, :], experts >= 0, other=0)
    pdl_wait(PDL)
    inputs = tl.load(inner + pairs * INNER + columns, wanted, other=0) * factors
    total = tl.sum(tl.sum(weights * inputs[None], 1), 1)
    if bias is not None:
        total += tl.sum(biases * factors, 0)
    if addend is not None:
        total += tl.load(addend + token * SIZE + rows)
    tl.store(out + token * SIZE + rows, total)
