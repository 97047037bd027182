"""/v1/audio/transcriptions and /v1/audio/translations, as OpenAI's client calls them."""

import base64
import re

import numpy as np
import openai
import pytest

from support.clients import openai_client
from support.servers import Server, events, wait_for
from support.speech import RATE, WINDOW, SpeechOracle, audio_file, qwen3_asr, sound, whisper
from vllm_serve.dialects.audio import formats
from vllm_serve.dialects.audio.transcription import TimedText
from vllm_serve.dialects.audio.windows import cut_at_pauses

pytestmark = pytest.mark.thorough

PATH = "/v1/audio/transcriptions"
# Greedy. At temperature 0, what a random model says would be doubted, and sampled again.
ONCE = {"temperature": 1, "extra_body": {"top_k": 1, "max_completion_tokens": 24}}
FILE = ("a.wav", audio_file(sound(1.5)))
PARTS = [sound(1.7, 1), sound(1.6, 2), sound(1, 3)]
LONG = np.concatenate([each for part in PARTS for each in (part, np.zeros(RATE // 5, np.float32))])


@pytest.fixture(scope="module")
def server():
    with Server(whisper(), "--served-model-name", "m", "--max-audio-seconds", 20) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def audio(server):
    return openai_client(server).audio


@pytest.fixture(scope="module")
def oracle():
    return SpeechOracle(whisper())


def their_text(oracle, samples, new_tokens=21, earlier=(), **options):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(whisper())
    if earlier:
        options["prompt_ids"] = tokenizer.encode(f"<|startofprev|> {earlier}", return_tensors="pt")[
            0
        ]
    (ids,) = oracle.model.generate(
        oracle.features(samples),
        max_new_tokens=new_tokens,
        force_unique_generate_call=True,
        **options,
    ).tolist()
    ids = ids[len(options.get("prompt_ids", ())) :]
    return tokenizer.decode([token for token in ids if token < 256]).lstrip()


def test_the_text_is_transformers(audio, oracle):
    reply = audio.transcriptions.create(model="m", file=FILE, **ONCE)
    assert reply.text == their_text(oracle, sound(1.5), task="transcribe") != ""
    assert reply.usage.seconds == 2
    plain = audio.transcriptions.create(model="m", file=FILE, response_format="text", **ONCE)
    assert plain == f"{reply.text}\n"
    translated = audio.translations.create(model="m", file=FILE, **ONCE)
    assert translated.text == their_text(oracle, sound(1.5), task="translate")
    for language in "de", "DE-at", "German":
        told = audio.transcriptions.create(
            model="m", file=FILE, language=language, prompt="Ada", **ONCE
        )
        assert told.text == their_text(
            oracle, sound(1.5), earlier="Ada", language="de", task="transcribe"
        )


def test_a_long_file_is_cut_at_its_pauses_and_streamed_in_order(audio, oracle):
    windows = cut_at_pauses(LONG, WINDOW * RATE, RATE)
    assert len(windows) == 3 and not any(LONG[x.stop - 500 : x.stop].any() for x in windows)
    given = {"model": "m", "file": ("a.wav", audio_file(LONG)), "language": "en", **ONCE}
    texts = [
        their_text(oracle, LONG[x.start : x.stop], language="en", task="transcribe")
        for x in windows
    ]
    assert audio.transcriptions.create(**given).text == " ".join(texts)
    *deltas, done = audio.transcriptions.create(**given, stream=True)
    assert {each.type for each in deltas} == {"transcript.text.delta"} and len(deltas) >= 3
    assert (done.type, done.text) == ("transcript.text.done", " ".join(texts))
    assert "".join(each.delta for each in deltas) == done.text
    assert "".join(each.choices[0]["delta"]["content"] for each in deltas) == done.text


def test_segments_and_subtitles(audio):
    given = {"model": "m", "file": ("a.wav", audio_file(LONG)), **ONCE}
    reply = audio.transcriptions.create(
        **given, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert reply.duration == len(LONG) / RATE and reply.language in ("english", "chinese", "german")
    times = [time for each in reply.segments for time in (each.start, each.end)]
    assert times == sorted(times) and WINDOW < times[-1] <= reply.duration
    assert "".join(each.text for each in reply.segments).replace(" ", "") == reply.text.replace(
        " ", ""
    )
    for kind, point in ("srt", ","), ("vtt", "."):
        text = audio.transcriptions.create(**given, response_format=kind)
        clocks = re.findall(rf"00:00:(\d\d)\{point}(\d{{3}})", text)
        assert [float(".".join(clock)) for clock in clocks] == times


def test_text_stays_text_in_subtitles():
    segments = [TimedText(0, 3599.5, 3661.25, " a <b> &\n\nc --> d", [], 0, 0, 0, 0)]
    assert formats.srt(segments) == "1\n00:59:59,500 --> 01:01:01,250\na <b> & c - -> d\n\n"
    cue = "00:59:59.500 --> 01:01:01.250\na &lt;b&gt; &amp; c --&gt; d"
    assert formats.vtt(segments) == f"WEBVTT\n\n{cue}\n\n"


def test_unlikely_answers_are_sampled_again_hotter_and_the_likeliest_is_kept(server):
    def answer(temperature):
        fields = {"temperature": temperature, "seed": 0, "max_completion_tokens": 12}
        before = server.metric("generation_tokens_total")
        reply = server.http.post(
            server.url + PATH, files={"file": FILE}, data=fields | {"ignore_eos": True}
        )
        return reply.json()["text"], server.metric("generation_tokens_total") - before

    (greedy, once), (hot, _) = answer(1e-4), answer(1)
    assert greedy != hot and once == 12
    text, tokens = answer(0)
    assert text != hot and tokens == 6 * once


def test_a_window_with_more_text_than_the_context_holds_is_heard_in_parts(server):
    fields = {"temperature": 1, "ignore_eos": True}
    before = server.metric("generation_tokens_total")
    assert server.http.post(server.url + PATH, files={"file": FILE}, data=fields).json()["text"]
    assert server.metric("generation_tokens_total") - before >= 3 * 64


@pytest.mark.parametrize("seed", range(20))
def test_windows_cover_any_audio(seed):
    rng = np.random.default_rng(seed)
    samples, window = rng.normal(size=rng.integers(1, 9000)), int(rng.integers(100, 3000))
    windows = cut_at_pauses(samples, window, 100)
    assert [i for each in windows for i in each] == list(range(len(samples)))
    assert all(min(window // 10, len(samples)) <= len(each) <= window for each in windows)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": ("a.mp3", b"not audio")}, "The audio can't be used: it is damaged"),
        ({"file": ("a.wav", audio_file(np.zeros(21 * RATE)))}, "max_audio_seconds"),
        ({"language": "klingon"}, "one of de, en, zh"),
        ({"prompt": "a <|translate|>"}, "must be plain text"),
        ({"temperature": -1}, "temperature"),
        ({"extra_body": {"top_p": 7}}, "top_p"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "json or text"),
        ({"timestamp_granularities": ["word"]}, "timestamps of words"),
        ({"include": ["logprobs"]}, "logprobs"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(audio, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        audio.transcriptions.create(**{"model": "m", "file": FILE} | fields)


def test_other_requests(server, audio):
    with pytest.raises(openai.NotFoundError):
        audio.transcriptions.create(model="other", file=FILE)
    assert "multipart/form-data" in server.post(PATH, {"file": "a"}).text
    assert (
        server.http.post(server.url + PATH, files={"model": (None, "m")}).json()["param"] == "file"
    )
    broken = server.post(PATH, b"x" * 99, {"Content-Type": "multipart/form-data; boundary=b"})
    assert broken.status_code == 400
    assert "exactly one audio item" in server.post("/v1/completions", {"prompt": "a"}).text
    assert server.get("/health_generate").status_code == 200
    assert PATH in server.get("/openapi.json").json()["paths"]


def test_a_client_that_leaves_ends_its_windows(server):
    before = server.metric("generation_tokens_total")
    form = {
        "files": {"file": audio_file(sound(19))},
        "data": {"stream": "true", "ignore_eos": "true"},
    }
    with server.http.post(server.url + PATH, **form, stream=True) as response:
        assert next(response.iter_lines()).startswith(b"data: ")
    wait_for(server.is_idle)
    assert server.metric("generation_tokens_total") > before and "Traceback" not in server.log


def test_a_decoder_that_takes_audio_transcribes_as_it_chats():
    content = audio_file(sound(2.5))
    with Server(qwen3_asr(), "--served-model-name", "m") as server:
        client = openai_client(server.ready())
        part = {
            "type": "input_audio",
            "input_audio": {"data": base64.b64encode(content).decode(), "format": "wav"},
        }
        chat = client.chat.completions.create(
            model="m", messages=[{"role": "user", "content": [part]}], temperature=0, max_tokens=40
        )
        form = {"files": {"file": content}, "data": {"stream": "true", "max_completion_tokens": 40}}
        *_, done = events(server.http.post(server.url + PATH, **form).content)
        assert done["text"] == chat.choices[0].message.content.lstrip()
        assert done["usage"]["input_tokens"] == chat.usage.prompt_tokens
        with pytest.raises(openai.BadRequestError, match="doesn't translate"):
            client.audio.translations.create(model="m", file=("a.wav", content))
