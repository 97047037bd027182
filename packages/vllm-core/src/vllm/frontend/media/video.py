"""From what a request gives as a video, to the frames that its model wants."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vllm import checks
from vllm.config import MediaConfig
from vllm.frontend.media.files import MAX_FRAME_PIXELS, check_length, check_whole, open_stream
from vllm.frontend.media.images import open_image, to_rgb
from vllm.frontend.media.sources import UnusableError, read_source
from vllm.layers.processor import Video

ChooseFrames = Callable[[int, float], Sequence[int]]

_USUAL_FPS = 2.0  # Of frames that come with no word of their rate.
_MAX_FPS = 240  # Over the longest video allowed. It bounds the frames in a file.
_MAX_PIXELS = 2**27  # Of all the frames that are taken from a file. More are scaled down.


def read_video(source: Any, config: MediaConfig, choose: ChooseFrames) -> Video:
    if (content := read_source(source, "video", config)) is None:
        return _from_frames(source, config, choose)
    with open_stream(content, "video", config.max_video_seconds) as stream:
        limit = min(config.max_image_pixels, MAX_FRAME_PIXELS)
        if not 0 < stream.width * stream.height <= limit:
            raise UnusableError(
                f"its frames must have 1 to {limit} pixels (max_image_pixels, up to 8K)"
            )
        times, keyframes, seconds = _index(stream, config)
    fps = len(times) / seconds
    indices = _thinned(list(map(int, choose(len(times), fps))), seconds, config)
    _check_count(len(indices), config)
    with open_stream(content, "video", config.max_video_seconds) as stream:
        stream.codec_context.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        return Video(
            _pixels(_decode(stream, indices, times, keyframes), len(indices)),
            indices,
            fps,
            len(times),
        )


def _thinned(indices: list[int], seconds: float, config: MediaConfig) -> list[int]:
    at_rate = config.video_fps and max(1, int(min(config.video_fps * seconds, len(indices))))
    count = min(len(indices), config.video_num_frames or len(indices), at_rate or len(indices))
    return [indices[int(each)] for each in np.linspace(0, len(indices) - 1, count).round()]


def _index(stream: Any, config: MediaConfig) -> tuple[list[int], list[int], float]:
    """When each frame is shown, when each keyframe is, and the seconds in all. Nothing is decoded.

    Headers often lack the number of frames, and a phone's rate varies.
    """
    times, keyframes, end, timed = [], [], -math.inf, True
    for packet in stream.container.demux(stream):
        if not packet.size:
            continue
        timed &= packet.pts is not None
        time = packet.pts if packet.pts is not None else packet.dts or 0
        if packet.is_keyframe:
            keyframes.append(time)
        if not packet.is_discard:  # As those are that an editor has trimmed off.
            times.append(time)
            end = max(end, time + (packet.duration or 1))
        if len(times) > (most := _MAX_FPS * config.max_video_seconds):
            raise UnusableError(
                f"it has over {most} frames ({_MAX_FPS} for each of max_video_seconds)"
            )
    if not times:
        raise UnusableError("it has no frames")
    seconds = float((end - min(times)) * stream.time_base)
    check_length(seconds, "video", config.max_video_seconds)
    check_whole(stream, seconds)
    seekable = timed and stream.container.format.name.startswith(("mov", "matroska"))
    return sorted(times), sorted(keyframes) if seekable else [], seconds


def _decode(
    stream: Any, indices: list[int], times: list[int], keyframes: list[int]
) -> Iterator[Any]:
    """Those frames. What lies between one and the keyframe before the next is skipped."""
    container = stream.container
    frames, frame, reached = container.decode(stream), None, -1
    for index in indices:
        before = bisect_right(keyframes, times[index])
        if before and keyframes[before - 1] > times[max(reached, 0)]:
            container.seek(keyframes[before - 1], stream=stream)
            frames = container.decode(stream)
        while reached < index:
            if (frame := next(frames, None)) is None:
                raise UnusableError(f"it is damaged or cut short, at frame {index}")
            reached = bisect_right(times, frame.pts) - 1 if keyframes else reached + 1
        yield frame


def _pixels(frames: Iterator[Any], count: int) -> np.ndarray:
    """As a player shows them: upright, and all of the first one's size."""
    out = None
    for number, frame in enumerate(frames):
        if out is None:
            scale = min(1, math.sqrt(_MAX_PIXELS / (count * frame.width * frame.height)))
            width, height = (max(1, int(side * scale)) for side in (frame.width, frame.height))
            turns = round(frame.rotation / 90)
        pixels = np.rot90(frame.to_ndarray(format="rgb24", width=width, height=height), turns)
        out = np.empty((count, *pixels.shape), np.uint8) if out is None else out
        out[number] = pixels
    assert out is not None
    return out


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
    if not 0 < frames <= config.max_video_frames:
        raise UnusableError(
            f"the model would take {frames} of its frames, and may take 1 to "
            f"{config.max_video_frames} (max_video_frames)"
        )
