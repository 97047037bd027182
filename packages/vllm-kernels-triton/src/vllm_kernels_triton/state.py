"""The causal convolution and the selective scan.

A CUDA graph's grids are fixed, so programs stride over however many requests there are.
"""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import NULL_BLOCK, ConvolutionOp, ScanOp, ScanWeights, StateLayout
from vllm_kernels_triton.activation import TritonActivation, activate
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, prefetch_lines

NULL = tl.constexpr(NULL_BLOCK)
SPAN_WORDS = tl.constexpr(6)
_MIXED_LANES = 32  # Requests worked on at once, if some bring several tokens.
_TOKEN_LANES = 16  # Programs that share one such request's convolution.
_MAX_STATE = 256


def request_lanes(layout: StateLayout) -> int:
    most = len(layout.device_spans) // SPAN_WORDS.value
    return most if layout.shape.decode_only else min(most, _MIXED_LANES)


@triton.jit
def read_span(spans: tl.tensor, number: tl.tensor) -> tl.tuple:
    span = spans + number * SPAN_WORDS
    token, slot = tl.load(span).to(tl.int64), tl.load(span + 2).to(tl.int64)
    source, snapshot = tl.load(span + 3).to(tl.int64), tl.load(span + 4).to(tl.int64)
    return token, tl.load(span + 1), slot, source, snapshot, tl.load(span + 5)


@triton.jit
def _inputs(
    x: tl.tensor,
    history: tl.tensor,
    times: tl.tensor,
    mask: tl.tensor,
    earliest: tl.tensor,
    stride: tl.tensor,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A request's inputs at `times`, [n, 1]. Negative ones count back from the end of `history`."""
    new = tl.load(x + times.to(tl.int64) * stride, mask & (times >= 0), other=0)
    old = tl.load(history + times * CHANNELS, mask & (times < 0) & (times >= earliest), other=0)
    return tl.where(times < 0, old, new)


@triton.jit
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    stride: tl.int32,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    AGES: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is channels, requests, tokens. Only a request's first tile reads its old state."""
    pdl_launch_dependents(PDL)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = channels < CHANNELS
    kept: tl.constexpr = WIDTH - 1
    ends = state + kept * CHANNELS + channels
    for number in range(tl.program_id(1), tl.load(span_count), tl.num_programs(1)):
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        own, history = x + token * stride + channels, ends + source * (kept * CHANNELS)
        if PDL and TOKENS == 1:
            lines = tl.minimum(
                tl.program_id(0) * BLOCK + tl.arange(0, BLOCK // 32) * 32, CHANNELS - 1
            )
            for tap in tl.static_range(WIDTH):
                prefetch_lines(weight + tap * CHANNELS + lines)
                prefetch_lines(state + (source * kept + min(tap, kept - 1)) * CHANNELS + lines)
        pdl_wait(PDL)
        earliest = tl.where(source == NULL, 0, -kept)
        for tile in range(tl.program_id(2) * TOKENS, count, tl.num_programs(2) * TOKENS):
            times = tile + tl.arange(0, TOKENS)[:, None]
            mask, total = inside & (times < count), tl.zeros([TOKENS, BLOCK], tl.float32)
            for tap in tl.static_range(WIDTH):
                values = _inputs(own, history, times + tap - kept, mask, earliest, stride, CHANNELS)
                taps = tl.load(weight + tap * CHANNELS + channels, inside)
                total += values.to(tl.float32) * taps.to(tl.float32)
            if bias is not None:
                total += tl.load(bias + channels, inside)
            tl.store(out + (token + times) * CHANNELS + channels, activate(total, ACTIVATION), mask)
        if tl.program_id(2) == 0:
            ages = tl.arange(0, AGES)[:, None] - kept
            live = inside & (ages < 0)
            saved = inside & (ages < tl.where(snapshot == NULL, -kept, 0))
            last = _inputs(own, history, count + ages, live, earliest, stride, CHANNELS)
            marked = _inputs(own, history, mark + ages, saved, earliest, stride, CHANNELS)
            tl.debug_barrier()  # Other threads may still be reading the old state.
            tl.store(ends + (slot * kept + ages) * CHANNELS, last, live)
            tl.store(ends + (snapshot * kept + ages) * CHANNELS, marked, saved)
    pdl_wait(PDL)


class TritonConvolution(TritonOp, ConvolutionOp):
    capturable = True
    _TOKENS = 16

    def refusal(self) -> str | None:
        if not 2 <= self.width <= self._TOKENS:
            return f"it takes widths of 2 to {self._TOKENS}, not {self.width}"
        return self.activation and TritonActivation(self.activation, False, self.dtype).refusal()

    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, layout: StateLayout
    ) -> Tensor:
        out, single = x.new_empty(x.shape), layout.shape.decode_only
        block, tokens, lanes = (1024, 1, 1) if single else (128, self._TOKENS, _TOKEN_LANES)
        _convolve[triton.cdiv(self.channels, block), request_lanes(layout), lanes](
            x,
            weight,
            bias,
            state,
            layout.device_spans,
            layout.device_count,
            out,
            stride=x.stride(0),
            CHANNELS=self.channels,
            WIDTH=self.width,
            ACTIVATION=self.activation or "",
            AGES=triton.next_power_of_2(self.width - 1),
            BLOCK=block,
            TOKENS=tokens,
            **self.tuning.launch,
        )
        return out


@triton.jit
def _scan(
    x: tl.tensor,
    dt: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    gate: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    dt_bias: tl.tensor,
    state: tl.tensor,
    spans: tl.tensor,
    span_count: tl.tensor,
    out: tl.tensor,
    STRIDES: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program walks some channels of a request. `TOKENS` at a time, their loads can overlap."""
    pdl_launch_dependents(PDL)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    modes, members = tl.arange(0, WIDTH)[None, :], tl.arange(0, TOKENS)[None, :]
    inside, cells = channels < CHANNELS, channels * SIZE + modes
    held = inside & (modes < SIZE)
    a = tl.load(A + cells, held, other=0) * 1.4426950408889634  # In base 2.
    d, bias = tl.load(D + channels, inside), tl.load(dt_bias + channels, inside, other=0)
    pdl_wait(PDL)
    for number in range(tl.program_id(1), tl.load(span_count), tl.num_programs(1)):
        token, count, slot, source, snapshot, mark = read_span(spans, number)
        begun = inside & (modes < tl.where(source == NULL, 0, SIZE))
        h = tl.load(state + source * (CHANNELS * SIZE) + cells, begun, other=0)
        for part in range(tl.where(snapshot == NULL, 1, 0), 2):
            end = tl.where(part == 0, mark, count)
            for done in range(part * mark, end, TOKENS):
                times, mask = token + done + members, inside & (done + members < end)
                gates = tl.load(gate + times * STRIDES[4] + channels, mask).to(tl.float32)
                results = tl.zeros([BLOCK, TOKENS], tl.float32)
                for member in tl.static_range(TOKENS):
                    time = token + tl.minimum(done + member, end - 1)
                    value = tl.load(x + time * STRIDES[0] + channels, inside, other=0)
                    step = tl.load(dt + time * STRIDES[1] + channels, inside, other=0)
                    b = tl.load(B + time * STRIDES[2] + modes, modes < SIZE, other=0)
                    c = tl.load(C + time * STRIDES[3] + modes, modes < SIZE, other=0)
                    delta = tl.where(done + member < end, softplus(step + bias), 0)
                    h = tl.exp2(delta * a) * h + delta * value * b
                    result = tl.sum(h * c, 1, keep_dims=True) + d * value
                    results = tl.where(members == member, result, results)
                tl.store(out + times * CHANNELS + channels, results * activate(gates, "silu"), mask)
            target = tl.where(part == 0, snapshot, slot)
            tl.store(state + target * (CHANNELS * SIZE) + cells, h, held)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Steps are often near 0.001, where log(1 + y) loses most of its digits."""
    y = tl.exp(-tl.abs(x))
    series = y * (1 - y * (1 / 2 - y * (1 / 3 - y / 4)))
    return tl.maximum(x, 0) + tl.where(y < 0.03, series, tl.log(1 + y))


class TritonScan(TritonOp, ScanOp):
    capturable = True

    def refusal(self) -> str | None:
        return f"it takes states of at most {_MAX_STATE}" if self.size > _MAX_STATE else None

    def __call__(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        gate: Tensor,
        weights: ScanWeights,
        state: Tensor,
        layout: StateLayout,
    ) -> Tensor:
        inputs, out = (x, dt, B, C, gate), x.new_empty(x.shape)
        width = triton.next_power_of_2(self.size)
        # A prompt's tokens go one after another, so it is spread over more and smaller programs.
        cells, tokens, warps = (2048, 1, 4) if layout.shape.decode_only else (256, 8, 1)
        block = cells // width
        _scan[triton.cdiv(self.channels, block), request_lanes(layout)](
            *inputs,
            *weights,
            state,
            layout.device_spans,
            layout.device_count,
            out,
            STRIDES=tuple(each.stride(0) for each in inputs),
            CHANNELS=self.channels,
            SIZE=self.size,
            WIDTH=width,
            BLOCK=block,
            TOKENS=tokens,
            num_warps=warps,
            **self.tuning.launch,
        )
        return out
