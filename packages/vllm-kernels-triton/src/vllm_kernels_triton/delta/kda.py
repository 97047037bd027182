"""Kimi Delta Attention, one token after another, with the state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import KDAOp, StateLayout
from vllm_kernels_triton.delta.steps import inverse_length
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.state import NULL, read_span, request_lanes, softplus

_DIMS = 16, 32, 64, 128
_DECODE_ROWS, _PROMPT_ROWS = 16, 8  # Of a state, for a program. Prompts need more programs.


@triton.jit
def _kda_steps(
    qkv: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    STAGES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is `ROWS` rows of a head's state, requests."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    head = tl.program_id(0) // (DIM // ROWS)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]  # Among those of all heads.
    features = tl.arange(0, DIM)[None, :]
    columns, cells = head * DIM + features, state + rows * DIM + features
    size: tl.constexpr = HEADS * DIM * DIM
    rate, bias = tl.load(A + head), tl.load(dt_bias + columns)
    for number in range(tl.program_id(1), tl.load(span_count), tl.num_programs(1)):
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        begun = rows < tl.where(source == NULL, 0, HEADS * DIM)
        h = tl.load(cells + source * size, begun, other=0)
        for part in range(tl.where(snapshot == NULL, 1, 0), 2):
            for done in tl.range(part * mark, tl.where(part == 0, mark, count), num_stages=STAGES):
                time = token + done
                q = tl.load(qkv + time * QKV_STRIDE + columns)
                k = tl.load(qkv + time * QKV_STRIDE + HEADS * DIM + columns)
                v = tl.load(qkv + time * QKV_STRIDE + 2 * HEADS * DIM + rows)
                dt = tl.load(a + time * A_STRIDE + columns).to(tl.float32) + bias
                beta = tl.sigmoid(tl.load(b + time * B_STRIDE + head).to(tl.float32))
                q = q * (inverse_length(q)[:, None] * DIM**-0.5)
                k = k * inverse_length(k)[:, None]
                h *= tl.exp(FLOOR * tl.sigmoid(-rate * dt) if FLOOR else rate * softplus(dt))
                h += beta * (v - tl.sum(h * k, 1, keep_dims=True)) * k
                tl.store(out + time * (HEADS * DIM) + rows, tl.sum(h * q, 1, keep_dims=True))
            tl.store(cells + tl.where(part == 0, snapshot, slot) * size, h)


class TritonKDA(TritonOp, KDAOp):
    capturable = True

    def refusal(self) -> str | None:
        return None if self.dim in _DIMS else f"it takes heads of the sizes {_DIMS}"

    def __call__(
        self,
        qkv: Tensor,
        a: Tensor,
        b: Tensor,
        A: Tensor,
        dt_bias: Tensor,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        out, decodes = a.new_empty(a.shape), layout.shape.decode_only
        rows = _DECODE_ROWS if decodes else _PROMPT_ROWS
        _kda_steps[self.heads * self.dim // rows, request_lanes(layout)](
            qkv,
            a,
            b,
            A,
            dt_bias,
            state,
            layout.device_spans,
            layout.device_count,
            out,
            QKV_STRIDE=qkv.stride(0),
            A_STRIDE=a.stride(0),
            B_STRIDE=b.stride(0),
            HEADS=self.heads,
            DIM=self.dim,
            FLOOR=self.floor or 0,
            ROWS=rows,
            STAGES=1 if decodes else 3,
            num_warps=1,
            **self.tuning.launch,
        )
        return out
