"""Sampled sequences have the target's own distribution, by Pearson's test against Transformers."""

import random
from collections import Counter

import pytest
import torch

from support.engines import start
from support.oracle import oracle
from support.speculation import FEW, METHODS, counts, speculation, target
from vllm import SamplingParams
from vllm.scheduler.scheduler import Scheduler

PROMPT, LENGTH, SAMPLES, TEMPERATURE = FEW * 3, 3, 1000, 1.5
LIMIT = 54.1  # With 26 degrees of freedom, chance passes it one time in 1,000.


def chances(allowed, output=()):
    if len(output) == LENGTH:
        return {output: 1.0}
    logits = oracle(target()).logits(PROMPT + list(output))[-1] / TEMPERATURE
    tokens = allowed or logits.topk(3).indices.tolist()
    return {
        whole: chance * rest
        for token, chance in zip(tokens, torch.softmax(logits[tokens], 0).tolist(), strict=True)
        for whole, rest in chances(allowed, (*output, token)).items()
    }


def statistic(method):
    allowed = None if method == "draft_model" else FEW[:3]  # For a high acceptance rate.
    params = SamplingParams(
        n=SAMPLES, seed=0, temperature=TEMPERATURE, top_k=3, max_tokens=LENGTH, ignore_eos=True
    )
    params.allowed_token_ids = allowed
    with start(target(), speculative_config=speculation(method)) as llm:
        (output,) = llm.generate([PROMPT], params, use_tqdm=False)
        assert SAMPLES / 20 < counts(llm)["accepted_tokens"] < counts(llm)["draft_tokens"]
    seen = Counter(tuple(completion.token_ids) for completion in output.outputs)
    expected = {tokens: SAMPLES * chance for tokens, chance in chances(allowed).items()}
    assert seen.keys() <= expected.keys()
    return sum((seen[tokens] - mean) ** 2 / mean for tokens, mean in expected.items())


@pytest.mark.parametrize("method", METHODS)
def test_the_distribution_is_the_targets(method):
    assert statistic(method) < LIMIT


def test_a_planted_bias_is_caught(monkeypatch):
    commit, rng = Scheduler.commit, random.Random(0)

    def lenient(self, plan, result):
        """Accepts one draft token in five, whatever was sampled."""
        for index in plan.drafts:
            if rng.random() < 0.2 and plan.input_ids[index][1] in FEW[:3]:
                result.tokens[sum(plan.num_samples()[:index])] = plan.input_ids[index][1]
        return commit(self, plan, result)

    monkeypatch.setattr(Scheduler, "commit", lenient)
    assert statistic("ngram") > LIMIT
