"""Samples each request's next token."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.exceptions import NumericalError
from vllm.layers.batch import Batch
from vllm.ops.base import OpBinder
from vllm.ops.sampling import NOT_FINITE, CutoffOp, LogprobsOp, MaskOp, PenaltyOp, SampleOp
from vllm.ops.staging import Staging
from vllm.platform import Platform
from vllm.sampler.bias import AllowedTokens, LogitBias, MinTokens
from vllm.sampler.host_processors import HostProcessors
from vllm.sampler.logits_processor import LogitsProcessor, Targets
from vllm.sampler.logprobs import Logprobs
from vllm.sampler.penalties import Penalties
from vllm.sampler.reasoning import ReasoningLimit
from vllm.scheduler.plan import Admission, Spans, StepPlan, StepResult, TokenMasks
from vllm.types.messages import Sampling, TokenLogprobs

# Bits of a row's features. Logits processor `i` has the bit `_PROCESSOR << i`.
_RANDOM, _FILTER, _LOGPROBS, _PROCESSOR = 1, 2, 4, 8
WORDS_PER_DRAW = 9  # The most that a step stages for one.


class SamplingMetadata(NamedTuple):
    """What one step's sampling depends on, staged along with its batch."""

    rows: np.ndarray
    lengths: np.ndarray
    features: int  # Those that any of the rows uses.
    slots: Tensor  # Where in `latest` they go.
    temperature: Tensor
    keys: Tensor  # Of the Gumbel noise: a hash of the seed and the position.
    filters: tuple[Tensor, Tensor, Tensor] | None  # top_k, top_p, min_p


class Sampler:
    """Never waits for the device, except to run a request's host-side processors."""

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        ops: OpBinder,
        penalties: type[Penalties] = Penalties,
    ) -> None:
        rows, vocab_size = config.scheduler_config.max_num_seqs, config.model_config.vocab_size
        self._platform = platform
        self._mask = ops.bind(MaskOp(vocab_size))
        self._cutoff = ops.bind(CutoffOp(vocab_size))
        self._sample_op = ops.bind(SampleOp(vocab_size))
        stage, _, unit = config.model_config.logprobs_mode.partition("_")
        self._scores_processed = stage == "processed"
        self.logprobs = Logprobs(platform, ops.bind(LogprobsOp(vocab_size)), unit == "logprobs")
        self.latest = torch.zeros(rows, dtype=torch.int32, device=platform.device)  # By row.
        self._processors: list[LogitsProcessor] = [
            HostProcessors(platform),
            LogitBias(platform),
            penalties(platform, ops.bind(PenaltyOp(vocab_size)), rows),
            MinTokens(platform),
            ReasoningLimit(platform, rows),
            AllowedTokens(platform, self._mask),
        ]
        self._samplings = [Sampling()] * rows
        self._features = np.zeros(rows, np.int32)
        self._seeds = np.zeros(rows, np.uint64)
        self._top_k = np.zeros(rows, np.int32)
        self._temperature, self._top_p, self._min_p = np.zeros((3, rows), np.float32)

    def add_processors(self, processors: Sequence[LogitsProcessor]) -> None:
        """A model's own, which run first. Only before any request is admitted."""
        self._processors[:0] = processors

    def staging_words(self) -> int:
        return WORDS_PER_DRAW * len(self._samplings)

    def admit(self, admission: Admission) -> None:
        row, sampling = admission.row, admission.sampling
        self._samplings[row] = sampling
        self._seeds[row] = _splitmix64(np.array([sampling.seed], np.int64).view(np.uint64))[0]
        self._temperature[row] = sampling.temperature
        self._top_k[row] = min(sampling.top_k, self._sample_op.vocab_size)
        self._top_p[row], self._min_p[row] = sampling.top_p, sampling.min_p
        filtered = sampling.top_k > 0 or sampling.top_p < 1 or sampling.min_p > 0
        scored = sampling.logprobs is not None or bool(sampling.logprob_token_ids)
        active = sum(each.admit(admission) << i for i, each in enumerate(self._processors))
        features = _RANDOM * (sampling.temperature != 0) + _FILTER * filtered + _LOGPROBS * scored
        self._features[row] = features + _PROCESSOR * active

    def stage_step(
        self, plan: StepPlan, spans: Spans, batch: Batch, staging: Staging
    ) -> tuple[SamplingMetadata, Tensor | None]:
        """Also returns the indices of the tokens that need logits, unless that is all of them."""
        sampled = slice(None) if all(plan.samples) else np.flatnonzero(plan.samples)
        rows = spans.rows[sampled]
        metadata = self.stage(rows, (spans.starts + spans.counts)[sampled], staging, rows)
        if len(rows) == spans.ends[-1]:
            return metadata, None
        return metadata, staging.ints(spans.ends[sampled] - 1)

    def stage(
        self, rows: np.ndarray, lengths: np.ndarray, staging: Staging, slots: np.ndarray
    ) -> SamplingMetadata:
        """`lengths` counts each row's tokens before the one to sample."""
        features = int(np.bitwise_or.reduce(self._features[rows]))
        keys = self._seeds[rows]
        if features & _RANDOM:
            keys = _splitmix64(keys + lengths.astype(np.uint64))
        filters = None
        if features & _FILTER:
            top_p, min_p = staging.floats(self._top_p[rows]), staging.floats(self._min_p[rows])
            filters = staging.ints(self._top_k[rows]), top_p, min_p
        return SamplingMetadata(
            rows=rows,
            lengths=lengths,
            features=features,
            slots=staging.longs(slots),
            temperature=staging.floats(self._temperature[rows]),
            keys=staging.ints(keys.view(np.int32)).view(len(rows), 2),
            filters=filters,
        )

    def sample(
        self, raw: Tensor, metadata: SamplingMetadata, masks: TokenMasks | None
    ) -> Callable[[], StepResult]:
        active = [
            (processor, self._targets(metadata, _PROCESSOR << i))
            for i, processor in enumerate(self._processors)
            if metadata.features & _PROCESSOR << i
        ]
        logits = raw.to(torch.float32, copy=True) if active or masks else raw
        errors: dict[int, Exception] = {}
        for processor, targets in active:
            errors |= processor.apply(logits, targets) or {}
        if masks:
            self._mask(logits, *map(self._platform.upload, masks))
        temperature, keys, cutoff = self._sample_arguments(logits, metadata)
        checked = self._sample_op.checked(logits, temperature, keys, cutoff)
        tokens = checked[0]
        self.latest.index_copy_(0, metadata.slots, tokens)
        for processor, targets in active:
            processor.observe(tokens, targets)
        scores: Callable[[], dict[int, TokenLogprobs]] = dict
        if metadata.features & _LOGPROBS:
            rows = partial(raw.index_select, 0)
            if self._scores_processed:
                rows = partial(_processed, logits, temperature, cutoff)
            scores = self._score(rows, tokens, metadata)
        wait = self._platform.download(checked)
        return lambda: _result(wait(), scores(), errors, self._scores_processed)

    def sample_drafts(self, logits: Tensor, metadata: SamplingMetadata) -> Tensor:
        """With no logits processor and no check, as for draft tokens."""
        tokens = self._sample_op(logits, *self._sample_arguments(logits, metadata))
        self.latest.index_copy_(0, metadata.slots, tokens)
        return tokens

    def _sample_arguments(
        self, logits: Tensor, metadata: SamplingMetadata
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        temperature, filters = metadata.temperature, metadata.filters
        cutoff = self._cutoff(logits, temperature, *filters) if filters else None
        return temperature, metadata.keys, cutoff

    def _targets(self, metadata: SamplingMetadata, feature: int) -> Targets:
        indices = np.flatnonzero(self._features[metadata.rows] & feature).astype(np.int32)
        return Targets(indices, metadata.rows[indices], metadata.lengths[indices])

    def _score(
        self, logits: Callable[[Tensor], Tensor], tokens: Tensor, metadata: SamplingMetadata
    ) -> Callable[[], dict[int, TokenLogprobs]]:
        indices, rows, _ = self._targets(metadata, _LOGPROBS)
        samplings = [self._samplings[row] for row in rows.tolist()]
        index = self._platform.upload(indices)
        wait = self.logprobs.score(
            lambda part: logits(index[part]),
            tokens.index_select(0, index),
            [sampling.logprobs or 0 for sampling in samplings],
            [sampling.logprob_token_ids for sampling in samplings],
        )
        return lambda: dict(zip(indices.tolist(), wait(), strict=True))


def _processed(logits: Tensor, temperature: Tensor, cutoff: Tensor | None, index: Tensor) -> Tensor:
    """The rows `index` of the logits that tokens were sampled from. Greedy ones aren't scaled."""
    rows, scale = logits.index_select(0, index).float(), temperature.index_select(0, index)[:, None]
    if cutoff is not None:
        rows.masked_fill_(rows < cutoff.index_select(0, index)[:, None], -torch.inf)
    return rows.div_(scale.where(scale > 0, 1))


def _result(
    checked: np.ndarray,
    scores: dict[int, TokenLogprobs],
    errors: dict[int, Exception],
    processed: bool,
) -> StepResult:
    tokens, faults = checked.tolist()
    for index, scored in scores.items():  # A mask may have hidden the NaN from the sampling op.
        if math.isnan(scored.logprobs[0]) and not processed:
            faults[index] = NOT_FINITE
    if any(faults):
        for index, fault in enumerate(faults):
            if fault == NOT_FINITE:
                errors[index] = NumericalError()
            elif fault:
                errors.setdefault(index, ValueError("The request's limits rule out each token."))
    return StepResult(tokens, scores, errors)


def _splitmix64(x: np.ndarray) -> np.ndarray:
    """SplitMix64's output function, on uint64."""
    x = x + 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return x ^ x >> 31
