"""Each proposer in bfloat16, with graphs and overlap, against Transformers."""

import pytest

from support.checkpoints import checkpoint, random_prompts, save_checkpoint
from support.engines import greedy
from support.gpu import needs_gpu
from support.mtp import MTP, with_head
from support.oracle import Oracle, oracle
from support.speculation import FEW, METHODS, counts, speculation, target
from vllm import LLM, SamplingParams

pytestmark = needs_gpu

PROMPTS = [*random_prompts(1, 17, 60, 130), FEW * 5]
SETTINGS = {"dtype": "bfloat16", "max_num_seqs": 8, "max_num_batched_tokens": 64}
SETTINGS["kv_cache_memory_bytes"] = 2**26


@pytest.mark.parametrize("method", METHODS)
def test_a_proposer(method):
    values = {"allowed_token_ids": FEW, "frequency_penalty": 0.1, "logprobs": 1}
    sampled = SamplingParams(seed=0, top_p=0.9, max_tokens=40, **values)
    with LLM(target(), speculative_config=speculation(method), **SETTINGS) as llm:
        for params in greedy(40, logprobs=1), sampled:
            for output in llm.generate(PROMPTS, params):
                oracle(target()).check(output, 0.4, greedy=params is not sampled)
        assert 0 < counts(llm)["accepted_tokens"] < counts(llm)["draft_tokens"]


def test_a_model_with_wide_heads_that_drafts_for_itself(tmp_path):
    folder = save_checkpoint(tmp_path, head_dim=128)
    config = speculation("draft_model", model=folder)
    with LLM(folder, speculative_config=config, **SETTINGS) as llm:
        for prompts in PROMPTS, PROMPTS[2:3]:
            for output in llm.generate(prompts, greedy(80, logprobs=1)):
                oracle(folder).check(output, 0.25)
        assert counts(llm)["accepted_tokens"] > 0.8 * counts(llm)["draft_tokens"]


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4-moe", "qwen3.5"])
def test_multi_token_prediction(family, tmp_path):
    """In float32, where no router's choice flips. Rejections roll Qwen3.5's state back."""
    with_head(family, tmp_path)
    params = SamplingParams(seed=0, temperature=2, max_tokens=40, logprobs=1, ignore_eos=True)
    settings = SETTINGS | {"dtype": "float32", "max_model_len": 256}
    with LLM(str(tmp_path), speculative_config=MTP, **settings) as llm:
        outputs = llm.generate(PROMPTS, params)
        assert 0 < counts(llm)["accepted_tokens"] < counts(llm)["draft_tokens"]
    for output in outputs:
        Oracle(checkpoint(family), 256).check(output, 0.02, greedy=False)
