"""Audio and video as people have them, and files that are damaged or too large."""

import io
import wave
from dataclasses import replace

import numpy as np
import pytest

from support.speech import RATE, audio_file, sound, video_file
from vllm.api import EngineArgs, MediaConfig, VLLMValidationError, decode_audio
from vllm.config.media import media_settings
from vllm.frontend.media import split_items, video
from vllm.frontend.media.sources import reading

pytestmark = pytest.mark.thorough

CONFIG = MediaConfig()
KINDS = [
    ("wav", "pcm_s16le", 44100),
    ("wav", "pcm_s24le", 96000),
    ("wav", "pcm_mulaw", 8000),
    ("mp3", "libmp3lame", 44100),
    ("ipod", "aac", 44100),
    ("ogg", "libopus", 48000),
    ("webm", "libopus", 48000),
    ("flac", "flac", 22050),
]


def heard(source, **limits):
    return decode_audio(source, replace(CONFIG, **limits), RATE)


def seen(source, choose=lambda total, fps: range(total), **limits):
    with reading("video", 0):
        return video.read_video(source, replace(CONFIG, **limits), choose)


def assert_same_sound(found, expected):
    """Lossy codecs pad the end."""
    assert 0 <= len(found) - len(expected) < RATE / 20
    assert np.std(found[: len(expected)] - expected) < 0.15 * np.std(expected)


def film(count):
    """Each frame's shade is its number, and a red square is at the top left."""
    frames = np.full((count, 32, 48, 3), 5 * np.arange(count)[:, None, None, None], np.uint8)
    frames[:, :8, :8] = 255, 0, 0
    return frames


def numbers(frames):
    return (frames[:, 12:20, 12:20].mean((1, 2, 3)) / 5).round().tolist()


@pytest.mark.parametrize(("container", "codec", "rate"), KINDS)
def test_stereo_at_any_rate_is_the_mean_of_its_channels(container, codec, rate):
    stereo = np.stack([sound(1, 1, rate), sound(1, 2, rate)])
    assert_same_sound(
        heard(audio_file(stereo, rate, container, codec)), (sound(1, 1) + sound(1, 2)) / 2
    )


def test_a_wav_at_the_models_rate_is_exact():
    samples = (sound(1) * 2**15).astype(np.int16)
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, RATE, 0, "NONE", ""))
        writer.writeframes(samples.tobytes())
    assert (heard(file.getvalue()) == samples / 2**15).all()
    # A recorder that writes to a pipe can't go back to fill in the sizes.
    piped = b"RIFF\xff\xff\xff\xff" + file.getvalue()[8:40] + b"\xff" * 4 + samples.tobytes()
    assert (heard(piped) == samples / 2**15).all()


def test_joined_mp3s_are_heard_to_the_end():
    parts = [audio_file(sound(1, i, 44100), 44100, "mp3", "libmp3lame") for i in range(3)]
    assert 3 <= len(heard(b"".join(parts))) / RATE < 3.3


def test_arrays():
    expected, fast = sound(1), sound(1, 0, 44100)
    stereo = np.stack([fast, fast])
    for source in (
        (fast, 44100),
        (stereo, 44100.0),
        (stereo.T.astype(float), 44100),
        expected.tolist(),
    ):
        assert split_items("audio", source)[0] is source
        assert_same_sound(heard(source), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "none of WAV"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.wav\n", "none of WAV"),
        (b"ffconcat version 1.0\nfile other.wav\n", "none of WAV"),
        (np.zeros(0, np.float32), "no samples"),
        (np.array([0, np.nan]), "aren't finite"),
        (np.zeros(9, np.int64), "float or int16"),
        ((np.zeros(9), 1), "its rate is 1"),
        (np.zeros(3 * RATE), "over 2 s"),
        ("file:///a.wav", "allowed_local_media_path"),
    ],
)
def test_audio_that_is_refused(source, message):
    with pytest.raises(VLLMValidationError, match=message):
        heard(source, max_audio_seconds=2)


def test_audio_files_that_are_refused():
    m4a = audio_file(sound(3), RATE, "ipod", "aac", movflags="empty_moov", frag_duration="500000")
    for source, limits, message in [
        (audio_file(sound(3)), {"max_audio_bytes": 999}, "max_audio_bytes"),
        (audio_file(sound(3)), {"max_audio_seconds": 2}, "max_audio_seconds"),
        (m4a, {"max_audio_seconds": 2}, "max_audio_seconds"),
        (
            audio_file(sound(3), RATE, "webm", "libopus"),
            {"max_audio_seconds": 2},
            "max_audio_seconds",
        ),
        (audio_file(sound(3), RATE, "flac", "flac")[:20000], {}, "cut short"),
        (audio_file(sound(3), RATE, "ipod", "aac")[:9000], {}, "damaged"),
        (video_file(film(2)), {}, "no audio"),
    ]:
        with pytest.raises(VLLMValidationError, match=message):
            heard(source, **limits)


@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "libx264"),
        ("webm", "libvpx-vp9"),
        ("avi", "libx264"),
    ],
)
def test_the_frames_that_were_chosen(container, codec):
    content, wanted = video_file(film(50), 25, container, codec), [0, 1, 1, 11, 13, 37, 49]
    assert numbers(seen(content).frames) == list(range(50))
    found = seen(content, lambda total, fps: wanted)
    assert numbers(found.frames) == found.indices == wanted
    assert (found.total_frames, found.fps) == (50, pytest.approx(25, rel=0.03))
    assert numbers(seen(content, lambda total, fps: [30]).frames) == [30]


@pytest.mark.parametrize("turns", [-1, 1, 2])
def test_a_phones_video_is_turned_upright(turns):
    found = seen(video_file(film(3), rotation=90 * turns)).frames
    assert np.abs(found.astype(int) - np.rot90(film(3), turns, axes=(1, 2))).mean() < 4


def test_frames_that_would_fill_memory_are_scaled_down(monkeypatch):
    monkeypatch.setattr(video, "_MAX_PIXELS", 32 * 48)
    assert seen(video_file(film(4))).frames.shape == (4, 16, 24, 3)


def test_media_io_kwargs_thin_the_frames_out():
    for given, expected in [
        ({"num_frames": 3}, [0, 10, 20]),
        ({"num_frames": -1, "fps": 1}, [0, 20]),
        ({"num_frames": 99}, list(range(21))),
    ]:
        settings = media_settings(EngineArgs(media_io_kwargs={"video": given}))
        assert seen(video_file(film(21)), **settings).indices == expected


def test_frames_as_arrays():
    frames, metadata = (
        film(6),
        {"fps": 30, "total_num_frames": 60, "frames_indices": range(0, 60, 10)},
    )
    for source in frames, list(frames), (frames, metadata):
        assert split_items("video", source)[0] is source
        assert (seen(source, None).frames == frames).all()
    assert seen((frames, metadata))[1:] == ([0, 10, 20, 30, 40, 50], 30, 60)
    assert numbers(seen((frames, {"do_sample_frames": True}), lambda *_: [1, 4]).frames) == [1, 4]
    assert len(split_items("video", [frames, frames])) == 2


def test_videos_that_are_refused():
    content = video_file(film(30))
    for source, limits, message in [
        (content, {"max_video_bytes": 99}, "max_video_bytes"),
        (content, {"max_video_seconds": 2}, "max_video_seconds"),
        (
            video_file(film(30), 10, "webm", "libvpx-vp9"),
            {"max_video_seconds": 2},
            "max_video_seconds",
        ),
        (content, {"max_video_frames": 29}, "max_video_frames"),
        (content, {"max_image_pixels": 999}, "max_image_pixels"),
        (content[: len(content) // 2], {}, "damaged"),
        (audio_file(sound(1), RATE, "ipod", "aac"), {}, "no video"),
        (film(3)[0], {}, "must be some frames"),
    ]:
        with pytest.raises(VLLMValidationError, match=message):
            seen(source, **limits)


def test_any_damage_gives_a_result_or_a_refusal():
    rng = np.random.default_rng(0)
    files = [(heard, audio_file(sound(0.3, 0, x[2]), x[2], *x[:2])) for x in KINDS]
    files += [(seen, video_file(film(14))), (seen, video_file(film(14), 10, "webm", "libvpx-vp9"))]
    refused = 0
    for read, content in files * 12:
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[rng.integers(0, min(len(content), rng.choice([64, 10**6])), 6)] = rng.integers(
            0, 256, 6
        )
        try:
            assert len(read(damaged.tobytes()))
        except VLLMValidationError:
            refused += 1
    assert 0 < refused < 12 * len(files)
