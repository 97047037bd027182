"""Hyper-connections: reading a block's input from the streams, and adding its result to them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import HyperGateOp, HyperJoinOp, HyperMixOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_MAX_STREAMS = 8
_MAX_SPLITS = tl.constexpr(64)
_BLOCK = tl.constexpr(1024)  # Features of each stream, for a program.
_TOKENS, _DEPTH = tl.constexpr(16), tl.constexpr(64)  # A tile of the logits' matmul.


@triton.jit(do_not_specialize=["count"])
def _hyper_logits(
    streams: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    SIZE: tl.constexpr,
    LOGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`sums` is [tokens, splits, WIDTH]: a split's part of the logits, then its sum of squares."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    tokens = tl.program_id(0).to(tl.int64) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    columns, split, splits = tl.arange(0, WIDTH)[None, :], tl.program_id(1), tl.num_programs(1)
    total, squares = tl.zeros([_TOKENS, WIDTH], tl.float32), tl.zeros([_TOKENS, _DEPTH], tl.float32)
    for first in range(split * _DEPTH, SIZE, splits * _DEPTH):
        depth = first + tl.arange(0, _DEPTH)
        inside = (tokens < count) & (depth < SIZE)[None, :]
        x = tl.load(streams + tokens * SIZE + depth[None, :], inside, other=0).to(tl.float32)
        inside = (columns < LOGITS) & (depth < SIZE)[:, None]
        weights = tl.load(weight + columns * SIZE + depth[:, None], inside, other=0)
        total, squares = tl.dot(x, weights, total, input_precision=PRECISION), squares + x * x
    total = tl.where(columns == LOGITS, tl.sum(squares, 1, keep_dims=True), total)
    tl.store(sums + (tokens * splits + split) * WIDTH + columns, total, tokens < count)


@triton.jit
def _summed(
    sums: tl.tensor, splits: tl.tensor, columns: tl.tensor, live: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    parts = tl.arange(0, _MAX_SPLITS)[:, None]
    mask = (parts < splits) & live[None, :]
    return tl.sum(tl.load(sums + parts * WIDTH + columns[None, :], mask, other=0), 0)


@triton.jit(do_not_specialize=["splits"])
def _hyper_mix(
    streams: tl.tensor,
    sums: tl.tensor,
    bias: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    splits: tl.int32,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    LOGITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ITERATIONS: tl.constexpr,
    EPS: tl.constexpr,
    NORM_EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is tokens, features. One program past the features makes `post` and `comb`."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, i = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    sums += token * splits * WIDTH
    parts, real = tl.arange(0, _MAX_SPLITS), i < COUNT
    squares = tl.sum(tl.load(sums + parts * WIDTH + LOGITS, parts < splits, other=0))
    norm = tl.rsqrt(squares / (COUNT * SIZE) + NORM_EPS)
    if tl.program_id(1) * _BLOCK < SIZE:
        logits = _summed(sums, splits, i, real, WIDTH) * norm * tl.load(scales)
        pre = tl.sigmoid(logits + tl.load(bias + i, real, other=0)) + EPS
        features = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
        places = streams + (token * COUNT + i[:, None]) * SIZE + features[None, :]
        values = tl.load(places, real[:, None] & (features < SIZE)[None, :], other=0)
        tl.store(out + token * SIZE + features, tl.sum(values * pre[:, None], 0), features < SIZE)
    elif ITERATIONS:
        logits = _summed(sums, splits, COUNT + i, real, WIDTH) * norm * tl.load(scales + 1)
        tl.store(post + token * COUNT + i, logits + tl.load(bias + COUNT + i, real, other=0), real)
        flat = tl.arange(0, PADDED * PADDED)
        cells = 2 * COUNT + flat // PADDED * COUNT + flat % PADDED
        live = (flat // PADDED < COUNT) & (flat % PADDED < COUNT)
        raw = _summed(sums, splits, cells, live, WIDTH) * norm * tl.load(scales + 2)
        matrix = (raw + tl.load(bias + cells, live, other=0)).reshape(PADDED, PADDED)
        matrix = tl.where(real[None, :], matrix, float("-inf"))
        matrix = tl.exp(matrix - tl.max(matrix, 1, keep_dims=True))
        square = real[:, None] & real[None, :]
        matrix = tl.where(square, matrix / tl.sum(matrix, 1, keep_dims=True) + EPS, 0)
        matrix /= tl.sum(matrix, 0, keep_dims=True) + EPS
        for _ in range(ITERATIONS - 1):
            matrix /= tl.sum(matrix, 1, keep_dims=True) + EPS
            matrix /= tl.sum(matrix, 0, keep_dims=True) + EPS
        tl.store(comb + (token * COUNT + i[:, None]) * COUNT + i[None, :], matrix, square)


class TritonHyperMix(TritonOp, HyperMixOp):
    def refusal(self) -> str | None:
        return None if self.count <= _MAX_STREAMS else f"it takes up to {_MAX_STREAMS} streams"

    def __call__(
        self, streams: Tensor, weight: Tensor, bias: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, n, streams = len(streams), self.count, streams.contiguous()
        width = max(16, triton.next_power_of_2(len(weight) + 1))
        tiles, depths = triton.cdiv(tokens, _TOKENS.value), triton.cdiv(n * self.size, _DEPTH.value)
        splits = min(_MAX_SPLITS.value, depths, triton.cdiv(8 * self.tuning.sms, tiles))
        sums = streams.new_empty(tokens, splits, width, dtype=torch.float32)
        rounded = self.tuning.ptx and self.dtype != torch.float32  # TF32 holds 16-bit inputs.
        _hyper_logits[tiles, splits](
            streams,
            weight,
            sums,
            tokens,
            SIZE=n * self.size,
            LOGITS=len(weight),
            WIDTH=width,
            PRECISION="tf32" if rounded else "ieee",
            **self.tuning.launch,
        )
        out = streams.new_empty(tokens, self.size)
        post, comb = sums.new_empty(tokens, n), sums.new_empty(tokens, n, n)
        _hyper_mix[tokens, triton.cdiv(self.size, _BLOCK.value) + bool(self.iterations)](
            streams,
            sums,
            bias,
            scales,
            out,
            post,
            comb,
            splits,
            COUNT=n,
            PADDED=triton.next_power_of_2(n),
            SIZE=self.size,
            LOGITS=len(weight),
            WIDTH=width,
            ITERATIONS=self.iterations,
            EPS=self.eps,
            NORM_EPS=self.norm_eps,
            num_warps=2,
            **self.tuning.launch,
        )
        return out, post, comb


@triton.jit
def _hyper_gate(
    streams: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros([_BLOCK], tl.float32)
    for i in tl.static_range(COUNT):
        places = (token * COUNT + i) * SIZE + features
        gate = tl.sigmoid(tl.load(gates + places, features < SIZE, other=0).to(tl.float32))
        total += gate * tl.load(streams + places, features < SIZE, other=0)
    tl.store(out + token * SIZE + features, total, features < SIZE)


class TritonHyperGate(TritonOp, HyperGateOp):
    def __call__(self, streams: Tensor, gates: Tensor) -> Tensor:
        out = streams.new_empty(len(streams), self.size)
        _hyper_gate[len(out), triton.cdiv(self.size, _BLOCK.value)](
            streams.contiguous(), gates.contiguous(), out, self.count, self.size,
            **self.tuning.launch,
        )  # fmt: skip
        return out


@triton.jit
def _hyper_join(
    x: tl.tensor,
    streams: tl.tensor,
    post: tl.tensor,
    comb: tl.tensor,
    out: tl.tensor,
    POST_STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token, j = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)[:, None]
    features = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    inside, places = features < SIZE, token * (COUNT * SIZE) + features
    shares = tl.sigmoid(tl.load(post + token * POST_STRIDE + j, j < COUNT, other=0).to(tl.float32))
    total = 2 * shares * tl.load(x + token * SIZE + features, inside, other=0)
    if comb is None:
        total += tl.load(streams + places + j * SIZE, inside & (j < COUNT), other=0)
    else:
        for i in tl.static_range(COUNT):
            shares = tl.load(comb + (token * COUNT + i) * COUNT + j, j < COUNT, other=0)
            total += shares * tl.load(streams + places + i * SIZE, inside, other=0)
    tl.store(out + places + j * SIZE, total, inside & (j < COUNT))


class TritonHyperJoin(TritonOp, HyperJoinOp):
    def __call__(self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
        out = streams.new_empty(streams.shape)
        _hyper_join[len(out), triton.cdiv(self.size, _BLOCK.value)](
            x.contiguous(),
            streams.contiguous(),
            post,
            None if comb is None else comb.contiguous(),
            out,
            POST_STRIDE=post.stride(0),
            COUNT=self.count,
            PADDED=triton.next_power_of_2(self.count),
            SIZE=self.size,
            **self.tuning.launch,
        )
        return out
