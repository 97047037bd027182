"""Drawing tokens and scoring them, with no sort and no wait for the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import LogprobsOp, SampleOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_BLOCK = tl.constexpr(2048)
_INF = tl.constexpr(float("inf"))
_BROKEN = tl.constexpr(1 << 30)  # Added to a block's token if it holds NaN or plus infinity.


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _log(x: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    if PTX:  # One instruction in place of twenty, and off by at most 2 ** -22.
        x = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:
        x = tl.log2(x)
    return x * 0.6931471805599453


@triton.jit
def _gumbel_noise(tokens: tl.tensor, keys: tl.tensor, PTX: tl.constexpr) -> tl.tensor:
    """The reference's Gumbel noise."""
    bits = _mix(_mix((tokens + tl.load(keys)).to(tl.uint32)) ^ tl.load(keys + 1).to(tl.uint32))
    uniform = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3)))
    return -_log(tl.where(uniform < 2.0**-6, series, -_log(1 - uniform, PTX)), PTX)


@triton.jit
def _argmax_of_block(
    logits: tl.tensor,
    temperatures: tl.tensor,
    keys: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    PTX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    row, block = tl.program_id(0), tl.program_id(1)
    tokens = block * _BLOCK + tl.arange(0, _BLOCK)
    scores = tl.load(logits + row.to(tl.int64) * VOCAB + tokens, tokens < VOCAB, other=-_INF)
    broken = tl.max(tl.where(scores < _INF, 0, _BROKEN))
    least = -_INF if cutoffs is None else tl.load(cutoffs + row)
    scores = tl.where(scores >= least, scores.to(tl.float32), -_INF)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        scores = scores * (1 / temperature) + _gumbel_noise(tokens, keys + 2 * row, PTX)
    best, place = tl.max(scores), row * tl.num_programs(1) + block
    tl.store(best_scores + place, best)
    tl.store(best_tokens + place, broken + tl.min(tl.where(scores == best, tokens, VOCAB - 1)))


@triton.jit
def _argmax_of_row(
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    out: tl.tensor,
    BLOCKS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    row = tl.program_id(0)
    places = row * BLOCKS + tl.minimum(tl.arange(0, WIDTH), BLOCKS - 1)
    scores, tokens = tl.load(best_scores + places), tl.load(best_tokens + places)
    best = tl.max(scores)
    tl.store(out + row, tl.min(tl.where(scores == best, tokens & (_BROKEN - 1), 2**31 - 1)))
    fault = tl.where(tl.max(tokens) >= _BROKEN, 2, (best == -_INF).to(tl.int32))
    tl.store(out + tl.num_programs(0) + row, fault)


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["tokens"])
def _logsumexp_and_rank(
    logits: tl.tensor,
    tokens: tl.tensor,
    lse: tl.tensor,
    ranks: tl.tensor,
    width: tl.int32,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_wait(PDL)
    place = tl.program_id(0)
    row = place // width
    logits += row.to(tl.int64) * VOCAB
    own = tl.load(logits + tl.load(tokens + place)).to(tl.float32)
    maxima, sums = tl.full([BLOCK], -3e38, tl.float32), tl.zeros([BLOCK], tl.float32)
    above = tl.zeros([BLOCK], tl.int32)
    for start in range(0, VOCAB, BLOCK):
        index = start + tl.arange(0, BLOCK)
        values = tl.load(logits + index, index < VOCAB, other=-_INF).to(tl.float32)
        new_max = tl.maximum(maxima, values)
        sums, maxima = sums * tl.exp(maxima - new_max) + tl.exp(values - new_max), new_max
        above += (values > own).to(tl.int32)
    row_max = tl.max(maxima)
    tl.store(lse + row, row_max + tl.log(tl.sum(sums * tl.exp(maxima - row_max))))
    tl.store(ranks + place, 1 + tl.sum(above))


class TritonSample(TritonOp, SampleOp):
    def __call__(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        return self.checked(logits, temperature, keys, cutoff)[0]

    def checked(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        rows, blocks = len(logits), -(-self.vocab_size // _BLOCK.value)
        best = temperature.new_empty(rows, blocks), keys.new_empty(rows, blocks)
        out, launch = keys.new_empty(2, rows), self.tuning.launch
        _argmax_of_block[rows, blocks](
            logits.contiguous(),
            temperature,
            keys,
            cutoff,
            *best,
            VOCAB=self.vocab_size,
            PTX=self.tuning.ptx,
            **launch,
        )
        _argmax_of_row[(rows,)](*best, out, blocks, 1 << (blocks - 1).bit_length(), **launch)
        return out


class TritonLogprobs(TritonOp, LogprobsOp):
    def __call__(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        lse = logits.new_empty(len(logits), dtype=torch.float32)
        ranks = tokens.new_empty(tokens.shape)
        _logsumexp_and_rank[(tokens.numel(),)](
            logits.contiguous(),
            tokens,
            lse,
            ranks,
            width=tokens.shape[1],
            VOCAB=self.vocab_size,
            BLOCK=8192,
            num_warps=16,
            **self.tuning.launch,
        )
        return lse, ranks
