"""Log-probabilities and ranks of chosen tokens, and of the likeliest ones."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from vllm.ops.sampling import LogprobsOp
from vllm.platform import Platform
from vllm.types.messages import TokenLogprobs

Scores = Callable[[], list[TokenLogprobs]]  # Waits for the device.

_SLICE_ELEMENTS = 1 << 24  # Bounds the memory that scoring takes.


class Logprobs:
    def __init__(self, platform: Platform, op: LogprobsOp, normalize: bool = True) -> None:
        """Unless `normalize`, a score is the logit itself."""
        self.platform, self._op, self._normalize = platform, op, normalize

    def score(
        self,
        logits: Callable[[slice], Tensor],
        tokens: Tensor,
        tops: Sequence[int],
        extras: Sequence[tuple[int, ...]],
    ) -> Scores:
        """Score `tokens[i]`, the `tops[i]` likeliest tokens and `extras[i]`, a slice at a time.

        All logprobs of a row are NaN unless its greatest logit is finite.
        """
        step = max(1, _SLICE_ELEMENTS // self._op.vocab_size)
        parts = (slice(start, start + step) for start in range(0, len(tops), step))
        waits = [
            self._score(logits(part), tokens[part], tops[part], extras[part]) for part in parts
        ]
        return lambda: [scores for wait in waits for scores in wait()]

    def _score(
        self, logits: Tensor, tokens: Tensor, tops: Sequence[int], extras: Sequence[tuple[int, ...]]
    ) -> Scores:
        named = tokens[:, None].contiguous()
        if width := max(map(len, extras)):
            padded = np.array([extra + (0,) * (width - len(extra)) for extra in extras], np.int32)
            named = torch.cat([named, self.platform.upload(padded)], dim=1)
        logsumexp, ranks = self._op(logits, named)
        best = self._op.top_tokens(logits, min(max(tops), self._op.vocab_size))
        ids = torch.cat([named[:, :1], best, named[:, 1:]], dim=1)
        results = ids.int(), logits.gather(1, ids).float(), logsumexp, ranks
        waits = [self.platform.download(each) for each in results]
        max_top = best.shape[1]

        def unpack() -> list[TokenLogprobs]:
            scores = []
            all_ids, picked, logsumexps, all_ranks = (wait() for wait in waits)
            shifts = logsumexps if self._normalize else np.zeros_like(logsumexps)
            logprobs = picked - np.where(np.isfinite(logsumexps), shifts, np.nan)[:, None]
            arrays = all_ids, logprobs, all_ranks
            for top, extra, ids, values, ranks in zip(tops, extras, *arrays, strict=True):
                head = slice(1 + min(top, max_top))
                tail = slice(1 + max_top, 1 + max_top + len(extra))
                rank, *extra_ranks = ranks[: 1 + len(extra)].tolist()
                scores.append(
                    TokenLogprobs(
                        ids[head].tolist() + ids[tail].tolist(),
                        values[head].tolist() + values[tail].tolist(),
                        [rank, *range(1, head.stop), *extra_ranks],
                    )
                )
            return scores

        return unpack
