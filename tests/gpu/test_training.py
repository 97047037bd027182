"""Updates under captured CUDA graphs, sleep that frees the card, and TRL's GRPO."""

import gc
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from support.checkpoints import random_prompts, save_checkpoint
from support.engines import greedy
from support.gpu import DEVICE, HOPPER, needs_gpu
from support.oracle import Oracle
from support.reloading import disturb, tensors_of
from support.training import LibraryClient, sender
from vllm import LLM, SamplingParams
from vllm.exceptions import NotEnoughMemoryError, WeightsUnavailableError

pytestmark = needs_gpu

WIDE = {"hidden_size": 512, "intermediate_size": 1280, "head_dim": 128}
PROMPTS = random_prompts(35, 90, 3, 17, 60)
CACHE = 2**30
# That much for the model `large`, whose four layers have two KV heads of 128 features.
BLOCKS = {"block_size": 64, "num_gpu_blocks_override": CACHE // (4 * 2 * 2 * 128 * 64 * 2)}


def start(folder, **settings):
    defaults = {"kv_cache_memory_bytes": CACHE, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    defaults |= {"max_cudagraph_capture_size": 64, "enable_prefix_caching": False}
    return LLM(str(folder), device=DEVICE, dtype="bfloat16", **defaults | settings)


def answers(llm):
    """Alone, where each decode step is one token, and in a batch."""
    params = greedy(6, logprobs=2)
    outputs = [*llm.generate(PROMPTS[:1], params), *llm.generate(PROMPTS, params)]
    steps = (step for output in outputs for step in output.outputs[0].logprobs)
    return [{token: score.logprob for token, score in step.items()} for step in steps]


def on_device(folder):
    return {name: tensor.to(DEVICE) for name, tensor in tensors_of(folder).items()}


def held():
    """What this process's tensors take, and what it has taken from the card."""
    gc.collect()
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("llama", None),
        ("llama", "fp8"),
        ("llama", "int4"),
        ("qwen3-moe", None),
        ("qwen3-moe", "fp8"),
    ],
)
def test_graphs_use_the_new_weights(family, quantization, tmp_path, monkeypatch):
    sizes = WIDE | ({"moe_intermediate_size": 256, "num_experts": 16} if "moe" in family else {})
    folder = save_checkpoint(tmp_path, family, **sizes)
    with start(folder, quantization=quantization) as fresh:
        expected = answers(fresh)

    links = []
    if HOPPER:
        from vllm_kernels_cuda.hopper.chain import Chains

        link = Chains.linear
        monkeypatch.setattr(Chains, "linear", lambda *x: links.append(None) or link(*x))
    with start(folder, quantization=quantization, load_format="dummy") as llm:
        captured = len(links)
        assert captured or not HOPPER or quantization == "int4"  # The chain lacks its groups.
        assert answers(llm) != expected
        llm.load_weights(iter(on_device(folder).items()))
        assert answers(llm) == expected and len(links) == captured

        for level in 1, 2:  # The tensors move, and so the graphs are captured again.
            llm.sleep(level)
            llm.wake_up(["weights"])
            if level == 2:
                llm.load_weights(on_device(folder))
            llm.wake_up(["kv_cache"])
            assert answers(llm) == expected


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    sizes = {
        "hidden_size": 1024,
        "intermediate_size": 8192,
        "head_dim": 128,
        "num_key_value_heads": 2,
    }
    return save_checkpoint(tmp_path_factory.mktemp("large"), num_hidden_layers=4, **sizes)


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_card_and_each_tag_takes_its_part_back(level, large):
    new = tensors_of(large)
    disturb(new)
    weights = sum(2 * tensor.numel() for tensor in new.values() if tensor.ndim == 2)
    with start(large, **BLOCKS) as llm:
        llm.load_weights(new)
        expected, awake = answers(llm), held()
        for _ in range(2):
            llm.sleep(level)
            asleep = held()
            assert awake[0] - asleep[0] >= 0.99 * (weights + CACHE)
            assert awake[1] - asleep[1] >= 0.5 * weights + 0.95 * CACHE
            llm.wake_up(tags=["weights"])
            assert 0.99 * weights <= held()[0] - asleep[0] < 1.2 * weights
            if level == 2:
                with pytest.raises(WeightsUnavailableError, match="dropped"):
                    answers(llm)
                llm.load_weights(new)
            llm.wake_up(tags=["kv_cache"])
            assert answers(llm) == expected
            assert held()[0] < 1.1 * awake[0]


def test_waking_on_a_full_card_can_be_tried_again(large):
    with start(large, **BLOCKS) as llm:
        llm.load_weights(on_device(large))
        expected = answers(llm)
        llm.sleep()
        rest = torch.empty(torch.cuda.mem_get_info()[0] - CACHE, dtype=torch.uint8, device=DEVICE)
        with pytest.raises(NotEnoughMemoryError, match="Waking takes"):
            llm.wake_up()
        del rest
        llm.wake_up()
        assert answers(llm) == expected


def test_a_trainer_on_the_same_card_broadcasts_its_weights(tmp_path):
    folder = save_checkpoint(tmp_path, **WIDE)
    with start(folder, load_format="dummy") as llm:
        sender(LibraryClient(llm), on_device(folder)).send_weights()
        Oracle(folder).check(llm.generate(PROMPTS[:1], greedy(6, logprobs=2))[0], 0.25)


def test_processed_logprobs_are_those_of_the_tokens_that_were_left(tmp_path):
    params = SamplingParams(temperature=0.7, top_k=3, logprobs=8, max_tokens=6, seed=0)
    with start(save_checkpoint(tmp_path, **WIDE), logprobs_mode="processed_logprobs") as llm:
        outputs = llm.generate(PROMPTS, params)
    for step in (step for output in outputs for step in output.outputs[0].logprobs):
        chances = torch.tensor([score.logprob for score in step.values()]).exp()
        assert chances[0] > 0 and chances.sum() == pytest.approx(1, abs=1e-3)
        assert 3 <= chances.count_nonzero() < 8  # Ties all pass.


@pytest.mark.skipif(not find_spec("trl"), reason="needs TRL")
@mock.patch.dict(os.environ, HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", DO_NOT_TRACK="1")
def test_grpo_with_sleep(tmp_path):
    from support.grpo import grpo_trainer, logged, logprob_gaps, logprobs_of

    folder = save_checkpoint(tmp_path / "model", **WIDE)
    settings = {"max_steps": 4, "per_device_train_batch_size": 8, "max_completion_length": 16}
    trainer = grpo_trainer(
        folder, tmp_path, vllm_enable_sleep_mode=True, learning_rate=2e-3, **settings
    )
    ids = PROMPTS[0]
    before = logprobs_of(trainer.model, ids)
    trainer.train()
    gaps = logprob_gaps(trainer)
    assert len(gaps) == 4 and max(gaps) < 0.5 and all(logged(trainer, "grad_norm"))

    trainer.vllm_generation.sync_weights()
    with trainer.vllm_generation.llm as llm:
        (output,) = llm.generate([ids], greedy(1, prompt_logprobs=0))
    pairs = zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    engine = torch.tensor([scores[token].logprob for scores, token in pairs])
    gap, moved = ((engine - x).abs().mean() for x in (logprobs_of(trainer.model, ids), before))
    print(
        f"Largest gaps by step: {gaps}. Now {gap:.3f} from the trainer, {moved:.3f} from the start."
    )
    assert gap < 0.08 and moved > 3 * gap
