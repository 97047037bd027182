"""What is particular to recurrent state: its memory, and where a prefix hit can end."""

import re

import pytest

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from support.speculation import FEW, counts, speculation
from vllm.exceptions import NotEnoughMemoryError

SLOT = 2 * 128 * (16 + 3) * 4  # Two Mamba layers' scans and convolutions, in both tiny models.
BLOCK = 2 * 2 * 16 * 16 * 4  # Of Jamba's one attention layer.


def layout(llm):
    return llm.llm_engine._engine._executor.cache_layout


def cached(llm, family, prompt):
    (output,) = llm.generate([prompt], greedy(4, logprobs=1), use_tqdm=False)
    oracle(checkpoint(family)).check(output)
    return output.num_cached_tokens


@pytest.mark.parametrize("family", ["jamba", "baichuan-m1"])
def test_a_shared_prefix_of_plain_tokens_is_a_hit_in_part_and_then_in_whole(family):
    system, *questions = random_prompts(70, 30, 40, 50)
    with start(checkpoint(family), block_size=16) as llm:
        assert [cached(llm, family, system + each) for each in questions] == [0, 48, 64]


def test_prompts_that_arrive_together_share_a_prefix():
    system, *questions = random_prompts(200, 9, 20, 30)
    with start(checkpoint("jamba"), block_size=16) as llm:
        outputs = llm.generate([system + each for each in questions], greedy(4, logprobs=1))
    assert [output.num_cached_tokens for output in outputs] == [0, 176, 192]
    for output in outputs:
        oracle(checkpoint("jamba")).check(output)


@pytest.mark.parametrize("method", [None, "ngram"])
@pytest.mark.parametrize("family", ["jamba", "gemma2"])
def test_an_agent_hits_its_system_prompt_and_each_turn(family, method):
    """The template drops the opening of the last reply's reasoning."""
    config = method and speculation(method)
    with start(checkpoint(family), block_size=16, speculative_config=config) as llm:

        def ask(messages):
            params = greedy(20, logprobs=1, allowed_token_ids=FEW)
            options = {"chat_template_kwargs": {"mood": "Let me think. "}, "use_tqdm": False}
            (output,) = llm.chat(messages, params, **options)
            oracle(checkpoint(family)).check(output, greedy=False)
            return output

        def whole_blocks(output, message):
            end = llm.get_tokenizer().convert_tokens_to_ids("<|end|>")
            ends = [i for i, token in enumerate(output.prompt_token_ids) if token == end]
            return ends[message] // 16 * 16

        system = {"role": "system", "content": "SYSTEM PROMPT " * 6}
        assert ask([system, {"role": "user", "content": "A" * 150}]).num_cached_tokens == 0
        messages = [system, {"role": "user", "content": "B" * 40}]
        output = ask(messages)
        assert output.num_cached_tokens >= whole_blocks(output, 0) > 64
        for turn in "CDE":
            messages += [
                {"role": "assistant", "content": "ok"},
                {"role": "user", "content": turn * 37},
            ]
            before, output = output, ask(messages)
            assert output.num_cached_tokens >= whole_blocks(before, -1)
        assert not method or counts(llm)["accepted_tokens"]


def test_each_step_of_a_long_prompt_leaves_a_snapshot():
    prompt, other = random_prompts(200, 9)
    with start(checkpoint("mamba"), block_size=16, max_num_batched_tokens=50) as llm:
        assert cached(llm, "mamba", prompt) == 0
        assert cached(llm, "mamba", prompt[:130] + other) == 96
        llm.reset_prefix_cache()
        assert cached(llm, "mamba", prompt) == 0


@pytest.mark.parametrize("family", ["mamba", "jamba"])
def test_slots_and_blocks_share_the_budget(family):
    budget = 20 * SLOT
    with start(checkpoint(family), kv_cache_memory_bytes=budget, block_size=16) as llm:
        blocks = sum(group.num_blocks for group in layout(llm).groups)
        assert 0 <= budget - layout(llm).state_slots * SLOT - blocks * BLOCK < BLOCK
        for output in llm.generate(random_prompts(*range(1, 31)), greedy(logprobs=0)):
            oracle(checkpoint(family)).check(output)  # More of them than there are slots.
    with pytest.raises(NotEnoughMemoryError, match="Recurrent state takes") as refusal:
        start(checkpoint(family), kv_cache_memory_bytes=2 * SLOT - 1, block_size=16)
    enough = int(re.search(r"kv_cache_memory_bytes=(\d+)", str(refusal.value))[1])
    start(checkpoint(family), kv_cache_memory_bytes=enough, block_size=16).close()
