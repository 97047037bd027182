"""Plain checkpoints quantized as they load, dummy weights, and the FP8 cache."""

import json
from statistics import median

import pytest
import torch

from support.checkpoints import checkpoint, random_prompts
from support.oracle import oracle
from support.quantized import SAVED, engine, error, logprobs

(PROMPT,) = random_prompts(20)
# The error in the logits lies between these: it is rounded, and no worse than rounding explains.
ERRORS = {"int8": (0.005, 0.06), "fp8": (0.05, 0.3), "int4": (0.1, 0.5)}


def distance(family, device="cpu", **arguments):
    """For the median token, since rounding sends a few to other experts."""
    with engine(checkpoint(family), device, **arguments) as llm:
        rows = zip(logprobs(llm, PROMPT), oracle(checkpoint(family)).logits(PROMPT), strict=True)
    return median(error(ours[None], theirs[None]) for ours, theirs in rows)


@pytest.mark.parametrize("method", ERRORS)
def test_each_method_stays_near_the_plain_model(method, device):
    least, most = ERRORS[method]
    assert least < distance("llama", device, quantization=method) < most


@pytest.mark.parametrize("family", ["gpt2", "gpt-neox", "qwen3-moe", "deepseek-v3"])
def test_transposed_interleaved_and_expert_weights(family):
    least, most = ERRORS["int8"]
    assert least < distance(family, quantization="int8") < most


@pytest.mark.parametrize(("name", "most"), [("fp8", 0.08), ("fp8_e5m2", 0.16)])
def test_an_fp8_cache_holds_twice_the_tokens(name, most, device):
    assert 0.01 < distance("qwen3", device, kv_cache_dtype=name) < most
    blocks = []
    for kind in "auto", name:
        settings = {"dtype": "bfloat16", "max_num_seqs": 64, "kv_cache_memory_bytes": 2**20}
        with engine(checkpoint("qwen3"), device, kv_cache_dtype=kind, **settings) as llm:
            blocks.append(llm.llm_engine.info.num_blocks)
    assert blocks[1] == pytest.approx(2 * blocks[0], abs=2)


@pytest.mark.parametrize(
    "name", ["gptq-4-order", "awq", "compressed-fp8-static", "fp8-block", "aqlm-2x8"]
)
def test_dummy_weights_follow_the_quantization_config(name, tmp_path):
    config = json.loads((SAVED / name / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    kernels = []
    for folder, load_format in (SAVED / name, "auto"), (tmp_path, "dummy"):
        with engine(folder, load_format=load_format) as llm:
            kernels.append(llm.llm_engine.info.kernels)
            assert torch.isfinite(logprobs(llm, [5, 6, 7])).all()
    assert kernels[0] == kernels[1]
