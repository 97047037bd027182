"""Penalties and masks, applied to logits in place."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import LOGIT_LIMIT, MaskOp, PenaltyOp
from vllm_kernels_triton.launch import TritonOp

_BLOCK = tl.constexpr(2048)
_LIMIT = tl.constexpr(LOGIT_LIMIT)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _penalize(
    logits: tl.tensor,
    index: tl.tensor,
    seen: tl.tensor,
    rows: tl.tensor,
    penalties: tl.tensor,
    VOCAB: tl.constexpr,
) -> None:
    i, tokens = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    marks = tl.load(seen + tl.load(rows + i).to(tl.int64) * VOCAB + tokens, tokens < VOCAB, other=0)
    places = logits + tl.load(index + i).to(tl.int64) * VOCAB + tokens
    values = tl.load(places, marks > 0, other=0)
    repetition = tl.load(penalties + 3 * i)
    frequency, presence = tl.load(penalties + 3 * i + 1), tl.load(penalties + 3 * i + 2)
    scaled = tl.where(values > 0, tl.div_rn(values, repetition), values * repetition)
    values = tl.where(tl.abs(values) < _INF, tl.clamp(scaled, -_LIMIT, _LIMIT), values)
    tl.store(
        places, values - frequency * (marks >> 1) - tl.where(marks > 1, presence, 0), marks > 0
    )


@triton.jit
def _mask(logits: tl.tensor, index: tl.tensor, masks: tl.tensor, VOCAB: tl.constexpr) -> None:
    i, tokens = tl.program_id(0), tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    words = tl.load(masks + i * ((VOCAB + 31) // 32) + tokens // 32, tokens < VOCAB, other=-1)
    places = logits + tl.load(index + i).to(tl.int64) * VOCAB + tokens
    values = tl.load(places, tokens < VOCAB)
    tl.store(places, tl.where((words >> (tokens % 32)) & 1 == 1, values, -_INF), tokens < VOCAB)


class TritonPenalty(TritonOp, PenaltyOp):
    def __call__(
        self, logits: Tensor, index: Tensor, seen: Tensor, rows: Tensor, penalties: Tensor
    ) -> None:
        grid = len(index), triton.cdiv(self.vocab_size, _BLOCK.value)
        _penalize[grid](logits, index, seen, rows, penalties, self.vocab_size)


class TritonMask(TritonOp, MaskOp):
    def __call__(self, logits: Tensor, index: Tensor, masks: Tensor) -> None:
        grid = len(index), triton.cdiv(self.vocab_size, _BLOCK.value)
        _mask[grid](logits, index, masks, self.vocab_size)
