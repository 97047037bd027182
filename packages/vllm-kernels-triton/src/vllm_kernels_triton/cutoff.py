"""Top-k, min-p and top-p as a search for a threshold, in place of a sort."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import CutoffOp
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait

_LANES = tl.constexpr(4096)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _block(row: tl.tensor, start: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Logits as float32, with NaN as minus infinity."""
    index = start + tl.arange(0, _LANES)
    values = tl.load(row + index, index < VOCAB, other=-_INF).to(tl.float32)
    return tl.maximum(values, -_INF, propagate_nan=tl.PropagateNan.NONE)


@triton.jit
def _weight(
    values: tl.tensor, row_max: tl.tensor, scale: tl.tensor, MASS: tl.constexpr
) -> tl.tensor:
    return tl.exp2((values - row_max) * scale) if MASS else tl.full(values.shape, 1, tl.float32)


@triton.jit
def _search(
    row: tl.tensor,
    maxima: tl.tensor,
    low: tl.tensor,
    row_max: tl.tensor,
    scale: tl.tensor,
    target: tl.tensor,
    VOCAB: tl.constexpr,
    MASS: tl.constexpr,
) -> tl.tensor:
    """The highest logit, from `low` up, at and above which the count or mass reaches `target`."""
    # The lanes' maxima give a lower bound without touching memory. It is usually the answer.
    weights, high = _weight(maxima, row_max, scale, MASS), row_max
    bounded = tl.sum(tl.where(maxima >= low, weights, 0)) >= target
    while bounded & (low < high):
        over = maxima > _between(low, high)
        if tl.sum(tl.where(over, weights, 0)) >= target:
            low = tl.min(tl.where(over, maxima, _INF))
        else:
            high = tl.max(tl.where(over, -_INF, maxima))
    high, pivot = row_max, tl.where(bounded, low, _between(low, row_max))
    while low < high:
        total = tl.zeros([_LANES], tl.float32)
        above, below = tl.full([_LANES], _INF, tl.float32), tl.full([_LANES], -_INF, tl.float32)
        for start in tl.range(0, VOCAB, _LANES, loop_unroll_factor=4):
            values = _block(row, start, VOCAB)
            over = values > pivot
            total += tl.where(over, _weight(values, row_max, scale, MASS), 0)
            above = tl.where(over, tl.minimum(above, values), above)
            below = tl.where(over, below, tl.maximum(below, values))
        if tl.sum(total) >= target:
            low = tl.min(above)
        else:
            high = tl.max(below)
        pivot = _between(low, high)
    return low


@triton.jit
def _between(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    middle = low / 2 + high / 2
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _cutoff(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    out: tl.tensor,
    VOCAB: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    i = tl.program_id(0)
    row = logits + i.to(tl.int64) * VOCAB
    temperature, top_k, top_p = tl.load(temperatures + i), tl.load(top_ks + i), tl.load(top_ps + i)
    scale = 1.4426950408889634 / tl.where(temperature > 0, temperature, 1)
    maxima = tl.full([_LANES], -_INF, tl.float32)
    for start in tl.range(0, VOCAB, _LANES, loop_unroll_factor=4):
        maxima = tl.maximum(maxima, _block(row, start, VOCAB))
    row_max = tl.max(maxima)
    low = tl.maximum(row_max + tl.log2(tl.load(min_ps + i)) / scale, -3e38)
    if (top_k > 0) & (top_k < VOCAB):
        low = _search(row, maxima, low, row_max, scale, top_k.to(tl.float32), VOCAB, False)
    if top_p < 1:
        mass = tl.zeros([_LANES], tl.float32)
        for start in tl.range(0, VOCAB, _LANES, loop_unroll_factor=4):
            values = _block(row, start, VOCAB)
            mass += tl.where(values >= low, _weight(values, row_max, scale, True), 0)
        target = tl.maximum(top_p * tl.sum(mass), 1e-30)
        low = _search(row, maxima, low, row_max, scale, target, VOCAB, True)
    tl.store(out + i, tl.minimum(low, row_max))


class TritonCutoff(TritonOp, CutoffOp):
    def __call__(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor:
        out = temperature.new_empty(len(logits))
        _cutoff[(len(logits),)](
            logits.contiguous(),
            temperature,
            top_k,
            top_p,
            min_p,
            out,
            VOCAB=self.vocab_size,
            num_warps=16,
            **self.tuning.launch,
        )
        return out
