"""Images keep their shape, as in Qwen2.5-VL. A video is pairs of frames, each after its time."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F

from vllm.api import Piece, Processed, checks
from vllm_models.qwen_vl import ScaleProcessor
from vllm_models.vision import encode_text

_BICUBIC = 3


class Images(ScaleProcessor):
    options: ClassVar[Sequence[str]] = ("min_pixels", "max_pixels", "size")
    ragged = True
    batch_values = 4096 * 32 * 32 * 3


class Videos(Images):
    """Its bounds on the pixels are for all of a video's frames together."""

    modality = "video"
    options = ("fps", "num_frames", "min_frames", "max_frames", "size", "do_sample_frames")
    batch_values = 2 * Images.batch_values

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        size = {"shortest_edge": 128 * 32 * 32, "longest_edge": 768 * 32 * 32}
        defaults = {"image_mean": 0.5, "image_std": 0.5, "size": size}
        own = {k: value for k, value in settings.items() if k not in ("min_pixels", "max_pixels")}
        super().__init__(config, defaults | own)
        self.token_id, self._together = (
            config.video_token_id,
            config.vision_config.temporal_patch_size,
        )
        self.placeholder_ids = [self.placeholder_ids[0], self.token_id, self.placeholder_ids[2]]
        self.require(temporal_patch_size=self._together, resample=_BICUBIC)
        self._fps = checks.number("fps", settings.get("fps", 2))
        if not 0 < self._fps < math.inf:
            checks.refuse("fps", self._fps, "a positive number")
        self._least, self._most = self.count("min_frames", 4), self.count("max_frames", 768)
        self._exactly = self.count("num_frames", 1) if "num_frames" in settings else None
        self._samples = checks.boolean("do_sample_frames", settings.get("do_sample_frames", True))

    @property
    def replaced_ids(self) -> Sequence[int]:
        return self.placeholder_ids

    def choose_frames(self, total_frames: int, fps: float) -> Sequence[int]:
        count = min(max(int(total_frames / fps * self._fps), self._least), self._most)
        count = min(self._exactly or count, total_frames) if self._samples else total_frames
        return np.linspace(0, total_frames - 1, count).round().astype(int).tolist()

    def process(self, item: Any, tokenizer: Any) -> Processed:
        frames, height, width, _ = item.frames.shape
        width, height = self._frame_size(frames, width, height)
        tokens, coordinates = self.tokens(width, height), self.coordinates(width, height)
        before, _, after = self.placeholder_ids
        token_ids, pieces = [], []
        for first in range(0, frames, self._together):
            chosen = np.arange(first, first + self._together).clip(max=frames - 1)
            seconds = (item.indices[first] / item.fps + item.indices[chosen[-1]] / item.fps) / 2
            token_ids += encode_text(tokenizer, f"<{seconds:.1f} seconds>")
            token_ids += [before, *[self.token_id] * tokens, after]
            pixels = _resized(item.frames[chosen], width, height)
            pieces.append(Piece(tokens, {"pixels": pixels}, coordinates=coordinates))
        return Processed(token_ids, pieces)

    def _frame_size(self, frames: int, width: int, height: int) -> tuple[int, int]:
        if (grow := self._side / min(width, height)) > 1:
            width, height = int(width * grow), int(height * grow)
        most = self._max_pixels
        if self.settings.get("cap_pixels_per_frame"):
            cap = min(self.count("max_video_tokens", 768) * self._side**2, most // frames)
            most = frames * max(cap, int(self._min_pixels * 1.05))
        return self._scaled(width, height, frames + -frames % self._together, most)

    def max_tokens(self, max_model_len: int) -> int:
        return max(1, self._max_pixels // (self._together * self._side**2))

    def largest_piece(self, max_model_len: int) -> Piece:
        still = super().largest_piece(min(max_model_len, self.max_tokens(max_model_len)))
        return replace(
            still, arrays={"pixels": np.stack([still.arrays["pixels"]] * self._together)}
        )


def _resized(frames: np.ndarray, width: int, height: int) -> np.ndarray:
    """By PyTorch, as in Transformers, whose rounding differs a little from Pillow's."""
    if frames.shape[1:3] == (height, width):
        return frames
    planes = torch.from_numpy(frames).permute(0, 3, 1, 2)
    planes = F.interpolate(planes, (height, width), mode="bicubic", antialias=True)
    return planes.permute(0, 2, 3, 1).contiguous().numpy()
