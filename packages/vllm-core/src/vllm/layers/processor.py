"""How a model takes images, videos or sounds. A processor holds no weights."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch

from vllm import checks
from vllm.config import ModelConfig
from vllm.exceptions import CheckpointError

# For each modality: its keys in processor_config.json, and the files that older checkpoints have.
_SETTINGS = {
    "image": (["image_processor"], ["preprocessor_config.json"]),
    "video": (["video_processor"], ["video_preprocessor_config.json", "preprocessor_config.json"]),
    "audio": (["feature_extractor", "audio_processor"], ["preprocessor_config.json"]),
}


class Video(NamedTuple):
    """The frames that a processor chose."""

    frames: np.ndarray  # uint8 [frames, height, width, 3], upright.
    indices: list[int]  # Among all of the video's.
    fps: float  # Of the whole video.
    total_frames: int


@dataclass(frozen=True)
class Piece:
    """What is encoded, and cached, by itself: a whole item, a tile, or some frames."""

    tokens: int  # How many features the encoder makes of it.
    arrays: Mapping[str, np.ndarray]  # The model gets these on the device,
    metadata: Mapping[str, Any] = field(default_factory=dict)  # and this JSON-like data as it is.
    # For M-RoPE: [tokens, axes]. Each run of its tokens counts from one past the highest before it.
    coordinates: np.ndarray | None = None


class Processed(NamedTuple):
    """What an item's placeholder becomes."""

    token_ids: list[int]  # The pieces' features fill each `token_id` among them, in order.
    pieces: list[Piece]


class InputProcessor(ABC):
    """For one modality. The front end has one, and calls it from any thread.

    `settings` are those of the checkpoint's processor for that modality, then the user's.
    """

    modality: ClassVar[str]  # "image", "video" or "audio".
    options: ClassVar[Sequence[str]] = ()  # The settings that `mm_processor_kwargs` may change.
    axes: ClassVar[int] = 0  # Of a piece's coordinates, if the model has M-RoPE.
    # Pieces whose arrays have the same shapes are encoded together, or with `ragged` any pieces,
    ragged: ClassVar[bool] = False
    batch_tokens: ClassVar[int] = 4096  # up to so many features,
    batch_values: ClassVar[int] = 4096 * 28 * 28 * 3  # and so many values in their arrays.
    casts_floats: ClassVar[bool] = True  # Whether the model gets float arrays in its own dtype.

    token_id: int  # Features take its places in a prompt.
    placeholder_ids: Sequence[int]  # What a prompt has for an item: `replaced_ids` and any around.
    atomic = False  # Whether no chunk of a prompt, and no prefix hit, may end within a piece.
    # If set, a prompt has one item and no placeholder: `CrossAttention` reads so many features.
    cross_tokens = 0
    sampling_rate = 16000  # Of the sound that `process` gets.
    dtype: torch.dtype  # The model's. It is set by `load`.

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        """`config` is the checkpoint's Transformers config."""
        self.config, self.settings = config, settings

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        loaded = cls(model.hf_config, cls.read_settings(model))
        loaded.dtype = model.dtype
        return loaded

    @classmethod
    def read_settings(cls, model: ModelConfig) -> dict[str, Any]:
        keys, names = _SETTINGS[cls.modality]
        nested = model.files.read_json("processor_config.json") or {}
        settings = next(filter(None, map(nested.get, keys)), None)
        settings = settings or next(filter(None, map(model.files.read_json, names)), {})
        return {key: value for key, value in settings.items() if value is not None}

    @property
    def replaced_ids(self) -> Sequence[int]:
        """The part of the placeholder that an item's tokens replace."""
        return [self.token_id]

    def with_options(self, options: Mapping[str, Any]) -> Self:
        """`__init__` runs again, on a copy, with those of `options` that it lists."""
        given = {
            k: value for k, value in options.items() if k in self.options and value is not None
        }
        if not given:
            return self
        other = copy.copy(self)
        type(self).__init__(other, self.config, {**self.settings, **given})
        return other

    def count(self, key: str, default: Any) -> int:
        """A setting that must be a positive integer."""
        return checks.integer(key, self.settings.get(key, default), 1)

    def require(self, **built: Any) -> None:
        """Refuse a checkpoint whose settings differ from these."""
        for key, value in built.items():
            if self.settings.get(key) not in (None, value):
                raise CheckpointError(
                    f"The {self.modality} processor's {key} is {self.settings[key]!r}, and only "
                    f"{value!r} is supported for this model."
                )

    @abstractmethod
    def process(self, item: Any, tokenizer: Any) -> Processed:
        """Of an RGB PIL image, a `Video`, or mono float32 samples. `tokenizer` may be None."""

    @abstractmethod
    def largest_piece(self, max_model_len: int) -> Piece:
        """One that takes as much memory to encode as any, for the profile run."""

    def max_tokens(self, max_model_len: int) -> int:
        """Of an item, with all its pieces. A request's options may not raise it."""
        return self.largest_piece(max_model_len).tokens

    def min_tokens(self, width: int, height: int) -> int:
        """Of an image of that size. One that can't fit is then refused before it is decoded."""
        return 0

    def choose_frames(self, total_frames: int, fps: float) -> Sequence[int]:
        """Which of a video's frames to decode, in order."""
        return np.linspace(0, total_frames - 1, min(total_frames, 32)).astype(int).tolist()


def with_options(processors: Sequence[InputProcessor], options: Any) -> list[InputProcessor]:
    """`options` are `mm_processor_kwargs`. Each must be known to some processor."""
    known = dict.fromkeys(option for each in processors for option in each.options)
    for key in checks.mapping("mm_processor_kwargs", options):
        if key not in known:
            expected = f"keyed by {' or '.join(known)}" if known else "empty"
            checks.refuse("mm_processor_kwargs", key, f"{expected} for this model")
    return [each.with_options(options) for each in processors]
