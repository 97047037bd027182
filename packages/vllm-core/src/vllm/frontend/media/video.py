"""From what a request gives as a video, to the frames that its model wants."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from vllm import checks
from vllm.config import MediaConfig
from vllm.frontend.media.images import open_image, to_rgb
from vllm.frontend.media.sources import UnusableError
from vllm.layers.processor import Video

ChooseFrames = Callable[[int, float], Sequence[int]]

_USUAL_FPS = 2.0  # Of frames that come with no word of their rate.


def read_video(source: Any, config: MediaConfig, choose: ChooseFrames) -> Video:
    return _from_frames(source, config, choose)


def _from_frames(source: Any, config: MediaConfig, choose: ChooseFrames) -> Video:
    """Frames, or frames and their metadata. All are used, unless that says `do_sample_frames`."""
    metadata: Mapping[str, Any] = {}
    if isinstance(source, tuple | list) and len(source) == 2 and isinstance(source[1], Mapping):
        source, metadata = source
    if not (isinstance(source, tuple | list) or getattr(source, "ndim", 0) == 4) or not len(source):
        raise UnusableError("it must be some frames, a file's bytes or a URL")
    fps = checks.number("fps", metadata.get("fps") or _USUAL_FPS)
    total = checks.integer("total_num_frames", metadata.get("total_num_frames") or len(source), 1)
    indices = metadata.get("frames_indices")
    indices = list(range(len(source))) if indices is None else [int(each) for each in indices]
    if len(indices) != len(source) or fps <= 0:
        raise UnusableError("it needs a positive fps, and one of frames_indices for each frame")
    if metadata.get("do_sample_frames"):
        total, indices = len(source), list(choose(len(source), fps))
        source = [source[index] for index in indices]
    _check_count(len(source), config)
    frames = [np.asarray(to_rgb(open_image(frame, config))) for frame in source]
    if len({frame.shape for frame in frames}) > 1:
        raise UnusableError("its frames differ in size")
    return Video(np.stack(frames), indices, fps, total)


def _check_count(frames: int, config: MediaConfig) -> None:
    if frames > config.max_video_frames:
        raise UnusableError(
            f"it gives {frames} frames, over {config.max_video_frames} (max_video_frames)"
        )
