"""RoPE scalings that change once a sequence passes the original length, which here is 128."""

import random

import pytest
import torch
import transformers

from support.checkpoints import FAMILIES, checkpoint, random_prompts, save_checkpoint
from support.engines import drain, greedy, start
from support.oracle import oracle
from support.speculation import FEW

ORIGINAL, LENGTH = 128, 256
FALLBACK = {"model_impl": "transformers"}
NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1, "adaptive": False}


@pytest.mark.parametrize("family", ["phi3", "llama-dynamic"])
@pytest.mark.parametrize("arguments", [{}, FALLBACK], ids=["native", "fallback"])
def test_a_short_request_gets_what_transformers_generates(family, arguments):
    (prompt,) = random_prompts(40)
    with start(checkpoint(family), max_model_len=LENGTH, **arguments) as llm:
        (output,) = llm.generate([prompt], greedy(10), use_tqdm=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=10, eos_token_id=None)
    assert list(output.outputs[0].token_ids) == expected[0, 40:].tolist()


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("phi3", {}),
        ("llama-dynamic", {"async_scheduling": True, "max_num_batched_tokens": 50}),
        ("llama-longrope", {"async_scheduling": True, "num_gpu_blocks_override": 20} | FALLBACK),
        pytest.param("phi3", {"pipeline_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
def test_short_long_and_growing_requests_together(family, arguments):
    prompts = random_prompts(20, ORIGINAL - 3, ORIGINAL + 1, ORIGINAL, 200, 5)
    with start(checkpoint(family), max_model_len=LENGTH, **arguments) as llm:
        outputs = llm.generate(prompts, greedy(8, logprobs=2, prompt_logprobs=1), use_tqdm=False)
    for output in outputs:
        assert len(output.outputs[0].token_ids) == 8
        oracle(checkpoint(family), LENGTH).check(output)


@pytest.mark.thorough
@pytest.mark.parametrize("arguments", [{}, FALLBACK], ids=["native", "fallback"])
def test_with_latent_attention(tmp_path, arguments):
    rope = FAMILIES["llama-longrope"][1]["rope_parameters"]
    folder = save_checkpoint(tmp_path, "deepseek-v2", rope_parameters=rope, head_dim=16)
    with start(folder, max_model_len=LENGTH, **arguments) as llm:
        outputs = llm.generate(random_prompts(9, ORIGINAL - 2, 140), greedy(5, logprobs=2))
    for output in outputs:
        oracle(folder, LENGTH).check(output)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(4))
def test_random_arrivals_with_shared_prefixes_and_little_room(seed):
    rng, folder, (text,) = random.Random(seed), checkpoint("llama-longrope"), random_prompts(170)
    draft = {"model": folder, "num_speculative_tokens": 3, "adaptive": False}
    arguments = {"block_size": 16, "num_gpu_blocks_override": 22, "max_num_seqs": 4}
    arguments |= {"async_scheduling": seed % 2 == 0, "max_num_batched_tokens": rng.randint(9, 99)}
    arguments |= {"speculative_config": draft if seed > 1 else None}
    with start(folder, max_model_len=LENGTH, **arguments) as llm:
        engine, outputs = llm.llm_engine, []
        for number in range(20):
            prompt = [*text[: rng.choice([8, 110, 120, 126, 150])], rng.randrange(4, 99)]
            beams = {"use_beam_search": True, "n": 2} if number % 5 == 0 else {}
            engine.add_request(str(number), prompt, greedy(rng.randint(1, 24), logprobs=1, **beams))
            for _ in range(rng.randrange(6)):
                outputs += engine.step()
        ended = [output for output in outputs + drain(engine) if output.finished]
    assert len(ended) == 20
    for output in ended:
        oracle(folder, LENGTH).check(output, greedy=False)


def test_draft_tokens_stop_at_the_original_length():
    prompts = [(FEW * 40)[: ORIGINAL - gap] for gap in range(2, 8)]
    with start(checkpoint("phi3"), speculative_config=NGRAM) as llm:
        params = greedy(12, logprobs=1, allowed_token_ids=FEW[:1])
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert sum(llm.llm_engine.stats().drafts.num_accepted)
    for output in outputs:
        oracle(checkpoint("phi3"), LENGTH).check(output, greedy=False)


@pytest.fixture(scope="module")
def llm():
    with start(checkpoint("llama-longrope"), block_size=16, max_num_batched_tokens=32) as llm:
        yield llm


def test_short_and_long_requests_share_no_block(llm):
    (long,) = random_prompts(150)
    hits = []
    for prompt in long[:100], long, long[:100], long:
        (output,) = llm.generate([prompt], greedy(2, logprobs=1), use_tqdm=False)
        oracle(checkpoint("llama-longrope"), LENGTH).check(output)
        hits.append(output.num_cached_tokens)
    assert hits == [0, 0, 96, 144]


def test_short_requests_and_a_long_prompt_take_turns(llm):
    engine, (short, long) = llm.llm_engine, random_prompts(4, 150, seed=1)
    engine.add_request("short", short, greedy(40))
    engine.add_request("long", long, greedy(1))
    ids = [output.request_id for output in drain(engine)]
    assert 4 <= ids.index("long") < 10
