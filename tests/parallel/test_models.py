"""Every family and every quantized format, sharded in every way, against its oracle."""

import pytest

from support.checkpoints import FAMILIES, checkpoint, random_prompts, save_checkpoint
from support.engines import greedy, start
from support.oracle import Oracle
from support.quantized import SAVED, engine, error, expected, logprobs
from vllm.api import QuantScheme

pytestmark = pytest.mark.usefixtures("threads")

WAYS = {
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "four": {"tensor_parallel_size": 4},  # More ranks than KV heads, and uneven shares.
    "experts": {"tensor_parallel_size": 4, "enable_expert_parallel": True},
    "both": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
    "three stages": {"pipeline_parallel_size": 3},
}
QUICK = [
    *[(name, "tensor") for name in ("gpt-neox", "mamba", "qwen2-moe")],
    ("llama-tied-biased", "both"),
    ("qwen2-windowed", "pipeline"),  # Each stage has a cache group that the other lacks.
    ("jamba", "three stages"),  # And here, recurrent state.
    ("qwen3", "four"),
    ("deepseek-v3", "experts"),
]
NO_PIPELINE = {"gemma4-e": "read the cache of others"}
NO_PIPELINE |= dict.fromkeys(("qwen3-vl", "qwen3-vl-moe"), "which reads the tower")
REST = [
    pytest.param(name, way, marks=pytest.mark.slow)
    for name in sorted(FAMILIES)
    for way in ("tensor", "pipeline")
    if (name, way) not in QUICK and not (way == "pipeline" and name in NO_PIPELINE)
]


@pytest.mark.parametrize(("family", "way"), QUICK + REST)
def test_a_family_matches_transformers(family, way):
    oracle, prompts = Oracle(checkpoint(family), 128), random_prompts(70, 17, 1, vocab_size=300)
    limits = {"max_model_len": 128, "max_num_batched_tokens": 40, "max_num_seqs": 4}
    with start(checkpoint(family), **limits, **WAYS[way]) as llm:
        outputs = llm.generate(prompts, greedy(5, logprobs=2, prompt_logprobs=1), use_tqdm=False)
        outputs += llm.generate(prompts[:1], greedy(2, logprobs=2), use_tqdm=False)
    assert outputs[-1].num_cached_tokens
    for output in outputs:
        oracle.check(output)


@pytest.mark.slow
@pytest.mark.parametrize("family", NO_PIPELINE)
def test_a_family_whose_stages_would_need_each_other_is_refused(family):
    with pytest.raises(ValueError, match=NO_PIPELINE[family]):
        start(checkpoint(family), **WAYS["pipeline"])


def test_stages_pass_on_every_bit():
    """Mamba's residual stream is wider than its type."""

    def scores(**way):
        with start(checkpoint("mamba"), dtype="bfloat16", enforce_eager=True, **way) as llm:
            [output] = llm.generate(random_prompts(30), greedy(4, logprobs=3), use_tqdm=False)
        return output.outputs[0].logprobs

    assert scores(**WAYS["pipeline"]) == scores()


QUICK_FORMATS = "gptq-4-order", "awq", "gptq-experts"
SCALED_BY_TOKEN = "compressed-fp8-dynamic", "compressed-fp8-block", "compressed-w8a8", "fp8-block"


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(each.name, marks=[] if each.name in QUICK_FORMATS else pytest.mark.slow)
        for each in sorted(SAVED.iterdir())
    ],
)
def test_a_quantized_checkpoint_matches_its_tool(name, monkeypatch):
    prompt, logits = expected(name)
    if name in SCALED_BY_TOKEN:  # Each rank finds a scale for its own inputs, so they round apart.
        with engine(SAVED / name, tensor_parallel_size=2) as llm:
            assert error(logprobs(llm, prompt), logits) < 0.15
        monkeypatch.setattr(QuantScheme, "quantize_activations", lambda self, x, scale: x)
        with engine(SAVED / name) as llm:
            logits = logprobs(llm, prompt)
    cache = "fp8" if name == "compressed-fp8-static" else "auto"
    with engine(SAVED / name, tensor_parallel_size=2, kv_cache_dtype=cache) as llm:
        assert error(logprobs(llm, prompt), logits) < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("way", ["tensor", "pipeline"])
@pytest.mark.parametrize(
    "file", sorted(SAVED.with_name("gguf").glob("*.gguf")), ids=lambda x: x.stem
)
def test_a_gguf_file_matches_one_rank(file, way, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    [prompt] = random_prompts(20, vocab_size=90)
    with engine(file) as alone:
        if way == "pipeline" and alone.model_config.hf_config.num_hidden_layers < 2:
            pytest.skip("It has one layer.")
        with engine(file, **WAYS[way]) as llm:
            assert error(logprobs(llm, prompt), logprobs(alone, prompt)) < 1e-4


@pytest.mark.parametrize("family", ["llama", pytest.param("mixtral", marks=pytest.mark.slow)])
def test_weights_that_are_quantized_as_they_load(family, tmp_path, monkeypatch):
    """Groups of inputs stay whole, so each weight is rounded as it is on one rank."""
    monkeypatch.setenv("VLLM_CPU_ISA", "torch")  # The kernels' own rounding can swap two experts.
    model = save_checkpoint(tmp_path, family, hidden_size=256, intermediate_size=384)
    [prompt] = random_prompts(20)
    with engine(model, quantization="int4") as alone:
        rows = logprobs(alone, prompt)
    with engine(model, quantization="int4", **WAYS["tensor"]) as llm:
        assert error(logprobs(llm, prompt), rows) < 1e-4
