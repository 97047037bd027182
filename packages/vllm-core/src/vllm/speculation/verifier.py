"""Draws a token after each guess, as well as after each request's last token.

A draw depends only on the seed, the position and the logits. So a draw that follows guesses which
all equal the draws before it is the very one that a plain step would make.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.batch import Batch
from vllm.ops.base import OpBinder
from vllm.ops.dense import PendingTokensOp
from vllm.ops.staging import Staging
from vllm.platform import Platform
from vllm.sampler.editor import Targets
from vllm.sampler.penalties import Penalties
from vllm.sampler.sampler import WORDS_PER_DRAW, Draws, Sampler
from vllm.scheduler.plan import Spans, StepPlan
from vllm.speculation.planner import MOST_GUESSES


class DraftPenalties(Penalties):
    """A draw also counts the guesses before it. Only the tokens that are kept stay counted."""

    fed: Callable[[], Tensor] | None = None  # In a step with drafts, each draw's last token.

    def edit(self, logits: Tensor, targets: Targets) -> None:
        if self.fed is None:
            return super().edit(logits, targets)
        upload, own = self._platform.upload, np.arange(len(targets.rows), dtype=np.int32)
        depths = own - np.maximum.accumulate(own * (np.diff(targets.rows, prepend=-1) != 0))
        # A pair for each draw and each guess before it, with the place that the guess was fed at.
        draws, back = np.nonzero(np.arange(depths.max()) < depths[:, None])
        self._draws, self._fed_at = upload(draws), upload(targets.places[draws] - back)
        self._places, self._rows = upload(targets.places), upload(targets.rows)
        self._guesses = self.fed()[self._fed_at]
        seen, index = self._seen[self._rows], self._draws * self._op.vocab_size + self._guesses
        seen.view(-1).index_add_(0, index, torch.full_like(self._guesses, 2))
        self._op(logits, self._places, seen, upload(own), upload(self._values[targets.rows]))

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        if self.fed is None:
            return super().observe(tokens, targets)
        wrong = (tokens[self._fed_at - 1] != self._guesses).int()
        kept = torch.zeros_like(self._rows).index_add_(0, self._draws, wrong) == 0
        index = self._rows.long() * self._op.vocab_size + tokens[self._places]
        self._seen.view(-1).index_add_(0, index, 2 * kept.int())


class Verifier(Sampler):
    """`latest` has a place for each row at each depth, the number of guesses that come before."""

    def __init__(self, config: EngineConfig, platform: Platform, ops: OpBinder) -> None:
        super().__init__(config, platform, ops, DraftPenalties)
        assert config.speculative_config is not None
        self._rows = len(self.latest)
        self.latest = self.latest.repeat(1 + config.speculative_config.num_speculative_tokens)
        self._fill_pending = ops.bind(PendingTokensOp())
        (self._penalties,) = (each for each in self._editors if isinstance(each, DraftPenalties))

    def staging_words(self) -> int:
        return super().staging_words() + WORDS_PER_DRAW * MOST_GUESSES

    def slots(self, rows: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        return rows + self._rows * depths

    def stage_step(
        self, plan: StepPlan, spans: Spans, batch: Batch, staging: Staging
    ) -> tuple[Draws, Tensor | None]:
        if not plan.drafts:
            self._penalties.fed = None
            return super().stage_step(plan, spans, batch, staging)
        counts = np.array(plan.draws(), np.int32)
        places = np.arange(len(counts)).repeat(counts)
        depths = np.arange(len(places), dtype=np.int32) - (counts.cumsum() - counts)[places]
        rows, tokens = spans.rows[places], (spans.ends - counts)[places] + depths
        lengths = (spans.starts + spans.counts - spans.ends)[places] + tokens + 1
        draws = self.stage(rows, lengths, staging, self.slots(rows, depths))
        picked = None if len(rows) == spans.ends[-1] else staging.ints(tokens)
        ids = slice(None) if picked is None else picked
        self._penalties.fed = lambda: self._fill_pending(batch.token_ids, self.latest)[ids]
        return draws, picked
