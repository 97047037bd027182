"""Kernels for the ops on logits."""

import torch
from torch import Tensor

from vllm.api import CutoffOp, LogprobsOp, MaskOp, PenaltyOp, SampleOp
from vllm_cpu import _native
from vllm_cpu.runtime import NativeOp


class CpuPenalty(NativeOp, PenaltyOp):
    def __call__(
        self, logits: Tensor, index: Tensor, seen: Tensor, rows: Tensor, penalties: Tensor
    ) -> None:
        self.runtime.run(_native.penalize, logits, index, seen, rows, penalties)


class CpuMask(NativeOp, MaskOp):
    def __call__(self, logits: Tensor, index: Tensor, masks: Tensor) -> None:
        self.runtime.run(_native.mask, logits, index, masks.contiguous())


class CpuCutoff(NativeOp, CutoffOp):
    def __call__(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor:
        out = self.runtime.empty(logits.shape[:1], torch.float32)
        self.runtime.run(_native.cutoff, out, logits.contiguous(), temperature, top_k, top_p, min_p)
        return out


class CpuSample(NativeOp, SampleOp):
    def __call__(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        return self.checked(logits, temperature, keys, cutoff)[0]

    def checked(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        out = self.runtime.empty((2, len(logits)), torch.int32)
        self.runtime.run(_native.sample, out, logits.contiguous(), temperature, keys, cutoff)
        return out


class CpuLogprobs(NativeOp, LogprobsOp):
    def __call__(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        totals = self.runtime.empty(logits.shape[:1], torch.float32)
        ranks = self.runtime.empty(tokens.shape, torch.int32)
        self.runtime.run(_native.score, totals, ranks, logits.contiguous(), tokens)
        return totals, ranks

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        """The lowest id wins a tie, whatever `count` is, which the batch's other requests set."""
        out = self.runtime.empty((logits.shape[0], count), torch.int32)
        self.runtime.run(_native.likeliest, out, logits.contiguous())
        return out.long()
