"""Whole models on the GPU's kernels, captured steps included, with no GPU."""

import pytest

from support import census
from support.checkpoints import checkpoint, random_prompts
from support.gpu import REAL, Interpreted, costly
from support.oracle import oracle
from vllm import LLM, SamplingParams
from vllm.plugins.kinds import PLATFORMS


@pytest.mark.skipif(REAL, reason="tests/gpu does this on the device")
@pytest.mark.parametrize(
    "family", ["qwen3", *(pytest.param(x, marks=costly) for x in ("gpt2", "jamba", "deepseek-v3"))]
)
def test_matches_transformers(family, monkeypatch):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    PLATFORMS.register("interpreted", Interpreted)
    folder = checkpoint(family)
    settings = {"max_num_batched_tokens": 20, "max_num_seqs": 2, "async_scheduling": True}
    with LLM(folder, device="interpreted", dtype="float32", **settings) as llm:
        assert "Attention: triton" in " ".join(llm.llm_engine.info.kernels)
        params = SamplingParams(temperature=0, max_tokens=4, logprobs=2, ignore_eos=True)
        for output in llm.generate(random_prompts(3, 30), params, use_tqdm=False):
            oracle(folder).check(output)


@pytest.mark.skipif(REAL, reason="tests/gpu does this on the device")
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("model_type", "kernel"), [("qwen3_5_text", "TritonDeltaScan"), ("kimi_linear", "TritonKDA")]
)
def test_the_fallbacks_recurrent_layers_match_transformers(model_type, kernel, monkeypatch):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    PLATFORMS.register("interpreted", Interpreted)
    model, folder = census.tiny(model_type)
    with census.engine(folder, device="interpreted", model_impl="transformers") as llm:
        assert any(line.endswith(kernel) for line in llm.llm_engine.info.kernels)
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=2, ignore_eos=True)
        (output,) = llm.generate(random_prompts(11, vocab_size=230), params, use_tqdm=False)
    assert census.greatest_error(model, output) < 2e-3
