"""Models of speech in 16 bits with graphs, against Transformers in float32."""

import pytest
import torch

from support.gpu import HOPPER
from support.speech import (
    GERMAN,
    NO_TIMESTAMPS,
    START,
    TRANSCRIBE,
    SpeechOracle,
    qwen3_asr,
    qwen_prompts,
    save_whisper,
    sound,
    whisper_prompts,
)
from vllm import LLM, SamplingParams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SMALL = {"max_num_batched_tokens": 64, "max_num_seqs": 8, "kv_cache_memory_bytes": 2**27}


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    """It hears 30 s, so that attention has a real model's 1,500 keys to split."""
    return save_whisper(tmp_path_factory.mktemp("whisper"), window=30)


@pytest.mark.parametrize("disabled", ["", "HopperCrossAttention"])
@pytest.mark.parametrize(("kv_cache_dtype", "tolerance"), [("auto", 0.1), ("fp8", 0.6)])
def test_whisper_chunked_preempted_and_with_its_slots_reused(
    whisper, kv_cache_dtype, tolerance, disabled, monkeypatch
):
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", disabled)
    oracle, settings = SpeechOracle(whisper), SMALL | {"num_gpu_blocks_override": 6}
    with LLM(whisper, dtype="float16", kv_cache_dtype=kv_cache_dtype, **settings) as llm:
        absorbed = "CrossAttentionOp: HopperCrossAttention" in llm.llm_engine.info.kernels
        assert absorbed == (HOPPER and not disabled)
        oracle.check(llm, whisper_prompts(12), new_tokens=40, tolerance=tolerance)
        assert llm.llm_engine.stats().preemptions
        oracle.check(llm, whisper_prompts(3)[:1], tolerance=tolerance)


def test_whispers_timestamps_rise_and_pair(whisper):
    header = [START, GERMAN, TRANSCRIBE]
    prompts = [
        {"prompt_token_ids": header, "multi_modal_data": {"audio": sound(3, i)}} for i in range(8)
    ]
    params = SamplingParams(temperature=1, seed=0, max_tokens=40)
    with LLM(whisper, dtype="bfloat16", **SMALL) as llm:
        outputs = [output.outputs[0].token_ids for output in llm.generate(prompts, params)]
    for ids in outputs:
        stamps = [token for token in ids if token > NO_TIMESTAMPS]
        assert NO_TIMESTAMPS < ids[0] <= NO_TIMESTAMPS + 11 and stamps == sorted(stamps)
        shape = "".join("t" if token > NO_TIMESTAMPS else "w" for token in ids)
        assert not shape.startswith("tt") and "ttt" not in shape and "wtww" not in shape
    assert sum(token > NO_TIMESTAMPS for ids in outputs for token in ids) > 2 * len(outputs)


def test_qwen3_asr_chunked_and_on_prefix_hits():
    oracle = SpeechOracle(qwen3_asr())
    with LLM(qwen3_asr(), dtype="bfloat16", **SMALL) as llm:
        oracle.check(llm, qwen_prompts(), tolerance=0.4)
        assert oracle.check(llm, qwen_prompts()[3:4], tolerance=0.4)[0].num_cached_tokens
