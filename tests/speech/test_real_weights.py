"""whisper-base on speech from espeak-ng, in float32, against Transformers."""

import shutil
import subprocess

import numpy as np
import pytest
import transformers

from support.clients import openai_client
from support.manual import blocks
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
SENTENCES = {  # By a word that only it has.
    "morning": "Good morning, and welcome to the program.",
    "water": "Please bring a glass of cold water.",
    "family": "My family lives in a small house.",
    "music": "We like to listen to music at night.",
    "country": "This is a very large country.",
    "window": "Could you open the window for me?",
    "summer": "Last summer it was hot every day.",
    "people": "Many people came to see the game.",
    "doctor": "You should go and talk to a doctor.",
}


def spoken(text, voice="en-us"):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    return decode_audio(
        subprocess.run(command, capture_output=True, check=True).stdout, MediaConfig(), RATE
    )


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--kv-cache-memory-bytes", "512M") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def audio(server):
    return openai_client(server).audio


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
    parts = list(map(spoken, SENTENCES.values()))
    parts = [np.pad(part, (0, 5 * RATE - len(part))) for part in parts]
    reply = ask(audio.transcriptions, np.concatenate(parts), response_format="verbose_json")
    for number, word in enumerate(SENTENCES):
        (segment,) = (each for each in reply.segments if word in each.text.lower())
        assert segment.start - 1 < 5 * number + 1 < segment.end + 1
    *_, done = ask(audio.transcriptions, np.concatenate(parts), stream=True)
    assert [word for word in SENTENCES if word in done.text.lower()] == list(SENTENCES)


def test_silence_is_no_text(audio):
    assert ask(audio.transcriptions, np.zeros(5 * RATE), response_format="srt") == ""


def test_the_manuals_examples(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    (tmp_path / "talk.mp3").write_bytes(audio_file(spoken(ENGLISH), RATE, "mp3", "libmp3lame"))
    for example in blocks("speech", "python"):
        exec(example.replace("http://localhost:8000", server.url), names := {})
        names.get("llm", names.get("client")).close()
        assert "train to London" in capsys.readouterr().out
