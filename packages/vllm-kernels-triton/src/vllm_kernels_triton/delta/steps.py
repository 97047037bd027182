"""The delta rule, one token after another, with the state in registers."""

import triton
import triton.language as tl

from vllm.api import DeltaRuleOp
from vllm_kernels_triton.activation import activate
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait, prefetch_lines
from vllm_kernels_triton.state import NULL, read_span, softplus

_L2_EPS = tl.constexpr(DeltaRuleOp.L2_EPS)


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """Of each row."""
    x = x.to(tl.float32)
    return tl.rsqrt(tl.sum(x * x, 1) + _L2_EPS)


@triton.jit(do_not_specialize=["longest"])
def delta_steps(
    qkv: tl.tensor,
    gate: tl.tensor,
    ba: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    gains: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    longest: tl.int32,
    QKV_STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    BA_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EPS: tl.constexpr,
    ROWS: tl.constexpr,
    NORMED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is `ROWS` rows of a head's state, requests. The norm needs all of a head's.

    It leaves out the requests that bring more than `longest` tokens. Without `A`, `ba` has beta
    and the log of the decay themselves.
    """
    pdl_launch_dependents(PDL)
    head, count_of_spans = tl.program_id(0) // (VALUE_DIM // ROWS), tl.load(span_count)
    first = tl.program_id(0) % (VALUE_DIM // ROWS) * ROWS
    rows, columns = first + tl.arange(0, ROWS)[:, None], tl.arange(0, KEY_DIM)[None, :]
    size: tl.constexpr = VALUE_DIM * KEY_DIM
    state += head * size
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + columns
    values = qkv + 2 * KEY_HEADS * KEY_DIM + head * VALUE_DIM + rows
    if A is not None:
        rate, bias = tl.load(A + head), tl.load(dt_bias + head)
    if NORMED:
        gamma = tl.load(gains + rows)
    if PDL and NORMED:  # noqa: SIM102 - Only the first is a constant.
        if tl.program_id(1) < count_of_spans:
            own = state + read_span(spans, tl.program_id(1))[3] * (HEADS * size)
            prefetch_lines(own + tl.arange(0, size // 32) * 32)
    pdl_wait(PDL)
    cells = state + rows * KEY_DIM + columns
    for number in range(tl.program_id(1), count_of_spans, tl.num_programs(1)):
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        if count <= longest:
            begun = rows < tl.where(source == NULL, 0, VALUE_DIM)
            h = tl.load(cells + source * (HEADS * size), begun, other=0)
            for part in range(tl.where(snapshot == NULL, 1, 0), 2):
                for done in range(part * mark, tl.where(part == 0, mark, count)):
                    time = token + done
                    q = tl.load(queries + time * QKV_STRIDE)
                    k = tl.load(queries + time * QKV_STRIDE + KEY_HEADS * KEY_DIM)
                    v = tl.load(values + time * QKV_STRIDE)
                    b = tl.load(ba + time * BA_STRIDE + head).to(tl.float32)
                    a = tl.load(ba + time * BA_STRIDE + HEADS + head).to(tl.float32)
                    if NORMED:
                        gates = tl.load(gate + time * GATE_STRIDE + head * VALUE_DIM + rows)
                    q = q * (inverse_length(q)[:, None] * KEY_DIM**-0.5)
                    k = k * inverse_length(k)[:, None]
                    if A is not None:
                        b, a = tl.sigmoid(b), rate * softplus(a + bias)
                    h *= tl.exp(a)
                    h += b * (v - tl.sum(h * k, 1, keep_dims=True)) * k
                    result = tl.sum(h * q, 1, keep_dims=True)
                    if NORMED:
                        result *= tl.rsqrt(tl.sum(result * result) / VALUE_DIM + EPS)
                        result *= gamma * activate(gates.to(tl.float32), "silu")
                    tl.store(out + (time * HEADS + head) * VALUE_DIM + rows, result)
                tl.store(cells + tl.where(part == 0, snapshot, slot) * (HEADS * size), h)
