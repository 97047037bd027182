"""From what a request gives as a sound, to mono samples at the model's rate."""

from collections.abc import Iterable, Iterator
from numbers import Real
from typing import Any

import numpy as np

from vllm.config import MediaConfig
from vllm.frontend.media.files import check_length, check_whole, open_stream
from vllm.frontend.media.sources import UnusableError, read_source, reading

_RATES = range(1000, 768_001)
_MP3_TAGS = 64  # An MP3 that was joined from others has their tags in its midst.


def decode_audio(source: Any, config: MediaConfig, rate: int) -> np.ndarray:
    """As `read_audio`, for a caller that wants any failure as a `VLLMValidationError`."""
    with reading("audio", None):
        return read_audio(source, config, rate)


def read_audio(source: Any, config: MediaConfig, rate: int) -> np.ndarray:
    """float32. Channels are averaged."""
    if (content := read_source(source, "audio", config)) is None:
        samples = _from_array(source, config, rate)
    else:
        with open_stream(content, "audio", config.max_audio_seconds) as stream:
            samples = _resampled(_frames(stream), config, rate)
            check_whole(stream, len(samples) / rate)
    if not len(samples):
        raise UnusableError("it has no samples")
    if not -(2**31) <= samples.min() <= samples.max() <= 2**31:
        raise UnusableError("it has samples that aren't finite, or are far too large")
    return samples


def _frames(stream: Any) -> Iterator[Any]:
    import av

    allowance = _MP3_TAGS if stream.container.format.name == "mp3" else 0
    for packet in stream.container.demux(stream):
        try:
            yield from packet.decode()
        except av.InvalidDataError:
            if (allowance := allowance - 1) < 0:
                raise


def _resampled(frames: Iterable[Any], config: MediaConfig, rate: int) -> np.ndarray:
    import av

    resampler, mono, seconds = av.AudioResampler("flt", rate=rate), bytearray(), 0.0

    def add(frame: Any) -> None:
        for each in resampler.resample(frame):
            mono.extend(each.to_ndarray().reshape(each.samples, -1).mean(axis=1).data)

    for frame in frames:
        _check_rate(frame.sample_rate)
        seconds += frame.samples / frame.sample_rate
        check_length(seconds - 0.1, "audio", config.max_audio_seconds)  # Codecs pad the ends.
        frame.pts = None
        add(frame)
    add(None)
    return np.frombuffer(mono, np.float32)


def _from_array(source: Any, config: MediaConfig, rate: int) -> np.ndarray:
    """Samples at the model's rate, or a pair of samples and their rate."""
    given, own_rate = source, rate
    if isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], Real):
        given, own_rate = source[0], _check_rate(source[1])
    array = np.asarray(given)
    if array.ndim not in (1, 2) or (array.dtype.kind != "f" and array.dtype != np.int16):
        found = f"{array.dtype} {array.shape}" if array.ndim else type(given).__name__
        raise UnusableError(
            f"it must be float or int16 samples, those and their rate, a file's bytes or a URL, "
            f"not {found}"
        )
    check_length(max(array.shape) / own_rate, "audio", config.max_audio_seconds)
    samples = array / np.float32(2**15) if array.dtype == np.int16 else array
    if samples.ndim == 2:  # Libraries differ on which axis the channels are.
        samples = samples.mean(axis=int(np.argmin(samples.shape))) if samples.size else samples[:0]
    samples = np.ascontiguousarray(samples, np.float32)
    if own_rate == rate or not samples.size:
        return samples
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.sample_rate = own_rate
    return _resampled([frame], config, rate)


def _check_rate(rate: Any) -> int:
    if not isinstance(rate, Real) or not _RATES[0] <= float(rate) <= _RATES[-1]:
        raise UnusableError(f"its rate is {rate!r:.50}, and must be {_RATES[0]} to {_RATES[-1]} Hz")
    return round(float(rate))
