"""whisper-base on speech from espeak-ng, in float32, against Transformers."""

import shutil
import subprocess

import numpy as np
import pytest
import transformers

from support.clients import openai_client
from support.servers import Server
from support.speech import RATE, SpeechOracle, audio_file
from vllm.api import MediaConfig, decode_audio

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng"),
]

MODEL = "openai/whisper-base"
ENGLISH = "Good morning. The train to London leaves at nine, and the weather will be warm today."
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, weil ich in der Schule arbeiten muss."
WORDS = ["morning", "water", "family", "music", "country", "window", "summer", "people", "doctor"]


def spoken(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return decode_audio(
        subprocess.run(command, capture_output=True, check=True).stdout, MediaConfig(), RATE
    )


@pytest.fixture(scope="module")
def audio():
    with Server(MODEL, "--kv-cache-memory-bytes", "512M") as server:
        yield openai_client(server.ready()).audio


@pytest.fixture(scope="module")
def theirs():
    oracle, tokenizer = SpeechOracle(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)

    def transcribe(samples, **options):
        if prompt := options.pop("prompt", None):
            options["prompt_ids"] = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        (ids,) = oracle.model.generate(oracle.features(samples), **{"task": "transcribe"} | options)
        return tokenizer.decode(
            ids, skip_special_tokens=True, output_offsets="return_timestamps" in options
        )

    return transcribe


def ask(route, samples, *kind, **options):
    return route.create(model=MODEL, file=("speech", audio_file(samples, RATE, *kind)), **options)


def test_text_language_prompt_and_translation(audio, theirs):
    english, german = spoken(ENGLISH), spoken(GERMAN, "de")
    assert "train to London" in (text := ask(audio.transcriptions, english).text)
    assert text == theirs(english).strip()
    assert ask(audio.transcriptions, german).text == theirs(german).strip()
    assert ask(audio.translations, german).text == theirs(german, task="translate").strip()
    hint = {"language": "en", "prompt": "GOOD MORNING, LONDON."}
    assert ask(audio.transcriptions, english, **hint).text == theirs(english, **hint).strip()
    assert "train to London" in ask(audio.transcriptions, english, "ogg", "libopus").text


def test_timestamps(audio, theirs):
    german = spoken(GERMAN, "de")
    reply = ask(audio.transcriptions, german, response_format="verbose_json")
    expected = theirs(german, return_timestamps=True)["offsets"]
    assert reply.language == "german"
    assert [each.text for each in reply.segments] == [each["text"] for each in expected]
    times = np.minimum([each["timestamp"] for each in expected], reply.duration)
    np.testing.assert_allclose([(x.start, x.end) for x in reply.segments], times, atol=1e-3)


def test_a_long_file_loses_nothing(audio):
    parts = [
        spoken(f"The next word on the list is {word}. Please write it down now.") for word in WORDS
    ]
    parts = [np.pad(part, (0, 7 * RATE - len(part))) for part in parts]
    reply = ask(audio.transcriptions, np.concatenate(parts), response_format="verbose_json")
    for number, word in enumerate(WORDS):
        (segment,) = (each for each in reply.segments if word in each.text.lower())
        assert segment.start - 1 < 7 * number + 2 < segment.end + 1
    *_, done = ask(audio.transcriptions, np.concatenate(parts), stream=True)
    assert [word for word in WORDS if word in done.text.lower()] == WORDS
