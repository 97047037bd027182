"""Runs the vision encoder as steps reach images, with an LRU encoder cache."""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm.config import EngineConfig
from vllm.config.environment import refuse_batch_invariance, wants_batch_invariance
from vllm.layers.batch import Batch
from vllm.layers.model import CausalLM
from vllm.layers.vision import ImageProcessor, VisionLM, load_image_processor
from vllm.ops.staging import Staging
from vllm.platform import Platform
from vllm.runner.feature import RunnerFeature, Step
from vllm.scheduler.plan import Admission
from vllm.types.messages import Image

# Images of one size are encoded together, up to this many tokens and pixels.
_BATCH_TOKENS, _BATCH_PIXELS = 4096, 4096 * 28**2
_CACHE_TOKENS = 16384  # Besides what the current step may need.


class _Span(NamedTuple):
    """Some of an image's tokens, and where the batch wants them."""

    image: Image
    tokens: slice
    offset: int


class Images(RunnerFeature):
    """A result that was dropped too soon is made again, so the scheduler need not track them."""

    def __init__(
        self, config: EngineConfig, platform: Platform, model: VisionLM, processor: ImageProcessor
    ) -> None:
        self._platform, self._model, self._processor = platform, model, processor
        self._dtype, length = config.model_config.dtype, config.model_config.max_model_len
        self._allowed = config.image_config.max_images > 0 and model.encodes
        self._largest = processor.largest(length)
        self._step_tokens = config.step_tokens
        self._capacity = processor.tokens(*self._largest) + self._step_tokens + _CACHE_TOKENS
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()  # Least recently used first.
        self._cached_tokens = 0
        # By row, until its last image is computed.
        self._images: dict[int, tuple[Image, ...]] = {}
        self._coordinates: dict[int, np.ndarray] = {}
        # For the text after a row's images, its coordinate less its position.
        self._shifts = np.zeros(config.scheduler_config.max_num_seqs, np.int32)

    def staging_words(self, max_tokens: int) -> int:
        return self._processor.axes * max_tokens

    def reserve_memory(self) -> Tensor | None:
        """Encodes the largest images. The result is as large as all that may be kept."""
        if not self._allowed:
            return None
        width, height = self._largest
        features = self._run(np.zeros((1, *self._processor.size_for(1, 1), 3), np.uint8))
        kept = features.new_empty(self._capacity + self._step_tokens, features.shape[2])
        self._run(
            np.zeros((math.ceil(self._batch_size(width, height)), height, width, 3), np.uint8)
        )
        return kept

    def admit(self, admission: Admission) -> None:
        row = admission.row
        self._drop(row)
        self._shifts[row] = 0
        if admission.images:
            self._images[row] = admission.images
            if self._processor.axes:
                self._coordinates[row] = placed = self._mrope_positions(admission.images)
                self._shifts[row] = placed.max() + 1 - len(placed)

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        """Give `batch` its coordinates and the features of its images."""
        rows, starts, counts, ends = step.spans
        coordinates, spans = None, []
        if axes := self._processor.axes:
            shifts = (self._shifts[rows] + starts + counts - ends).repeat(counts)
            coordinates = (np.arange(ends[-1]) + shifts)[:, None].repeat(axes, axis=1)
        for i in np.flatnonzero(np.isin(rows, list(self._images))) if self._images else ():
            row, start, count = int(rows[i]), int(starts[i]), int(counts[i])
            end, offset = start + count, int(ends[i]) - count
            if coordinates is not None:
                placed = self._coordinates[row][start:end]
                coordinates[offset : offset + len(placed)] = placed
            for image in self._images[row]:
                first, last = max(start, image.start), min(end, image.end)
                if first < last:
                    tokens = slice(first - image.start, last - image.start)
                    spans.append(_Span(image, tokens, offset + first - start))
            if end >= self._images[row][-1].end:
                self._drop(row)
        if coordinates is not None:
            size = axes * len(batch.token_ids)
            batch.coordinates = staging.ints(coordinates, size).view(-1, axes)
        if spans and self._model.encodes:
            batch.features = list(self._features(spans))
            step.replayable = False

    def _drop(self, row: int) -> None:
        self._images.pop(row, None)
        self._coordinates.pop(row, None)

    def _mrope_positions(self, images: tuple[Image, ...]) -> np.ndarray:
        """The coordinates of a prompt, up to the end of its last image."""
        placed = np.empty((images[-1].end, self._processor.axes), np.int32)
        done = following = 0
        for image in images:
            origin = following + image.start - done
            own = origin + self._processor.coordinates(image.width, image.height)
            placed[done : image.start] = np.arange(following, origin)[:, None]
            placed[image.start : image.end] = own
            done, following = image.end, own.max() + 1
        return placed

    def _features(self, spans: list[_Span]) -> Iterator[tuple[int, Tensor]]:
        by_hash = defaultdict(list)
        for span in spans:
            by_hash[span.image.content_hash].append(span)
        for content_hash, whole in self._encode(same[0].image for same in by_hash.values()):
            for span in by_hash[content_hash]:
                part = whole[span.tokens]
                # A view of a few tokens would keep a large image in memory, past the cache's limit.
                yield span.offset, part if len(part) == len(whole) else part.clone()

    def _encode(self, images: Iterable[Image]) -> Iterator[tuple[bytes, Tensor]]:
        by_size = defaultdict(list)
        for image in images:
            if image.content_hash in self._cache:
                self._cache.move_to_end(image.content_hash)
                yield image.content_hash, self._cache[image.content_hash]
            else:
                by_size[image.width, image.height].append(image)
        for (width, height), same in by_size.items():
            max_images = max(1, int(self._batch_size(width, height)))
            for group in (same[i : i + max_images] for i in range(0, len(same), max_images)):
                pixels = np.stack([np.frombuffer(image.pixels, np.uint8) for image in group])
                results = self._run(pixels.reshape(-1, height, width, 3))
                for image, features in zip(group, results, strict=True):
                    yield image.content_hash, self._cache_put(image.content_hash, features.clone())

    def _batch_size(self, width: int, height: int) -> float:
        tokens = self._processor.tokens(width, height)
        return min(_BATCH_TOKENS / tokens, _BATCH_PIXELS / (width * height))

    def _run(self, pixels: np.ndarray) -> Tensor:
        values = self._processor.normalize(self._platform.upload(pixels))
        return self._model.encode(values.to(self._dtype))

    def _cache_put(self, content_hash: bytes, features: Tensor) -> Tensor:
        self._cache[content_hash] = features
        self._cached_tokens += len(features)
        while self._cached_tokens > self._capacity:
            self._cached_tokens -= len(self._cache.popitem(last=False)[1])
        return features


def load_images(config: EngineConfig, platform: Platform, model: CausalLM) -> Images | None:
    """None if the model reads only text."""
    if isinstance(model, VisionLM) and (processor := load_image_processor(config)):
        if wants_batch_invariance():
            refuse_batch_invariance("the image encoder runs on PyTorch's ops")
        return Images(config, platform, model, processor)
    return None
