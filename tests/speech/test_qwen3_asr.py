"""Qwen3-ASR in the library, against Transformers."""

import base64
import json
import re
import shutil

import pytest
from safetensors.torch import load_file, save_file

from support.engines import start
from support.speech import SpeechOracle, audio_file, qwen3_asr, qwen_prompts, sound
from vllm import SamplingParams
from vllm.api import SpeechTask
from vllm.exceptions import VLLMValidationError

pytestmark = pytest.mark.thorough

GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture(scope="module")
def oracle():
    return SpeechOracle(qwen3_asr())


@pytest.fixture(scope="module")
def llm():
    with start(qwen3_asr()) as llm:
        yield llm


def test_batched(llm, oracle):
    oracle.check(llm, qwen_prompts())


def test_chunked_and_on_a_prefix_hit(oracle):
    with start(qwen3_asr(), max_num_batched_tokens=17) as llm:
        oracle.check(llm, qwen_prompts())
        assert oracle.check(llm, qwen_prompts()[3:4])[0].num_cached_tokens == 64


def test_chat_has_transformers_prompt(llm, oracle):
    audio = sound(2.5, 4)
    data = base64.b64encode(audio_file(audio)).decode()
    system = {"role": "system", "content": [{"type": "text", "text": "Names: Ada"}]}
    shown = [system, {"role": "user", "content": [{"type": "audio", "audio": audio}]}]
    text = oracle.processor.apply_chat_template(shown, add_generation_prompt=True)
    (expected,) = oracle.check(llm, [{"prompt": text, "multi_modal_data": {"audio": audio}}], 6)
    for part in (
        {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{data}"}},
        {"type": "audio", "audio": audio},
    ):
        (output,) = llm.chat([system, {"role": "user", "content": [part]}], GREEDY)
        assert output.prompt_token_ids == expected.prompt_token_ids
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    asked = llm.llm_engine.preparer.transcriber.prompt(SpeechTask(prompt="Names: Ada"))
    assert llm.get_tokenizer().decode(asked.token_ids) == text


def test_an_answer_is_a_language_and_then_text(llm):
    transcriber, encode = llm.llm_engine.preparer.transcriber, llm.get_tokenizer().encode
    heard = transcriber.read(encode("language German<asr_text>Hallo<|im_end|>"), SpeechTask(), 3)
    assert (heard.language, heard.segments) == ("de", [(0, 3, encode("Hallo"))])
    assert not transcriber.read(encode("langu"), SpeechTask(), 3).segments
    assert transcriber.read(encode("language None<asr_text><|im_end|>"), SpeechTask(), 3)[:2] == (
        None,
        [],
    )
    asked = transcriber.prompt(SpeechTask(language="de"))
    assert llm.get_tokenizer().decode(asked.token_ids).endswith("language German<asr_text>")


def test_the_layout_that_was_first_published(oracle, tmp_path):
    folder = shutil.copytree(qwen3_asr(), tmp_path / "model")
    values = json.loads((folder / "config.json").read_text())
    text = values["text_config"] | {"model_type": "qwen3_asr_text"}
    text["rope_theta"] = text.pop("rope_parameters")["rope_theta"]
    text["rope_scaling"] = {
        "interleaved": True,
        "mrope_interleaved": True,
        "mrope_section": [12, 10, 10],
        "rope_type": "default",
        "type": "default",
    }
    thinker = {
        "model_type": "qwen3_asr_thinker",
        "architectures": ["Qwen3ASRThinkerForConditionalGeneration"],
        "text_config": text,
        "audio_config": values["audio_config"] | {"model_type": "qwen3_asr_audio_encoder"},
        "audio_token_id": values["audio_token_id"],
    }
    outer = {key: values[key] for key in ("architectures", "model_type")}
    (folder / "config.json").write_text(json.dumps(outer | {"thinker_config": thinker}))

    def renamed(name):
        name = name.replace("model.multi_modal_projector.linear_", "audio_tower.proj")
        return "thinker." + re.sub(r"^model\.(?=audio)|(?<=model\.)language_model\.", "", name)

    tensors = {renamed(k): x for k, x in load_file(folder / "model.safetensors").items()}
    save_file(tensors, tmp_path / "renamed")
    shutil.move(tmp_path / "renamed", folder / "model.safetensors")
    with start(folder) as llm:
        oracle.check(llm, qwen_prompts()[1:3])


def test_refusals(llm):
    prompt = qwen_prompts()[0]
    with pytest.raises(VLLMValidationError, match=r"Audio 0 .* takes 1170 tokens"):
        llm.generate(prompt | {"multi_modal_data": {"audio": sound(90)}})
    with pytest.raises(VLLMValidationError, match=r"1 audio placeholder.* and 2 audio"):
        llm.generate(prompt | {"multi_modal_data": {"audio": [sound(1), sound(1)]}})
    with pytest.raises(VLLMValidationError, match="is a video, and this model takes no video"):
        llm.chat([{"role": "user", "content": [{"type": "video_url", "video_url": {"url": ""}}]}])
    with pytest.raises(VLLMValidationError, match="not in allowed_media_domains"):
        llm.generate(prompt | {"multi_modal_data": {"audio": "http://127.0.0.1/a.wav"}})
