"""What a model that reads images adds to one that reads text."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm.config import ModelConfig
from vllm.layers.multimodal import MultiModalLM
from vllm.layers.processor import InputProcessor, Piece, Processed

if TYPE_CHECKING:
    import PIL.Image

# CLIP's, which most encoders since have kept.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Expansion(NamedTuple):
    """What an image's placeholder becomes."""

    token_ids: list[int]  # With a run of the processor's `token_id` for each tile, in order.
    tiles: list[PIL.Image.Image]  # Fitted. Each is encoded, and cached, by itself.


class ImageProcessor(InputProcessor):
    """For images that the encoder takes as pixels, whole or in tiles. Sizes are (width, height)."""

    modality = "image"

    @abstractmethod
    def size_for(self, width: int, height: int) -> tuple[int, int]:
        """The size that `fit` gives an image, or that `expand` gives one of its tiles."""

    def fit(self, image: PIL.Image.Image) -> PIL.Image.Image:
        return image.resize(self.size_for(*image.size), self.settings.get("resample", 3))

    def expand(self, image: PIL.Image.Image, tokenizer: Any) -> Expansion:
        """Override it for tiles, or for other tokens among an image's. `tokenizer` may be None."""
        fitted = self.fit(image)
        return Expansion([self.token_id] * self.tokens(*fitted.size), [fitted])

    def max_tokens(self, max_model_len: int) -> int:
        """Of an image, with all its tiles. A request's options may not raise it."""
        return self.tokens(*self.largest(max_model_len))

    @abstractmethod
    def tokens(self, width: int, height: int) -> int:
        """How many a fitted image becomes."""

    @abstractmethod
    def largest(self, tokens: int) -> tuple[int, int]:
        """A fitted size that takes as much memory as any of up to `tokens` tokens."""

    def coordinates(self, width: int, height: int) -> np.ndarray:
        """Where each of its tokens lies, [tokens, axes], counting from the image's start.

        Text has the same number on each axis, and goes on from one past the highest before it.
        """
        raise NotImplementedError

    def process(self, item: PIL.Image.Image, tokenizer: Any) -> Processed:
        token_ids, tiles = self.expand(item, tokenizer)
        return Processed(token_ids, [self._piece(np.asarray(tile)) for tile in tiles])

    def largest_piece(self, max_model_len: int) -> Piece:
        width, height = self.largest(max_model_len)
        return self._piece(np.zeros((height, width, 3), np.uint8))

    def min_tokens(self, width: int, height: int) -> int:
        return self.tokens(*self.size_for(width, height))

    def _piece(self, pixels: np.ndarray) -> Piece:
        height, width, _ = pixels.shape
        coordinates = self.coordinates(width, height) if self.axes else None
        return Piece(self.tokens(width, height), {"pixels": pixels}, coordinates=coordinates)

    def normalize(self, pixels: Tensor) -> Tensor:
        """From uint8 to float32, with the colours last."""
        settings, values = self.settings, pixels.to(torch.float32)
        if settings.get("do_rescale", True):
            values *= settings.get("rescale_factor", 1 / 255)
        if settings.get("do_normalize", True):
            means = np.broadcast_to(settings.get("image_mean", _MEAN), 3).tolist()
            spreads = np.broadcast_to(settings.get("image_std", _STD), 3).tolist()
            for colour, mean, spread in zip(values.unbind(-1), means, spreads, strict=True):
                colour.sub_(mean).div_(spread)
        return values


class VisionLM(MultiModalLM):
    """One that reads only images, through an `ImageProcessor`."""

    processor_class: ClassVar[type[ImageProcessor]]

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        return [cls.processor_class.load(model)]

    def encode_pieces(self, processor: ImageProcessor, pieces: Sequence[dict[str, Any]]) -> Tensor:
        pixels = processor.normalize(torch.stack([piece["pixels"] for piece in pieces]))
        return self.encode(pixels.to(processor.dtype))

    def encode(self, pixels: Tensor) -> Tensor:
        """From fitted, normalized [images, height, width, 3] to [images, tokens, features]."""
        raise NotImplementedError
