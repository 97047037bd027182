"""With `VLLM_BATCH_INVARIANT`, a request gets the same bits however it is run."""

import json
from pathlib import Path

import pytest

from support.checkpoints import random_prompts, save_checkpoint
from support.gpu import needs_hopper
from support.oracle import Oracle
from support.speculation import counts
from vllm import LLM, SamplingParams
from vllm.exceptions import VLLMValidationError

pytestmark = needs_hopper

CONTEXT = 1536
# Wide enough that the usual matmuls would split, and that tiles differ with the batch.
SIZES = {"hidden_size": 1024, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 128}
SIZES |= {"max_position_embeddings": CONTEXT}
EXPERTS = {"moe_intermediate_size": 256}
GPT_OSS = {"head_dim": 64, "rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
CASES = {  # A scheme's name quantizes the checkpoint. A format's config is for dummy weights.
    "llama": ("llama", {}, None),
    "odd-sizes-and-biases": ("llama-tied-biased", {"vocab_size": 389}, None),
    "qwen3": ("qwen3", {}, None),
    "window": ("mistral", {"sliding_window": 150}, None),
    "wide-heads": ("gemma3", {"head_dim": 256, "num_attention_heads": 4}, None),
    "sinks": ("gpt-oss", GPT_OSS, None),
    "experts": ("qwen3-moe", EXPERTS, None),
    "shared-expert": ("qwen2-moe", EXPERTS, None),
    "fp8": ("llama", {}, "fp8"),
    "fp8-experts": ("qwen3-moe", EXPERTS, "fp8"),
    "block-fp8": ("llama", {}, BLOCKS),
    "block-fp8-experts": ("qwen3-moe", EXPERTS, BLOCKS),
    "mxfp4": ("gpt-oss", GPT_OSS, MXFP4),
    "int4": ("llama", {}, "int4"),
    "int8": ("llama", {}, "int8"),
}
PROMPTS = random_prompts(1, 17, 63, 64, 130, 300, 700, 1200)
SETTINGS = {"dtype": "bfloat16", "max_model_len": CONTEXT, "kv_cache_memory_bytes": 2**27}
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "max_tokens": 70, "logprobs": 8, "ignore_eos": True}
PARAMS = [SamplingParams(seed=seed, **SAMPLED) for seed in range(len(PROMPTS))]


@pytest.fixture(autouse=True)
def _invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")


def settings_for(folder, quantization):
    if not isinstance(quantization, dict):
        return SETTINGS | {"quantization": quantization}
    path = Path(folder, "config.json")
    path.write_text(
        json.dumps(json.loads(path.read_text()) | {"quantization_config": quantization})
    )
    return SETTINGS | {"load_format": "dummy"}


def bits(outputs):
    return [(each.outputs[0].token_ids, each.outputs[0].logprobs) for each in outputs]


def same(outputs, expected):
    """For each request. A failure then shows which differ."""
    return [ours == theirs for ours, theirs in zip(bits(outputs), bits(expected), strict=False)]


@pytest.mark.parametrize("case", CASES)
def test_however_a_request_is_run(case, tmp_path):
    family, sizes, quantization = CASES[case]
    folder = save_checkpoint(tmp_path, family, **SIZES | sizes)
    settings, found = settings_for(folder, quantization), {}
    with LLM(folder, max_num_seqs=300, **settings) as llm:
        alone = [llm.generate([x], y)[0] for x, y in zip(PROMPTS, PARAMS, strict=True)]
        found["on a prefix hit"] = same(hits := llm.generate(PROMPTS, PARAMS), alone)
        assert hits[-1].num_cached_tokens
        for others in 0, 40, 280:
            llm.reset_prefix_cache()
            outputs = llm.generate(
                PROMPTS + random_prompts(*[5] * others), PARAMS + PARAMS[:1] * others
            )
            found[f"among {others} more"] = same(outputs, alone)
        whole = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in alone]
        scored = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=8))
        found["as a prompt"] = [
            ours.prompt_logprobs[len(theirs.prompt_token_ids) :] == theirs.outputs[0].logprobs
            for ours, theirs in zip(scored, alone, strict=True)
        ]

    tight = {"max_num_batched_tokens": 77, "max_num_seqs": 8, "num_gpu_blocks_override": 25}
    with LLM(folder, enable_prefix_caching=False, **settings, **tight) as llm:
        found["chunked and preempted"] = same(llm.generate(PROMPTS, PARAMS), alone)
        preemptions = llm.llm_engine.stats().preemptions

    drafts = {"method": "draft_model", "model": folder, "num_speculative_tokens": 4}
    with LLM(folder, speculative_config=drafts, max_num_seqs=8, **settings) as llm:
        found["with speculation"] = same(llm.generate(PROMPTS, PARAMS), alone)
        assert counts(llm)["accepted_tokens"]

    assert {name: each for name, each in found.items() if not all(each)} == {}
    assert preemptions or case != "llama"
    if not quantization:  # Equal bits could all be wrong.
        oracle, output = Oracle(folder, CONTEXT), alone[5]
        tokens, entries = output.outputs[0].token_ids, output.outputs[0].logprobs
        rows = oracle.generated_logprobs(PROMPTS[5], list(tokens))[len(PROMPTS[5]) - 1 : -1]
        gaps = [abs(x[t].logprob - row[t]) for t, x, row in zip(tokens, entries, rows, strict=True)]
        assert sorted(gaps)[len(gaps) // 2] < 0.1


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_backend": "triton"}),
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("llama", {"enable_lora": True}),
        ("llama", {"model_impl": "transformers"}),
        ("qwen3.5", {}),
    ],
)
def test_what_is_not_invariant_is_refused(family, settings, tmp_path):
    folder = save_checkpoint(tmp_path, family, **SIZES)
    with pytest.raises(VLLMValidationError, match="VLLM_BATCH_INVARIANT"):
        LLM(folder, max_num_seqs=8, **SETTINGS, **settings)
