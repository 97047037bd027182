"""A checkpoint's own layer drafts as the papers say, built here from Transformers' parts."""

import pytest

from support.checkpoints import (
    checkpoint,
    random_prompts,
)
from support.engines import greedy, start
from support.mtp import MTP, with_head
from support.speculation import FEW, counts
from vllm.exceptions import CheckpointError
from vllm.speculation.drafter import Drafter


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4-moe", "qwen3.5"])
def test_drafts_and_outputs(family, tmp_path, monkeypatch):
    propose, made, draft = with_head(family, tmp_path), [], Drafter.draft

    def watched(self, plan):
        for index, tokens in (found := draft(self, plan)()).items():
            made.append((plan.starts[index] + plan.counts[index] - len(tokens), tokens))
        return lambda: found

    prompts, sampled = random_prompts(30, 9), greedy(40, temperature=2, seed=1)
    with start(tmp_path) as llm:
        expected = [each.outputs[0].token_ids for each in llm.generate(prompts, sampled)]
    with start(tmp_path, speculative_config=MTP, max_num_batched_tokens=16) as llm:
        assert [each.outputs[0].token_ids for each in llm.generate(prompts, sampled)] == expected
        assert counts(llm)["accepted_tokens_per_pos"][1]
        monkeypatch.setattr(Drafter, "draft", watched)
        (prompt,) = random_prompts(21, seed=5)
        tokens = prompt + list(llm.generate([prompt], greedy(8))[0].outputs[0].token_ids)
    assert len(made) > 3
    for length, drafted in made:
        assert drafted == propose(tokens[:length], len(drafted))


@pytest.mark.thorough
def test_on_two_ranks(tmp_path):
    with_head("qwen3.5", tmp_path)
    answers, params = [], greedy(20, allowed_token_ids=FEW)
    for settings in {}, {"speculative_config": MTP, "tensor_parallel_size": 2}:
        with start(tmp_path, **settings) as llm:
            answers.append(llm.generate(random_prompts(9), params)[0].outputs[0].token_ids)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "no layer for multi-token"), ("qwen3.5", "lacks")]
)
def test_a_checkpoint_with_no_such_layer_is_refused(family, cause):
    with pytest.raises(CheckpointError, match=cause):
        start(checkpoint(family), speculative_config=MTP)
