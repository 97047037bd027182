"""Opens audio and video files with FFmpeg, which may read nothing but their bytes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vllm.frontend.media.sources import UnusableError

# By FFmpeg's names. It knows many more, and some of those are lists of other files and URLs.
_FORMATS = {
    "audio": {
        "wav": "WAV",
        "mp3": "MP3",
        "mov": "M4A, MP4",
        "aac": "AAC",
        "flac": "FLAC",
        "ogg": "Ogg, Opus",
        "matroska": "WebM",
        "aiff": "AIFF",
        "caf": "CAF",
        "amr": "AMR",
        "mpeg": "MPEG",
    },
    "video": {"mov": "MP4, MOV", "matroska": "WebM, MKV", "avi": "AVI", "gif": "GIF"},
}
MAX_FRAME_PIXELS = 8192 * 4352  # 8K. A decoder holds many frames.


@contextmanager
def open_stream(content: bytes, modality: str, max_seconds: int) -> Iterator[Any]:
    """The file's main stream of that modality."""
    import av  # It takes a while, and most requests have no such file.

    formats = _FORMATS[modality]
    only_this = {"format_whitelist": ",".join(formats), "protocol_whitelist": "none"}
    try:
        container: Any = av.open(
            io.BytesIO(content),
            "r",
            container_options=only_this,
            options={"max_pixels": str(MAX_FRAME_PIXELS)},  # To open it may decode a frame.
            metadata_errors="ignore",
        )
    except (av.FFmpegError, OSError):
        raise UnusableError(f"it is damaged, or is none of {', '.join(formats.values())}") from None
    with container:
        if (stream := container.streams.best(modality)) is None or stream.codec_context is None:
            raise UnusableError(f"it has no {modality} that can be decoded")
        check_length(_stated_seconds(stream), modality, max_seconds)
        yield stream


def check_length(seconds: float, modality: str, max_seconds: int) -> None:
    if seconds > max_seconds:
        raise UnusableError(f"it lasts over {max_seconds} s (max_{modality}_seconds)")


def check_whole(stream: Any, seconds: float) -> None:
    """Refuse one that ended after `seconds`, if that is well before its header said it would."""
    exact = stream.container.format.name.startswith(("mov", "flac"))  # Others may be estimates.
    if exact and seconds < 0.95 * (stated := _stated_seconds(stream)) - 0.5:
        raise UnusableError(f"it is cut short, after {seconds:.1f} of its {stated:.1f} s")


def _stated_seconds(stream: Any) -> float:
    return float((stream.duration or 0) * (stream.time_base or 0))
