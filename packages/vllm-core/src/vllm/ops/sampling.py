"""Ops on logits, which are [rows, vocabulary]. Other arguments hold one value a row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vllm.ops.base import Op

# Processed logits stay inside this, so that dividing by a temperature can't overflow.
LOGIT_LIMIT = 1e30
# Why a row's sample means nothing: every logit is minus infinity, or one is NaN or plus infinity.
NO_TOKEN_LEFT, NOT_FINITE = 1, 2


@dataclass(eq=False)
class PenaltyOp(Op):
    """Penalizes seen tokens, in place, in the rows `index` of float32 logits.

    `seen[rows[i], t]` is twice the count of `t` in the output, plus one if the prompt has it.
    `penalties[i]` is (repetition, frequency, presence).
    """

    vocab_size: int

    def __call__(
        self, logits: Tensor, index: Tensor, seen: Tensor, rows: Tensor, penalties: Tensor
    ) -> None:
        repetition, frequency, presence = penalties.T[..., None]
        values, seen = logits[index], seen[rows]
        scaled = torch.where(values > 0, values / repetition, values * repetition)
        scaled = scaled.clamp(-LOGIT_LIMIT, LOGIT_LIMIT)
        values = torch.where((seen > 0) & values.isfinite(), scaled, values)
        logits[index] = values - frequency * (seen >> 1) - presence * (seen > 1)


@dataclass(eq=False)
class MaskOp(Op):
    """Rules tokens out, in place, in the rows `index` of float32 logits.

    Bit `t % 32` of `masks[i, t // 32]` allows token `t`.
    """

    vocab_size: int

    def __call__(self, logits: Tensor, index: Tensor, masks: Tensor) -> None:
        bits = torch.arange(32, dtype=torch.int32, device=masks.device)
        allowed = (masks[..., None] >> bits & 1).flatten(1)[:, : self.vocab_size]
        logits[index] = logits[index].masked_fill(allowed == 0, -torch.inf)


@dataclass(eq=False)
class CutoffOp(Op):
    """The least logit that passes top-k and min-p, then top-p, as float32. Ties all pass."""

    vocab_size: int

    def __call__(
        self, logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor
    ) -> Tensor:
        ranked = logits.float().sort(descending=True).values
        last = torch.where(top_k > 0, top_k.clamp(max=self.vocab_size), self.vocab_size) - 1
        kept = ranked >= ranked.gather(1, last.long()[:, None])
        scale = torch.where(temperature > 0, temperature, 1)[:, None]
        weights = ((ranked - ranked[:, :1]) / scale).exp() * kept
        kept &= weights >= min_p[:, None]
        mass = (weights * kept).cumsum(1)
        kept &= (mass - weights < top_p[:, None] * mass[:, -1:]) | (top_p[:, None] >= 1)
        kept[:, 0] = True
        return ranked.masked_fill(~kept, torch.inf).amin(1)


@dataclass(eq=False)
class SampleOp(Op):
    """Samples an int32 token for each row, among the logits that reach its `cutoff`.

    It takes the argmax of `logit / temperature` plus Gumbel noise, or of the logits alone at
    temperature 0. The noise is a hash of the token and the row's two int32 `keys`, so a token
    depends on nothing else in the batch, and rounding in the logits rarely changes it.
    NaN is never sampled, and the lowest id wins a tie.
    """

    vocab_size: int

    def __call__(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        scores = logits.float()
        least = -torch.inf if cutoff is None else cutoff[:, None]
        scores = scores.where(scores >= least, -torch.inf)
        random = temperature > 0
        if random.any():
            scores[random] = scores[random] / temperature[random, None] + self._noise(keys[random])
        return scores.argmax(1).int()

    def checked(
        self, logits: Tensor, temperature: Tensor, keys: Tensor, cutoff: Tensor | None
    ) -> Tensor:
        """int32 [2, rows]: the tokens, then 0, `NO_TOKEN_LEFT` (1) or `NOT_FINITE` (2) for each.

        A kernel overrides it to find both in one pass over the logits.
        """
        peaks = logits.amax(1)
        faults = torch.where(peaks < torch.inf, NO_TOKEN_LEFT * peaks.isneginf(), NOT_FINITE)
        return torch.stack([self(logits, temperature, keys, cutoff), faults.int()])

    def _noise(self, keys: Tensor) -> Tensor:
        tokens = torch.arange(self.vocab_size, dtype=torch.int32, device=keys.device)
        bits = _mix(_mix(tokens + keys[:, :1]) ^ keys[:, 1:]) & 0x7FFFFFFF
        # Small values decide the argmax, and float32 keeps all their bits.
        uniform = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
        return -(-(-uniform).log1p()).log()


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer. The masks make the shifts unsigned."""
    x = (x ^ (x >> 16 & 0xFFFF)) * (0x85EBCA6B - 2**32)
    x = (x ^ (x >> 13 & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return x ^ (x >> 16 & 0xFFFF)


@dataclass(eq=False)
class LogprobsOp(Op):
    """Returns each row's float32 log-sum-exp, and int32 ranks from 1 for `tokens` [rows, n]."""

    vocab_size: int

    def __call__(self, logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        above = [(logits > column[:, None]).sum(1) for column in logits.gather(1, tokens.long()).T]
        return logits.logsumexp(1), torch.stack(above, 1).int() + 1

    def top_tokens(self, logits: Tensor, count: int) -> Tensor:
        """Each row's `count` best tokens, in order, as int64."""
        return logits.topk(count).indices
