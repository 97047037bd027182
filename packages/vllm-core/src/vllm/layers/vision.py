"""What a model that reads images adds to one that reads text."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import CheckpointError
from vllm.layers.model import CausalLM
from vllm.plugins.kinds import MODELS

if TYPE_CHECKING:
    import PIL.Image

# CLIP's, which most encoders since have kept.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class Expansion(NamedTuple):
    """What an image's placeholder becomes."""

    token_ids: list[int]  # With a run of the processor's `token_id` for each tile, in order.
    tiles: list[PIL.Image.Image]  # Fitted. Each is encoded, and cached, by itself.


class ImageProcessor(ABC):
    """How a model takes its images. It holds no weights, and the front end has one too.

    `settings` are those of the checkpoint's image processor, then the user's. Sizes are (width,
    height) in pixels.
    """

    options: ClassVar[Sequence[str]] = ()  # The settings that `mm_processor_kwargs` may change.
    axes: ClassVar[int] = 0  # Of `coordinates`, if the model has them.

    token_id: int  # In a prompt, it stands for an image.
    placeholder_ids: Sequence[int]  # It, and any tokens that must go around it.

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        """`config` is the checkpoint's Transformers config."""
        self.config, self.settings = config, settings

    def with_options(self, options: Any) -> ImageProcessor:
        for key in checks.mapping("mm_processor_kwargs", options):
            if key not in self.options:
                known = f"keyed by {' or '.join(self.options)}" if self.options else "empty"
                checks.refuse("mm_processor_kwargs", key, f"{known} for this model")
        given = {key: value for key, value in options.items() if value is not None}
        return type(self)(self.config, {**self.settings, **given})

    def count(self, key: str, default: Any) -> int:
        """A setting that must be a positive integer."""
        return checks.integer(key, self.settings.get(key, default), 1)

    def require(self, **built: Any) -> None:
        """Refuse a checkpoint whose settings differ from these."""
        for key, value in built.items():
            if self.settings.get(key) not in (None, value):
                raise CheckpointError(
                    f"The image processor's {key} is {self.settings[key]!r}, and only {value!r} "
                    "is supported for this model."
                )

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


class VisionLM(CausalLM):
    """Its config has a `vision_config`, and it gets its first hidden states from `batch.embed`."""

    processor_class: ClassVar[type[ImageProcessor]]
    # The modules that only `encode` uses. They aren't loaded if no request may have an image.
    encoder_modules: ClassVar[Sequence[str]] = ()
    encodes = True  # Of a pipeline's stages, only the first keeps the encoder.

    def drop_encoders(self) -> None:
        for name in self.encoder_modules:
            self.set_submodule(name, torch.nn.Identity())
            self.ignored = (*self.ignored, f"^{re.escape(name)}\\.")

    def encode(self, pixels: Tensor) -> Tensor:
        """From fitted, normalized [images, height, width, 3] to [images, tokens, features]."""
        raise NotImplementedError


def load_image_processor(config: EngineConfig) -> ImageProcessor | None:
    """None if the model reads only text."""
    model = config.model_config
    if getattr(model.hf_config, "vision_config", None) is None:
        return None
    architecture = MODELS.load(model.architecture)
    if not issubclass(architecture, VisionLM):
        return None
    files = model.files
    settings = (files.read_json("processor_config.json") or {}).get("image_processor")
    settings = settings or files.read_json("preprocessor_config.json") or {}
    given = {key: value for key, value in settings.items() if value is not None}
    processor = architecture.processor_class(model.hf_config, given)
    return processor.with_options(config.image_config.mm_processor_kwargs)
