"""An image, a video or a sound as the engine gets it: plain data, ready for the model's encoder."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np


@dataclass(frozen=True, slots=True)
class PackedArray:
    """A NumPy array that can be sent to another process."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes = field(repr=False)

    @classmethod
    def pack(cls, array: np.ndarray) -> Self:
        return cls(array.dtype.name, array.shape, array.tobytes())

    def unpack(self) -> np.ndarray:
        """It is read-only."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


@dataclass(frozen=True, slots=True, kw_only=True)
class EncoderInput:
    """What is encoded and cached as one: an image or a tile of one, a video or some frames."""

    modality: str
    content_hash: bytes  # SHA-256, of all that its features depend on.
    arrays: dict[str, PackedArray]
    metadata: dict[str, Any] = field(default_factory=dict)
    # The (start, end) of each run of the prompt's tokens that its features fill, in order. With
    # none, the model reads them by cross-attention.
    runs: tuple[tuple[int, int], ...] = ()
    coordinates: PackedArray | None = None  # For M-RoPE: [features, axes], from each run's start.
    atomic: bool = False  # Whether one step must compute all of its tokens.
    number: int = 0  # Among the prompt's items of its modality. An image's tiles have the same.

    @property
    def start(self) -> int:
        return self.runs[0][0] if self.runs else 0

    @property
    def end(self) -> int:
        return self.runs[-1][1] if self.runs else 0

    @property
    def tokens(self) -> int:
        return sum(end - start for start, end in self.runs)

    def moved(self, by: int) -> Self:
        return replace(self, runs=tuple((start + by, end + by) for start, end in self.runs))


def atomic_input_at(inputs: Sequence[EncoderInput], position: int) -> EncoderInput | None:
    """The one that a cut before `position` would go through, if any."""
    return next((x for x in inputs if x.atomic and x.start < position < x.end), None)
