"""Whisper in the library, against Transformers."""

import numpy as np
import pytest
import torch

from support.engines import start
from support.speech import (
    END,
    GERMAN,
    NO_TIMESTAMPS,
    START,
    TRANSCRIBE,
    WINDOW,
    SpeechOracle,
    audio_file,
    sound,
    whisper,
    whisper_prompts,
)
from vllm import SamplingParams
from vllm.encoders.batching import Encoder
from vllm.encoders.cross import CrossSlots
from vllm.exceptions import VLLMValidationError
from vllm_models.whisper import Whisper

pytestmark = pytest.mark.thorough

GREEDY = SamplingParams(temperature=0, max_tokens=40)


@pytest.fixture(scope="module")
def oracle():
    return SpeechOracle(whisper())


@pytest.fixture(scope="module")
def llm():
    with start(whisper()) as llm:
        yield llm


@pytest.fixture
def encoded(monkeypatch):
    """The number of sounds in each call of the encoder."""
    calls, run = [], Encoder.run
    monkeypatch.setattr(Encoder, "run", lambda self, x: calls.append(len(x)) or run(self, x))
    return calls


def hearing(audio, *ids):
    return {"prompt_token_ids": [START, *ids], "multi_modal_data": {"audio": audio}}


def test_requests_are_encoded_together_and_each_sound_once(llm, oracle, encoded):
    oracle.check(llm, whisper_prompts())
    assert encoded == [5]


@pytest.mark.parametrize("backend", [None, "reference"])
def test_chunked_preempted_and_with_few_slots(oracle, backend):
    settings = {"max_num_batched_tokens": 13, "num_gpu_blocks_override": 6, "block_size": 16}
    settings |= {"kv_cache_memory_bytes": 1_400_000, "async_scheduling": True}
    with start(whisper(), attention_backend=backend, **settings) as llm:
        assert llm.llm_engine._engine._executor.cache_layout.cross_slots == 3
        oracle.check(llm, whisper_prompts(9), new_tokens=40)
        assert llm.llm_engine.stats().preemptions


def test_an_8_bit_cache(oracle):
    with start(whisper(), kv_cache_dtype="fp8") as llm:
        oracle.check(llm, whisper_prompts(3), tolerance=0.5)


def test_a_prefix_hit_needs_the_same_sound(llm, oracle):
    def cached(audio):
        prompt = whisper_prompts()[2] | {"multi_modal_data": {"audio": audio}}
        return oracle.check(llm, [prompt])[0].num_cached_tokens

    assert [cached(sound(1, seed)) for seed in (70, 70, 71)] == [0, 32, 0]


def test_decoding_replays_a_graph(llm, monkeypatch):
    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True)
    llm.generate(hearing(sound(1)), params)
    monkeypatch.setattr(Whisper, "forward", None)
    assert len(llm.generate(hearing(sound(1, 5)), params)[0].outputs[0].token_ids) == 9


def test_the_language_is_detected_and_tokens_are_suppressed_as_in_transformers(llm, oracle):
    sounds = [sound(1.5, seed) for seed in range(4)]
    for audio, output in zip(sounds, llm.generate(list(map(hearing, sounds)), GREEDY), strict=True):
        expected = oracle.model.generate(
            oracle.features(audio),
            task="transcribe",
            max_new_tokens=37,
            return_dict_in_generate=True,
            force_unique_generate_call=True,
        )
        assert [START, *output.outputs[0].token_ids] == expected.sequences[0].tolist()


def test_timestamps_follow_transformers_rules_even_if_preempted(oracle):
    from transformers.generation import WhisperTimeStampLogitsProcessor

    settings, header = oracle.model.generation_config, [START, GERMAN, TRANSCRIBE]
    rules = WhisperTimeStampLogitsProcessor(settings, begin_index=len(header))
    prompts = [hearing(sound(2, seed), *header[1:]) for seed in range(8)]
    # Without this, random timestamps would soon reach the last.
    bias = {
        token: -0.06 * (token - NO_TIMESTAMPS)
        for token in range(NO_TIMESTAMPS, oracle.model.config.vocab_size)
    }
    with start(whisper(), num_gpu_blocks_override=9, block_size=16, async_scheduling=True) as llm:
        untimed = hearing(sound(1), GERMAN, TRANSCRIBE, NO_TIMESTAMPS)
        params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, logit_bias=bias)
        outputs = llm.generate([untimed, *prompts], params)[1:]
        assert llm.llm_engine.stats().preemptions
    stamps = 0
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = [*header, *output.outputs[0].token_ids]
        stamps += sum(token > NO_TIMESTAMPS for token in ids)
        scores = oracle.logprobs(prompt, ids)
        scores[:, settings.suppress_tokens] = -torch.inf
        for length in range(len(header), len(ids)):
            allowed = rules(torch.tensor([ids[:length]]), scores[None, length - 1])[0]
            allowed[list(bias)] += torch.tensor(list(bias.values()))
            assert allowed[ids[length]] > allowed.max() - 1e-3
    assert stamps > 4 * len(prompts)


def test_upstreams_forms_of_prompt(llm):
    audio, text = sound(1, 3), "<|startoftranscript|>"
    prompts = [
        hearing(audio),
        {"prompt": text, "multi_modal_data": {"audio": (audio, 16000)}},
        {"prompt": text, "multi_modal_data": {"audio": [audio_file(audio)]}},
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": audio}},
            "decoder_prompt": text,
        },
    ]
    assert len({tuple(x.outputs[0].token_ids) for x in llm.generate(prompts, GREEDY)}) == 1


def test_beams_share_their_sound(llm, encoded):
    params = SamplingParams(n=3, use_beam_search=True, temperature=0, max_tokens=5)
    (output,) = llm.generate(hearing(sound(1, 90), GERMAN, TRANSCRIBE, NO_TIMESTAMPS), params)
    assert len({tuple(each.token_ids) for each in output.outputs}) == 3 and encoded == [1]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_token_ids": [END]}, "exactly one audio item .* has 0"),
        (hearing([sound(1), sound(1)]), "exactly one audio item .* has 2"),
        (hearing(sound(WINDOW + 0.01)), "lasts 2.01 s, and the model hears 2 s"),
        (hearing(b"RIFF"), "Audio 0 .* damaged"),
        ({"prompt_token_ids": [START], "multi_modal_data": {"image": b""}}, "keyed by 'audio'"),
    ],
)
def test_refusals(llm, prompt, message):
    with pytest.raises(VLLMValidationError, match=message):
        llm.generate(prompt, GREEDY)


def test_speculation_is_refused():
    with pytest.raises(VLLMValidationError, match="encoder-decoder"):
        start(whisper(), speculative_config={"method": "ngram", "num_speculative_tokens": 2})


@pytest.mark.parametrize("count", [1, 3, 20])
def test_each_row_reads_a_slot_that_holds_its_input(count):
    rng, slots, held, wanted = np.random.default_rng(count), CrossSlots(count), {}, {}
    for row, content in rng.integers(0, [count, 2 * count], (500, 2)).tolist():
        slots.release(row)
        if slots.take(row, bytes([content]), count):
            held[slots.by_row[row]] = content
        wanted[row] = content
        assert wanted == {each: held[slots.by_row[each]] for each in wanted}
        assert set(held) <= set(range(1, count + 1))
