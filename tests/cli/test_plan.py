"""`vllm plan`, against real starts and checkpoints."""

import json
import re
from pathlib import Path

import pytest
import torch

from support.checkpoints import FAMILIES, checkpoint
from support.engines import start
from vllm import LLM
from vllm.plugins.kinds import PLATFORMS

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


@pytest.fixture
def plan(vllm, monkeypatch):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    return lambda *words: json.loads(vllm("plan", *words, "--json")[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_about_its_checkpoints_size(plan, family):
    found = plan(checkpoint(family), "--card", "h100", "--dtype", "float32")
    stored = sum(file.stat().st_size for file in Path(checkpoint(family)).glob("*.safetensors"))
    assert found["fits"] and found["loads"][0]["tokens_per_second"] > 0
    if family.startswith("gemma4"):  # Its two RoPE tables are large beside so few weights.
        stored += 512 * (16 + 32) * 4
    if family != "gemma3-with-vision":  # Its tower is passed over.
        assert found["weight_bytes"] == pytest.approx(stored, rel=0.05)


@pytest.mark.parametrize("family", ["llama", "deepseek-v3", "gemma2"])
def test_the_context_shrinks_as_in_a_real_start(plan, family):
    settings = {"kv_cache_memory_bytes": 60_000, "max_num_batched_tokens": 64}
    flags = [word for name, value in settings.items() for word in (f"--{name}", value)]
    found = plan(checkpoint(family), "--device", "cpu", "--dtype", "float32", *flags)
    with start(checkpoint(family), **settings) as llm:
        assert found["max_model_len"] == llm.llm_engine.info.max_model_len < found["wanted_length"]
    assert found["loads"][-1]["requests"] == 1


def test_llama_3_8b_by_hand(plan):
    found = plan(SHAPES / "llama-3-8b", "--card", "H100", "--kv-cache-memory-bytes", 2**34)
    assert found["weight_bytes"] == 2 * 8_030_261_248
    assert [(x["length"], x["requests"]) for x in found["loads"]] == [
        (length, 2**34 // (length * 2 * 32 * 8 * 128 * 2)) for length in (1024, 4096, 8192)
    ]
    read = found["weight_bytes"] - 2 * 128256 * 4096
    assert found["single_tokens_per_second"] == pytest.approx(3.35e12 / read)


def test_each_remedy_fits(vllm, plan):
    model = SHAPES / "llama-3-8b", "--card", "a10", "--gpu-memory-utilization", 0.6
    status, text, _ = vllm("plan", *model)
    assert status == 3 and "does not fit" in text
    remedies = re.findall(r"^  (--.*) \(", text, re.MULTILINE)
    assert {"--quantization int4", "--tensor-parallel-size 2"} <= set(remedies)
    assert all(plan(*model, *flags.split())["fits"] for flags in remedies)


def test_an_unknown_card_lists_the_known(vllm):
    status, _, errors = vllm("plan", SHAPES / "llama-3-8b", "--card", "H1000")
    assert status == 1 and "--card must be one of" in errors and "H100," in errors


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU to itself")
@pytest.mark.slow
def test_the_cache_is_within_5_percent_of_a_real_start(plan):
    found = plan(SHAPES / "llama-3-8b")
    settings = {"skip_tokenizer_init": True, "max_num_batched_tokens": 8192}
    with LLM(SHAPES / "llama-3-8b", load_format="dummy", **settings) as llm:
        blocks = llm.llm_engine.info.num_blocks
    assert found["cache_bytes"] == pytest.approx(blocks * 64 * 2**17, rel=0.05)
