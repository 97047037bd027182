"""Kimi Delta Attention: token by token with the state in registers, and prompts in chunks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import KDAOp, StateLayout
from vllm_kernels_triton.delta.kda_chunks import log_decays, solve_kda_chunks, walk_kda_chunks
from vllm_kernels_triton.delta.steps import inverse_length
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.state import NULL, read_span, request_lanes

_DIMS = 16, 32, 64, 128
_SHORT = 8  # Beside prompts, requests of up to this many tokens go one token at a time.
_PROMPT_LANES = 8  # Prompts that are walked at once.
_STEP_ROWS = 16  # Of a state, for one program.


@triton.jit(do_not_specialize=["longest"])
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
    longest: tl.int32,
    QKV_STRIDE: tl.constexpr,
    A_STRIDE: tl.constexpr,
    B_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    FLOOR: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is `ROWS` rows of a head's state, requests. It leaves out those past `longest`."""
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
        if count <= longest:
            begun = rows < tl.where(source == NULL, 0, HEADS * DIM)
            h = tl.load(cells + source * size, begun, other=0)
            for part in range(tl.where(snapshot == NULL, 1, 0), 2):
                for done in range(part * mark, tl.where(part == 0, mark, count)):
                    time = token + done
                    q = tl.load(qkv + time * QKV_STRIDE + columns)
                    k = tl.load(qkv + time * QKV_STRIDE + HEADS * DIM + columns)
                    v = tl.load(qkv + time * QKV_STRIDE + 2 * HEADS * DIM + rows)
                    dt = tl.load(a + time * A_STRIDE + columns).to(tl.float32) + bias
                    beta = tl.sigmoid(tl.load(b + time * B_STRIDE + head).to(tl.float32))
                    q = q * (inverse_length(q)[:, None] * DIM**-0.5)
                    k = k * inverse_length(k)[:, None]
                    h *= tl.exp(log_decays(dt, rate, FLOOR))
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
        out, spans = a.new_empty(a.shape), (layout.device_spans, layout.device_count)
        tokens, heads, dim = len(qkv), self.heads, self.dim
        prompts = not (layout.shape.decode_only or layout.shape.verifying)
        common = {"QKV_STRIDE": qkv.stride(0), "HEADS": heads, "DIM": dim} | self.tuning.launch
        gates = {"A_STRIDE": a.stride(0), "B_STRIDE": b.stride(0), "FLOOR": self.floor or 0}
        inputs, longest = (qkv, a, b, A, dt_bias), _SHORT if prompts else tokens
        _kda_steps[heads * dim // _STEP_ROWS, request_lanes(layout)](
            *inputs, state, *spans, out, longest, ROWS=_STEP_ROWS, num_warps=1, **gates, **common
        )
        if not prompts:
            return out
        wide = self.tuning.ptx and self.dtype.itemsize == 2  # Elsewhere registers would spill.
        chunk, rows = (32, min(64, dim)) if wide else (16, 16)
        solved = (
            qkv.new_empty(tokens, heads, 2, chunk),
            qkv.new_empty(tokens, heads, 3, dim),
            qkv.new_empty(tokens, heads, dim, dtype=torch.float32),
        )
        common |= {"SHORT": _SHORT, "CHUNK": chunk}
        lanes, levels = min(tokens, _PROMPT_LANES), chunk.bit_length() - 1
        solve_kda_chunks[heads, triton.cdiv(tokens, chunk) + lanes](
            *inputs, *spans, *solved, LEVELS=levels, num_stages=1, **gates, **common
        )
        stage = chunk * (3 * dim + rows + 2 * chunk) * self.dtype.itemsize
        stages = max(1, min(3, self.tuning.shared_bytes // stage))
        walk_kda_chunks[heads * dim // rows, lanes](
            qkv, *solved, state, *spans, out, ROWS=rows, STAGES=stages, **common
        )
        return out
