"""Runs a model's encoders as steps reach their inputs, with an LRU cache of features."""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm.config import EngineConfig
from vllm.config.environment import refuse_batch_invariance, wants_batch_invariance
from vllm.encoders.batching import Encoder
from vllm.encoders.cross import CrossAttentionCache
from vllm.layers.batch import Batch, InputSpan
from vllm.layers.model import CausalLM
from vllm.layers.multimodal import MultiModalLM, load_processors
from vllm.ops.staging import Staging
from vllm.platform import Platform
from vllm.runner.feature import RunnerFeature, Step
from vllm.scheduler.plan import Admission
from vllm.types.encoder_input import EncoderInput

_CACHE_TOKENS = 16384  # Besides what the current step may need.


class _Part(NamedTuple):
    """Some of an input's features, and where the batch wants them."""

    source: EncoderInput
    features: slice
    offset: int


class InputFeatures(RunnerFeature):
    """A result that was dropped too soon is made again, so the scheduler need not track them."""

    def __init__(self, config: EngineConfig, encoder: Encoder) -> None:
        self._encoder = encoder
        self._axes = max(each.axes for each in encoder.processors.values())
        self._step_tokens = config.step_tokens
        self._capacity = self._step_tokens + _CACHE_TOKENS  # Besides the largest so far.
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # Least recently used first.
        self._cached_tokens = self._largest = 0
        # By row, until its last input is computed.
        self._inputs: dict[int, tuple[EncoderInput, ...]] = {}
        self._coordinates: dict[int, np.ndarray] = {}
        # For the text after a row's inputs, its coordinate less its position.
        self._shifts = np.zeros(config.scheduler_config.max_num_seqs, np.int32)

    def staging_words(self, max_tokens: int) -> int:
        return self._axes * max_tokens

    def reserve_memory(self) -> Tensor | None:
        """Encodes the largest inputs. The result is as large as all that may be kept."""
        if not (fullest := self._encoder.fullest_batches()):
            return None
        largest = max(batch[0].tokens for batch in fullest)
        blank = max(
            (self._encoder.run(batch)[0][:0].clone() for batch in fullest), key=lambda x: x.shape[1]
        )
        return blank.new_empty(largest + self._capacity + self._step_tokens, blank.shape[1])

    def forget(self) -> None:
        self._cache.clear()
        self._cached_tokens = 0

    def admit(self, admission: Admission) -> None:
        row, inputs = admission.row, admission.encoder_inputs
        self._drop(row)
        self._shifts[row] = 0
        if inputs:
            self._inputs[row] = inputs
            if self._axes:
                self._coordinates[row] = placed = mrope_positions(inputs, self._axes)
                self._shifts[row] = placed.max() + 1 - len(placed)

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        """Give `batch` its coordinates, and its inputs' places and features."""
        rows, starts, counts, ends = step.spans
        coordinates, parts, spans = None, [], []
        if axes := self._axes:
            shifts = (self._shifts[rows] + starts + counts - ends).repeat(counts)
            coordinates = (np.arange(ends[-1]) + shifts)[:, None].repeat(axes, axis=1)
        for i in np.flatnonzero(np.isin(rows, list(self._inputs))) if self._inputs else ():
            row, start, count = int(rows[i]), int(starts[i]), int(counts[i])
            end, offset = start + count, int(ends[i]) - count
            if coordinates is not None:
                placed = self._coordinates[row][start:end]
                coordinates[offset : offset + len(placed)] = placed
            for each in self._inputs[row]:
                if own := list(_parts_within(each, start, end, offset)):
                    first, last = own[0].offset, own[-1]
                    stop = last.offset + last.features.stop - last.features.start
                    spans.append(InputSpan(each.modality, first, stop, row, start + first - offset))
                    parts += own
            if end >= self._inputs[row][-1].end:
                self._drop(row)
        if coordinates is not None:
            by_axis = np.zeros((axes, len(batch.token_ids)), np.int32)
            by_axis[:, : len(coordinates)] = coordinates.T
            batch.coordinates = staging.ints(by_axis).view(axes, -1).T
        if spans:
            batch.inputs, step.replayable = spans, False
            if self._encoder.model.encodes:
                batch.features = list(self._features(parts))

    def _drop(self, row: int) -> None:
        self._inputs.pop(row, None)
        self._coordinates.pop(row, None)

    def _features(self, parts: list[_Part]) -> Iterator[tuple[int, Tensor]]:
        by_hash = defaultdict(list)
        for part in parts:
            by_hash[part.source.content_hash].append(part)
        for content_hash, whole in self._encode(same[0].source for same in by_hash.values()):
            for part in by_hash[content_hash]:
                rows = whole[part.features]
                # A view of a few tokens would keep a large input in memory, past the cache's limit.
                yield part.offset, rows if len(rows) == len(whole) else rows.clone()

    def _encode(self, inputs: Iterable[EncoderInput]) -> Iterator[tuple[bytes, Tensor]]:
        missing = []
        for each in inputs:
            if each.content_hash in self._cache:
                self._cache.move_to_end(each.content_hash)
                yield each.content_hash, self._cache[each.content_hash]
            else:
                missing.append(each)
        for batch in self._encoder.batches(missing):
            for each, features in zip(batch, self._encoder.run(batch), strict=True):
                yield each.content_hash, self._cache_put(each.content_hash, features.clone())

    def _cache_put(self, content_hash: bytes, features: Tensor) -> Tensor:
        self._cache[content_hash] = features
        self._cached_tokens += len(features)
        self._largest = max(self._largest, len(features))
        while self._cache and self._cached_tokens > self._capacity + self._largest:
            self._cached_tokens -= len(self._cache.popitem(last=False)[1])
        return features


class _TextCoordinates(RunnerFeature):
    """For a model with M-RoPE whose requests may have only text."""

    def __init__(self, axes: int) -> None:
        self._axes = axes

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        batch.coordinates = batch.positions[:, None].expand(-1, self._axes)


def _parts_within(source: EncoderInput, start: int, end: int, offset: int) -> Iterator[_Part]:
    """For the prompt's tokens from `start` to `end`, which the batch has from `offset` on."""
    done = 0
    for run_start, run_end in source.runs:
        first, last = max(start, run_start), min(end, run_end)
        if first < last:
            features = slice(done + first - run_start, done + last - run_start)
            yield _Part(source, features, offset + first - start)
        done += run_end - run_start


def mrope_positions(inputs: Sequence[EncoderInput], axes: int) -> np.ndarray:
    """The coordinates of a prompt, up to the end of its last input."""
    placed = np.empty((inputs[-1].end, axes), np.int32)
    done = following = 0
    for each in inputs:
        if each.coordinates is None:
            continue  # It counts as text.
        remaining = each.coordinates.unpack()
        for start, end in each.runs:
            origin = following + start - done
            placed[done:start] = np.arange(following, origin)[:, None]
            placed[start:end], remaining = (
                origin + remaining[: end - start],
                remaining[end - start :],
            )
            done, following = end, placed[start:end].max() + 1
    placed[done:] = following + np.arange(len(placed) - done)[:, None]
    return placed


def load_encoders(
    config: EngineConfig, platform: Platform, model: CausalLM
) -> RunnerFeature | None:
    """None if the model reads only text."""
    if not (isinstance(model, MultiModalLM) and (processors := load_processors(config))):
        return None
    if not processors[0].cross_tokens and not any(
        config.media_config.limit_mm_per_prompt[each.modality] for each in processors
    ):
        axes = max(each.axes for each in processors)
        return _TextCoordinates(axes) if axes else None
    if wants_batch_invariance():
        refuse_batch_invariance(f"the {processors[0].modality} encoder runs on PyTorch's ops")
    encoder = Encoder(config, platform, model, processors)
    if processors[0].cross_tokens:
        return CrossAttentionCache(config, platform, encoder)
    return InputFeatures(config, encoder)
