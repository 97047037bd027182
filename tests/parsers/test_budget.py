"""`thinking_token_budget`, against Transformers' greedy tokens with the closing tag put in."""

import pytest

from support.checkpoints import random_prompts
from support.engines import complete, encode, greedy, scripted, start
from support.oracle import oracle
from support.replies import with_think_tokens
from vllm.exceptions import VLLMValidationError

SETTINGS = {
    "overlapped": {"async_scheduling": True},
    "preempted": {"num_gpu_blocks_override": 5, "block_size": 16, "max_model_len": 48},
    "speculating": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return with_think_tokens(tmp_path_factory.mktemp("thinker"))


@pytest.mark.parametrize("name", SETTINGS)
def test_reasoning_ends_where_the_budget_does(model, name):
    with start(model, reasoning_parser="qwen3", **SETTINGS[name]) as llm:
        opening, closing = encode(llm, "<think></think>")
        prompts = [[*prompt, opening] for prompt in random_prompts(11, 12, 13, 14)]
        budgets = 0, 1, 9, 22
        params = [greedy(26, thinking_token_budget=budget) for budget in budgets]
        outputs = llm.generate(prompts, params, use_tqdm=False)
        assert bool(llm.llm_engine.stats().preemptions) == (name == "preempted")
    for prompt, budget, output in zip(prompts, budgets, outputs, strict=True):
        thought = oracle(model).greedy(prompt, budget) if budget else []
        assert closing not in thought
        answer = oracle(model).greedy([*prompt, *thought, closing], 25 - budget)
        assert output.outputs[0].token_ids == [*thought, closing, *answer]


def test_only_open_reasoning_is_ended(model):
    with start(model, reasoning_parser="qwen3") as llm:
        opening, closing = encode(llm, "<think></think>")
        for script, expected in (
            ([opening, 9, 9, 9, 9], [opening, 9, 9, closing, 9]),
            ([opening, closing, 9, 9, 9], None),
            ([9, 9, 9, opening, 9], None),
        ):
            output = complete(llm, "a", scripted(script, thinking_token_budget=3))
            assert output.token_ids == (expected or script)


@pytest.mark.parametrize(("parser", "reason"), [(None, "reasoning_parser"), ("qwen3", "single")])
def test_a_budget_that_cant_be_kept_is_refused(parser, reason):
    refused = pytest.raises(VLLMValidationError, match=f"thinking_token_budget.*{reason}")
    with start(reasoning_parser=parser) as llm, refused:
        complete(llm, "a", greedy(thinking_token_budget=2))
