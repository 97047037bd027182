"""Kimi Delta Attention on a prompt, as matmuls over chunks of its tokens.

It follows `chunks.py`, but each key feature has its own decay, which must then be inside the
matmuls. No one pair of factors exp(G[i]) and exp(-G[j]) will do, as the second overflows. So a
chunk is halved again and again. For i and j on either side of a cut, one factor is the decay from
j to the cut and the other from there to i, and neither is above one.
"""

import triton
import triton.language as tl

from vllm_kernels_triton.delta.chunks import exact_dot, find_chunk, unit_inverse
from vllm_kernels_triton.delta.steps import inverse_length
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.state import NULL, read_span, softplus

_LEAST_LOG = tl.constexpr(-1e4)  # Of a decay. float16 holds it.


@triton.jit
def log_decays(dt: tl.tensor, rate: tl.tensor, FLOOR: tl.constexpr) -> tl.tensor:
    return FLOOR * tl.sigmoid(-rate * dt) if FLOOR < 0 else rate * softplus(dt)


@triton.jit
def _decays(over: tl.tensor, logs: tl.tensor) -> tl.tensor:
    """For each token, the product of the decays of the tokens that its row of `over` marks."""
    return tl.exp(exact_dot(tl.where(over, 1.0, 0.0).to(logs.dtype), logs))


@triton.jit
def solve_kda_chunks(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    matrices: tl.tensor,
    decayed: tl.tensor,
    kept: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FLOOR: tl.constexpr,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is heads, chunks.

    `matrices` is as in `solve_chunks`. `decayed` is [tokens, HEADS, 3, DIM]: each query and key as
    they read the state, and the key as it writes. `kept` is [tokens, HEADS, DIM], and has a chunk's
    whole decay at its first token.
    """
    pdl_launch_dependents(PDL)
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, count_of_spans, index = tl.program_id(0), tl.load(span_count), tl.program_id(1)
    features = tl.arange(0, DIM)[None, :]
    i, j, columns = (
        tl.arange(0, CHUNK)[:, None],
        tl.arange(0, CHUNK)[None, :],
        head * DIM + features,
    )
    number, within, total = find_chunk(spans, count_of_spans, index, SHORT, CHUNK)
    pdl_wait(PDL)
    while index < total:
        token, count, _, _, _, mark = read_span(spans, number)
        after_mark = within - tl.cdiv(mark, CHUNK)
        first = tl.where(after_mark < 0, within * CHUNK, mark + after_mark * CHUNK)
        live, times = first + i < tl.where(after_mark < 0, mark, count), token + first + i
        q = tl.load(qkv + times * QKV_STRIDE + columns, live, other=0)
        k = tl.load(qkv + times * QKV_STRIDE + HEADS * DIM + columns, live, other=0)
        q = (q * (inverse_length(q)[:, None] * DIM**-0.5)).to(dtype)
        k = (k * inverse_length(k)[:, None]).to(dtype)
        dt = tl.load(a + times * A_STRIDE + columns, live, other=0) + tl.load(dt_bias + columns)
        logs = tl.where(live, log_decays(dt, tl.load(A + head), FLOOR), 0)
        whole = tl.exp(tl.sum(logs, 0, keep_dims=True))
        tl.store(kept + (token + first) * (HEADS * DIM) + columns, whole)
        logs = tl.maximum(logs, _LEAST_LOG, tl.PropagateNan.ALL)
        logs = logs.to(tl.float32 if dtype == tl.float32 else tl.float16)

        own = decayed + (times * HEADS + head) * (3 * DIM) + features
        since_start = _decays(j <= i, logs)
        tl.store(own, q * since_start, live)
        tl.store(own + DIM, k * since_start, live)
        tl.store(own + 2 * DIM, k * _decays(j > i, logs), live)
        scores = tl.where(i == j, exact_dot(q, k.T), 0)
        overlaps = tl.zeros([CHUNK, CHUNK], tl.float32)
        for level in range(LEVELS):
            cut = (i >> level | 1) << level  # The first token of its block's second half.
            factors = _decays((j >= cut) != (j > i), logs)
            keys, across = (k * factors).to(dtype), ((i ^ j) >> level == 1) & (i > j)
            overlaps = tl.where(across, exact_dot(keys, keys.T), overlaps)
            scores = tl.where(across, exact_dot((q * factors).to(dtype), keys.T), scores)
        beta = tl.sigmoid(tl.load(b + times * B_STRIDE + head, live, other=0).to(tl.float32))
        rows = matrices + (times * HEADS + head) * (2 * CHUNK) + j
        tl.store(rows, unit_inverse(beta * overlaps, dtype) * beta.T, live)
        tl.store(rows + CHUNK, scores, live)
        index += tl.num_programs(1)
        if index < total:
            number, within, total = find_chunk(spans, count_of_spans, index, SHORT, CHUNK)


@triton.jit
def walk_kda_chunks(
    qkv: tl.tensor,
    matrices: tl.tensor,
    decayed: tl.tensor,
    kept: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `walk_chunks`."""
    pdl_launch_dependents(PDL)
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, count_of_spans = tl.program_id(0) // (DIM // ROWS), tl.load(span_count)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # Among those of all heads.
    features = tl.arange(0, DIM)[None, :]
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    size: tl.constexpr = HEADS * DIM * DIM
    cells, values = rows[:, None] * DIM + features, i * QKV_STRIDE + 2 * HEADS * DIM + rows[None, :]
    own_matrices = (i * HEADS + head) * (2 * CHUNK) + j
    own_decayed = (i * HEADS + head) * (3 * DIM) + features
    index = tl.program_id(1)
    number, _, total = find_chunk(spans, count_of_spans, index, SHORT, 0)
    pdl_wait(PDL)
    while index < total:
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        begun = rows[:, None] < tl.where(source == NULL, 0, HEADS * DIM)
        h = tl.load(state + source * size + cells, begun, other=0)
        for part in range(tl.where(snapshot == NULL, 1, 0), 2):
            end = tl.where(part == 0, mark, count)
            for done in tl.range(part * mark, end, CHUNK, num_stages=STAGES):
                time, left = token + done, end - done
                inputs = decayed + time * (HEADS * 3 * DIM)
                solved = matrices + time * (HEADS * 2 * CHUNK)
                q = tl.load(inputs + own_decayed, i < left, other=0)
                reading = tl.load(inputs + DIM + own_decayed, i < left, other=0)
                writing = tl.load(inputs + 2 * DIM + own_decayed, i < left, other=0)
                v = tl.load(qkv + time * QKV_STRIDE + values, i < left, other=0)
                T = tl.load(solved + own_matrices, i < left, other=0)
                scores = tl.load(solved + CHUNK + own_matrices, i < left, other=0)
                whole = tl.load(kept + (time * HEADS + head) * DIM + features)

                rounded = h.to(dtype)
                U = exact_dot(
                    (-exact_dot(rounded, reading.T)).to(dtype), T.T, exact_dot(v.T, T.T)
                ).to(dtype)
                result = exact_dot(U, scores.T, exact_dot(rounded, q.T))
                places = out + time * (HEADS * DIM) + (j * (HEADS * DIM) + rows[:, None])
                tl.store(places, result, j < left)
                h = exact_dot(U, writing, h * whole)
            tl.store(state + tl.where(part == 0, snapshot, slot) * size + cells, h)
        index += tl.num_programs(1)
        if index < total:
            number, _, total = find_chunk(spans, count_of_spans, index, SHORT, 0)
