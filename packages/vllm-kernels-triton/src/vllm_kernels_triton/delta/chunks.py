"""The delta rule on a prompt, as matmuls over chunks of its tokens (Yang et al., 2024).

Let S be the state before a chunk, G the running sum of its tokens' log decays, and D[i, j] the
decay exp(G[i] - G[j]) from token j to a later one. The rule adds `outer(U[i], K[i])` for token i:

    T = inverse(I + beta[:, None] * strictly_lower(K @ K.T * D))
    U = T @ (beta[:, None] * (V - exp(G)[:, None] * K @ S.T))
    out = exp(G)[:, None] * Q @ S.T + lower(Q @ K.T * D) @ U
    S = exp(G[-1]) * S + U.T @ (D[-1][:, None] * K)

`solve_chunks` works out all that needs no S, for all chunks at once. `walk_chunks` then takes S
through a request's chunks. Both read queries and keys as they came, and divide by their lengths
afterward. A request's chunks start at its first token, and again at its mark.
"""

import triton
import triton.language as tl

from vllm_kernels_triton.delta.steps import inverse_length
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.state import NULL, SPAN_WORDS, read_span, softplus

_SEARCHED = tl.constexpr(256)  # Spans at a time.


@triton.jit
def find_chunk(
    spans: tl.tensor, count: tl.tensor, index: tl.tensor, SHORT: tl.constexpr, CHUNK: tl.constexpr
) -> tl.tuple:
    """Counts the chunks of the spans that aren't short, or with no `CHUNK`, those spans themselves.

    Returns the span that has the one at `index`, its place in that span, and how many there are.
    """
    number, within, total = 0, 0, 0
    for first in range(0, count, _SEARCHED):
        numbers = first + tl.arange(0, _SEARCHED)
        tokens = tl.load(spans + numbers * SPAN_WORDS + 1, numbers < count, other=0)
        sizes = (tokens > SHORT).to(tl.int32)
        if CHUNK:
            marks = tl.load(spans + numbers * SPAN_WORDS + 5, numbers < count, other=0)
            sizes *= tl.cdiv(marks, CHUNK) + tl.cdiv(tokens - marks, CHUNK)
        places = index - (total + tl.cumsum(sizes) - sizes)
        found = (places >= 0) & (places < sizes)
        number += tl.sum(tl.where(found, numbers, 0))
        within += tl.sum(tl.where(found, places, 0))
        total += tl.sum(sizes)
    return number, within, total


@triton.jit
def exact_dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def unit_inverse(lower: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Of I + `lower`. Each round joins the inverses of diagonal blocks, two by two.

    No entry is larger than one, so 16-bit models take float16, for its precision.
    """
    size: tl.constexpr = lower.shape[0]
    i, j = tl.arange(0, size)[:, None], tl.arange(0, size)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0))
    lower = lower.to(tl.float32 if DTYPE == tl.float32 else tl.float16)  # noqa: SIM300
    for level in tl.static_range(1, 6):
        if (1 << level) < size:
            corners = tl.where((i ^ j) >> level == 1, -lower, 0).to(lower.dtype)
            blocks = inverse.to(lower.dtype)
            inverse = exact_dot(exact_dot(blocks, corners).to(lower.dtype), blocks, inverse)
    return inverse


@triton.jit(do_not_specialize=["pitch"])
def solve_chunks(
    qkv: tl.tensor,
    ba: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    pitch: tl.int32,
    QKV_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is key heads, chunks.

    `matrices` is [tokens, HEADS, 2, CHUNK], for each token's rows of T * beta and of the masked
    scores. `factors` is [HEADS, 4, pitch], for what its key and query are scaled by as they read S,
    what its key is scaled by as it writes, and exp(G).
    """
    pdl_launch_dependents(PDL)
    key_head, count_of_spans = tl.program_id(0), tl.load(span_count)
    members, features = tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
    i, j = members[:, None], members[None, :]
    index = tl.program_id(1)
    number, within, total = find_chunk(spans, count_of_spans, index, SHORT, CHUNK)
    pdl_wait(PDL)
    while index < total:
        token, count, _, _, _, mark = read_span(spans, number)
        after_mark = within - tl.cdiv(mark, CHUNK)
        first = tl.where(after_mark < 0, within * CHUNK, mark + after_mark * CHUNK)
        live = first + members < tl.where(after_mark < 0, mark, count)
        times = token + first + members
        queries = qkv + times[:, None] * QKV_STRIDE + key_head * KEY_DIM + features
        q = tl.load(queries, live[:, None], other=0)
        k = tl.load(queries + KEY_HEADS * KEY_DIM, live[:, None], other=0)
        q_scale, k_scale = inverse_length(q) * KEY_DIM**-0.5, inverse_length(k)
        overlaps = tl.where(i > j, exact_dot(k, k.T) * k_scale[:, None] * k_scale[None, :], 0)
        scores = tl.where(i >= j, exact_dot(q, k.T) * q_scale[:, None] * k_scale[None, :], 0)
        for member in range(HEADS // KEY_HEADS):
            head = key_head * (HEADS // KEY_HEADS) + member
            b = tl.load(ba + times * BA_STRIDE + head, live, other=0).to(tl.float32)
            a = tl.load(ba + times * BA_STRIDE + HEADS + head, live, other=0).to(tl.float32)
            if A is not None:
                b, a = tl.sigmoid(b), tl.load(A + head) * softplus(a + tl.load(dt_bias + head))
            beta, logs = tl.where(live, b, 0), tl.where(live, a, 0)
            G = tl.cumsum(logs)
            decays = tl.exp(tl.minimum(G[:, None] - G[None, :], 0))
            rows = matrices + (times[:, None] * HEADS + head) * (2 * CHUNK) + j
            tl.store(rows + CHUNK, scores * decays, live[:, None])
            T = unit_inverse(beta[:, None] * overlaps * decays, q.dtype)
            tl.store(rows, T * beta[None, :], live[:, None])
            own, kept = factors + head * 4 * pitch + times, tl.exp(G)
            tl.store(own, kept * k_scale, live)
            tl.store(own + pitch, kept * q_scale, live)
            tl.store(own + 2 * pitch, tl.exp(tl.min(G) - G) * k_scale, live)
            tl.store(own + 3 * pitch, kept, live)
        index += tl.num_programs(1)
        if index < total:
            number, within, total = find_chunk(spans, count_of_spans, index, SHORT, CHUNK)


@triton.jit(do_not_specialize=["pitch"])
def walk_chunks(
    qkv: tl.tensor,
    matrices: tl.tensor,
    factors: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    pitch: tl.int32,
    QKV_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    SHORT: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is `ROWS` rows of a head's state, requests.

    Everything is transposed, with tokens along columns. What depends on the state is then each
    matmul's left operand, which tensor cores take from registers.
    """
    pdl_launch_dependents(PDL)
    dtype: tl.constexpr = qkv.dtype.element_ty
    head, count_of_spans = tl.program_id(0) // (VALUE_DIM // ROWS), tl.load(span_count)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)  # Among those of all heads.
    members, features = tl.arange(0, CHUNK), tl.arange(0, KEY_DIM)[None, :]
    i, j = members[:, None], members[None, :]
    size: tl.constexpr = HEADS * VALUE_DIM * KEY_DIM
    cells = rows[:, None] * KEY_DIM + features
    queries = i * QKV_STRIDE + head // (HEADS // KEY_HEADS) * KEY_DIM + features
    values = i * QKV_STRIDE + 2 * KEY_HEADS * KEY_DIM + rows[None, :]
    own_matrices = (i * HEADS + head) * (2 * CHUNK) + j
    index = tl.program_id(1)
    number, _, total = find_chunk(spans, count_of_spans, index, SHORT, 0)
    pdl_wait(PDL)
    while index < total:
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        begun = rows[:, None] < tl.where(source == NULL, 0, HEADS * VALUE_DIM)
        h = tl.load(state + source * size + cells, begun, other=0)
        for part in range(tl.where(snapshot == NULL, 1, 0), 2):
            end = tl.where(part == 0, mark, count)
            for done in tl.range(part * mark, end, CHUNK, num_stages=STAGES):
                time, left = token + done, end - done
                inputs, solved = qkv + time * QKV_STRIDE, matrices + time * (HEADS * 2 * CHUNK)
                own = factors + head * 4 * pitch + time
                q = tl.load(inputs + queries, i < left, other=0)
                k = tl.load(inputs + KEY_HEADS * KEY_DIM + queries, i < left, other=0)
                v = tl.load(inputs + values, i < left, other=0)
                T = tl.load(solved + own_matrices, i < left, other=0)
                scores = tl.load(solved + CHUNK + own_matrices, i < left, other=0)
                key_reads = tl.load(own + j, j < left, other=0)
                query_reads = tl.load(own + pitch + j, j < left, other=0)
                writes = tl.load(own + 2 * pitch + j, j < left, other=0)
                kept = tl.load(own + 3 * pitch + tl.minimum(left, CHUNK) - 1)

                rounded = h.to(dtype)
                U = exact_dot(
                    (exact_dot(rounded, k.T) * -key_reads).to(dtype), T.T, exact_dot(v.T, T.T)
                )
                result = exact_dot(U.to(dtype), scores.T, exact_dot(rounded, q.T) * query_reads)
                places = (
                    out + time * (HEADS * VALUE_DIM) + (j * (HEADS * VALUE_DIM) + rows[:, None])
                )
                tl.store(places, result, j < left)
                if dtype == tl.float16:  # U could overflow, divided by a short key's length.
                    h = exact_dot(U.to(dtype), (k * writes.T).to(dtype), h * kept)
                else:
                    h = exact_dot((U * writes).to(dtype), k, h * kept)
            tl.store(state + tl.where(part == 0, snapshot, slot) * size + cells, h)
        index += tl.num_programs(1)
        if index < total:
            number, _, total = find_chunk(spans, count_of_spans, index, SHORT, 0)
