"""Verifies draft tokens: samples after each, as well as after each request's last token.

A sample depends only on the seed, the position and the logits. So one that follows accepted draft
tokens is the very one that a plain step would give, and no rejection sampler is needed.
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
from vllm.sampler.logits_processor import Targets
from vllm.sampler.penalties import Penalties
from vllm.sampler.sampler import WORDS_PER_DRAW, Sampler, SamplingMetadata
from vllm.scheduler.plan import Spans, StepPlan
from vllm.speculation.planner import MAX_DRAFT_TOKENS


class DraftPenalties(Penalties):
    """A sample also counts the draft tokens before it. Only accepted tokens stay counted."""

    input_ids: Callable[[], Tensor] | None = None  # With drafts: the token before each sample.

    def apply(self, logits: Tensor, targets: Targets) -> None:
        if self.input_ids is None:
            return super().apply(logits, targets)
        upload, indices = self._platform.upload, np.arange(len(targets.rows), dtype=np.int32)
        # Each sample's distance from its request's first.
        depths = indices - np.maximum.accumulate(indices * (np.diff(targets.rows, prepend=-1) != 0))
        # A pair for each sample and each draft token before it, which was the input `back` earlier.
        samples, back = np.nonzero(np.arange(depths.max()) < depths[:, None])
        self._pair_samples = upload(samples)
        self._draft_indices = upload(targets.indices[samples] - back)
        self._indices, self._rows = upload(targets.indices), upload(targets.rows)
        self._draft_tokens = self.input_ids()[self._draft_indices]
        seen = self._seen[self._rows]
        index = self._pair_samples * self._op.vocab_size + self._draft_tokens
        seen.view(-1).index_add_(0, index, torch.full_like(self._draft_tokens, 2))
        self._op(logits, self._indices, seen, upload(indices), upload(self._values[targets.rows]))

    def observe(self, tokens: Tensor, targets: Targets) -> None:
        if self.input_ids is None:
            return super().observe(tokens, targets)
        rejected = (tokens[self._draft_indices - 1] != self._draft_tokens).int()
        accepted = torch.zeros_like(self._rows).index_add_(0, self._pair_samples, rejected) == 0
        index = self._rows.long() * self._op.vocab_size + tokens[self._indices]
        self._seen.view(-1).index_add_(0, index, 2 * accepted.int())


class Verifier(Sampler):
    """`latest` has an entry for each row at each depth, the number of draft tokens before it."""

    def __init__(self, config: EngineConfig, platform: Platform, ops: OpBinder) -> None:
        super().__init__(config, platform, ops, DraftPenalties)
        assert config.speculative_config is not None
        self._rows = len(self.latest)
        self.latest = self.latest.repeat(1 + config.speculative_config.num_speculative_tokens)
        self._fill_pending = ops.bind(PendingTokensOp())
        (self._penalties,) = (each for each in self._processors if isinstance(each, DraftPenalties))

    def staging_words(self) -> int:
        return super().staging_words() + WORDS_PER_DRAW * MAX_DRAFT_TOKENS

    def slots(self, rows: np.ndarray, depths: np.ndarray | int) -> np.ndarray:
        return rows + self._rows * depths

    def stage_step(
        self, plan: StepPlan, spans: Spans, batch: Batch, staging: Staging
    ) -> tuple[SamplingMetadata, Tensor | None]:
        if not plan.drafts:
            self._penalties.input_ids = None
            return super().stage_step(plan, spans, batch, staging)
        counts = np.array(plan.num_samples(), np.int32)
        indices = np.arange(len(counts)).repeat(counts)
        depths = np.arange(len(indices), dtype=np.int32) - (counts.cumsum() - counts)[indices]
        rows, tokens = spans.rows[indices], (spans.ends - counts)[indices] + depths
        lengths = (spans.starts + spans.counts - spans.ends)[indices] + tokens + 1
        metadata = self.stage(rows, lengths, staging, self.slots(rows, depths))
        picked = None if len(rows) == spans.ends[-1] else staging.ints(tokens)
        ids = slice(None) if picked is None else picked
        self._penalties.input_ids = lambda: self._fill_pending(batch.token_ids, self.latest)[ids]
        return metadata, picked
