"""Mamba-2's scan: token by token for requests that bring a few, and in chunks for prompts.

In both kernels a program owns some rows of one head's state, and holds them in registers from a
request's first token to its last. So a state is read once, and no chunk's state reaches memory.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import SSDOp, SSDWeights, StateLayout
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, prefetch_lines
from vllm_kernels_triton.state import NULL, SPAN_WORDS, read_span, request_lanes, softplus

_LOG2_E = tl.constexpr(math.log2(math.e))
_SEARCHED = tl.constexpr(128)  # Spans among which the prompts are looked for at once.
_FEW = 8  # Up to this many tokens of a request go one by one.
_PROMPT_LANES = 4  # Prompts worked on at once.
_STEP_CELLS = 1024  # Of a state, for one program. That is a single warp, which needs no barrier.
_MAX_SIZE = 256


@triton.jit
def _delta(dt: tl.tensor, bias: tl.tensor, LOW: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    delta = softplus(dt.to(tl.float32) + bias)
    if LOW is not None:
        delta = tl.where(delta < LOW, LOW, delta)
    if HIGH is not None:
        delta = tl.where(delta > HIGH, HIGH, delta)
    return delta


@triton.jit(do_not_specialize=["longest"])
def _ssd_steps(
    x: tl.tensor,
    dt: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    longest: tl.int32,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For requests of up to `longest` tokens. The grid is a head's rows, heads, requests."""
    pdl_launch_dependents(PDL)
    head, modes = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channels, shared = head * DIM + rows, head // (HEADS // GROUPS) * SIZE + modes
    cells, held = state + channels * SIZE + modes, (rows < DIM) & (modes < SIZE)
    a, d, bias = tl.load(A + head) * _LOG2_E, tl.load(D + head), tl.load(dt_bias + head)
    for number in range(tl.program_id(2), tl.load(span_count), tl.num_programs(2)):
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        if count <= longest:
            if PDL:
                first = (source * HEADS + head) * DIM + tl.program_id(0) * ROWS
                last = (source * HEADS + head + 1) * (DIM * SIZE) - 1
                lines = first * SIZE + tl.arange(0, ROWS * WIDTH // 32) * 32
                prefetch_lines(state + tl.minimum(lines, last))
            pdl_wait(PDL)
            begun = held & (rows < tl.where(source == NULL, 0, DIM))
            h = tl.load(cells + source * (HEADS * DIM * SIZE), begun, other=0)
            for part in range(tl.where(snapshot == NULL, 1, 0), 2):
                for done in range(part * mark, tl.where(part == 0, mark, count)):
                    time = token + done
                    value = tl.load(x + time * STRIDES[0] + channels, rows < DIM, other=0)
                    step = tl.load(dt + time * STRIDES[1] + head)
                    b = tl.load(B + time * STRIDES[2] + shared, modes < SIZE, other=0)
                    c = tl.load(C + time * STRIDES[3] + shared, modes < SIZE, other=0)
                    delta = _delta(step, bias, LOW, HIGH)
                    h = tl.exp2(delta * a) * h + (delta * value.to(tl.float32)) * b
                    result = tl.sum(h * c, 1, keep_dims=True) + d * value.to(tl.float32)
                    tl.store(out + time * (HEADS * DIM) + channels, result, rows < DIM)
                target = tl.where(part == 0, snapshot, slot)
                tl.store(cells + target * (HEADS * DIM * SIZE), h, held)
    pdl_wait(PDL)


@triton.jit
def _chunk(
    h: tl.tensor, x: tl.tensor, b: tl.tensor, c: tl.tensor, deltas: tl.tensor, a: tl.tensor
) -> tl.tuple:
    """A chunk's outputs, [tokens, rows], and the state after it, [modes, rows]."""
    times = tl.arange(0, deltas.shape[0])
    logs = tl.cumsum(deltas * a, 0)  # Of the decay since the chunk began. They only fall.
    # At token t, what token s wrote has the weight exp2(logs[t] + starts[s]). As a factor of its
    # own, each delta would be worked out again by every thread that holds one of its scores.
    starts = tl.where(deltas == 0, -float("inf"), tl.log2(tl.where(deltas == 0, 1, deltas)) - logs)
    gaps = tl.where(times[:, None] >= times, logs[:, None] + starts, -float("inf"))
    scores = tl.dot(c, b.T, input_precision="ieee") * tl.exp2(gaps)
    y = tl.dot(c, h.to(c.dtype), input_precision="ieee") * tl.exp2(logs)[:, None]
    y = tl.dot(scores.to(x.dtype), x, y, input_precision="ieee")
    whole = tl.min(logs, 0)
    written = x * tl.exp2(whole + starts)[:, None]
    return y, tl.dot(b.T, written.to(b.dtype), h * tl.exp2(whole), input_precision="ieee")


@triton.jit(do_not_specialize=["few"])
def _ssd_chunks(
    x: tl.tensor,
    dt: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    few: tl.int32,
    STRIDES: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For requests of more than `few` tokens, which the programs of the last axis take by turns."""
    pdl_launch_dependents(PDL)
    head, modes = tl.program_id(1), tl.arange(0, WIDTH)
    rows, members = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, CHUNK)
    channels, shared = head * DIM + rows, head // (HEADS // GROUPS) * SIZE + modes
    cells, held = state + channels * SIZE + modes[:, None], (rows < DIM) & (modes[:, None] < SIZE)
    a, d, bias = tl.load(A + head) * _LOG2_E, tl.load(D + head), tl.load(dt_bias + head)
    requests = tl.load(span_count)
    pdl_wait(PDL)
    for first in range(0, requests, _SEARCHED):
        numbers = first + tl.arange(0, _SEARCHED)
        counts = tl.load(spans + numbers * SPAN_WORDS + 1, numbers < requests, other=0)
        found = tl.cumsum((counts > few).to(tl.int32), 0)
        for prompt in range(tl.program_id(2), tl.max(found, 0), tl.num_programs(2)):
            number = first + tl.sum((found <= prompt).to(tl.int32), 0)
            token, count, slot, source, snapshot, mark = read_span(spans, number)
            begun = held & (rows < tl.where(source == NULL, 0, DIM))
            h = tl.load(cells + source * (HEADS * DIM * SIZE), begun, other=0)
            steps = dt + (token + members) * STRIDES[1] + head
            for part in range(tl.where(snapshot == NULL, 1, 0), 2):
                begin, end = part * mark, tl.where(part == 0, mark, count)
                # These are too narrow for the compiler's pipeline, so they are loaded a turn early.
                step = tl.load(steps + begin * STRIDES[1], begin + members < end, other=0)
                for done in range(begin, end, CHUNK):
                    live, ahead = done + members < end, done + CHUNK
                    deltas = tl.where(live, _delta(step, bias, LOW, HIGH), 0)
                    step = tl.load(steps + ahead * STRIDES[1], ahead + members < end, other=0)
                    times = token + done + members[:, None]
                    own, wanted = live[:, None] & (rows < DIM), live[:, None] & (modes < SIZE)
                    values = tl.load(x + times * STRIDES[0] + channels, own, other=0)
                    b = tl.load(B + times * STRIDES[2] + shared, wanted, other=0)
                    c = tl.load(C + times * STRIDES[3] + shared, wanted, other=0)
                    y, h = _chunk(h, values, b, c, deltas, a)
                    tl.store(out + times * (HEADS * DIM) + channels, y + d * values, own)
                target = tl.where(part == 0, snapshot, slot)
                tl.store(cells + target * (HEADS * DIM * SIZE), h, held)


class TritonSSD(TritonOp, SSDOp):
    capturable = True

    def refusal(self) -> str | None:
        return f"it takes states of at most {_MAX_SIZE}" if self.size > _MAX_SIZE else None

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        weights: SSDWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        inputs, out = (x, dt, B, C), x.new_empty(x.shape)
        arguments = *inputs, *weights, state, layout.device_spans, layout.device_count, out
        low, high = self.dt_limit
        width, dim = (max(16, triton.next_power_of_2(n)) for n in (self.size, self.head_dim))
        constants = self.tuning.launch | {
            "STRIDES": tuple(each.stride(0) for each in inputs),
            "HEADS": self.heads,
            "DIM": self.head_dim,
            "GROUPS": self.groups,
            "SIZE": self.size,
            "LOW": low if low > 0 else None,
            "HIGH": high if high < math.inf else None,
            "WIDTH": width,
        }
        has_prompts = not (layout.shape.decode_only or layout.shape.verifying)
        rows, longest = min(dim, _STEP_CELLS // width), _FEW if has_prompts else layout.shape.tokens
        grid = triton.cdiv(self.head_dim, rows), self.heads, request_lanes(layout)
        _ssd_steps[grid](*arguments, longest, ROWS=rows, num_warps=1, **constants)
        if has_prompts:
            # Chunks go one after another, so one prompt needs narrow programs to fill the card.
            rows, (b_bytes, stages) = min(dim, 32), (16384, 3) if self.tuning.ptx else (8192, 2)
            chunk = max(16, min(64, b_bytes // (width * x.itemsize)))
            grid = triton.cdiv(self.head_dim, rows), self.heads, _PROMPT_LANES
            _ssd_chunks[grid](
                *arguments, _FEW, ROWS=rows, CHUNK=chunk, num_stages=stages, **constants
            )
        return out
