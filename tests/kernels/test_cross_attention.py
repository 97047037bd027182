"""Whisper on the GPU's attention kernels, captured steps included, with no GPU."""

import pytest

from support.gpu import REAL, Interpreted
from support.speech import SpeechOracle, save_whisper, whisper_prompts
from vllm import LLM
from vllm.plugins.kinds import PLATFORMS


@pytest.mark.slow
@pytest.mark.skipif(REAL, reason="tests/gpu does this on the device")
def test_matches_transformers(monkeypatch, tmp_path):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    PLATFORMS.register("interpreted", Interpreted)
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 64, "decoder_attention_heads": 1}
    folder = save_whisper(tmp_path, **sizes)
    settings = {"max_num_batched_tokens": 20, "max_num_seqs": 2, "async_scheduling": True}
    with LLM(folder, device="interpreted", dtype="float32", block_size=64, **settings) as llm:
        assert "Attention: triton" in " ".join(llm.llm_engine.info.kernels)
        prompts = whisper_prompts(4)
        SpeechOracle(folder).check(llm, [*prompts[:2], prompts[3]], new_tokens=3)
