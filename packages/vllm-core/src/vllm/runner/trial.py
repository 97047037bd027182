"""Made-up steps that take as much memory as any real one, and use every sampling op."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vllm.config import EngineConfig
from vllm.engine.messages import Sampling
from vllm.lora.adapter import AdapterUse
from vllm.scheduler.plan import Admission, Draft, StepPlan, TokenMasks
from vllm.speculation.planner import MOST_GUESSES

_EVERYTHING = Sampling(
    temperature=1,
    top_p=0.5,
    repetition_penalty=2,
    logit_bias={0: 1},
    logprobs=1,
)


def trial_plans(config: EngineConfig, groups: int) -> Iterator[tuple[StepPlan, TokenMasks | None]]:
    """They hold no blocks, so all their keys go to the null block."""
    model, tokens = config.model_config, config.step_tokens
    requests = min(tokens, config.scheduler_config.max_num_seqs)
    counts = [tokens // requests + (row < tokens % requests) for row in range(requests)]
    bits = np.full((requests, -(-model.vocab_size // 32)), -1, np.int32)
    masks = TokenMasks(np.arange(requests, dtype=np.int32), bits)

    plan = partial(made_up_plan, groups=groups)

    # Scoring one prompt keeps every token's hidden state to the end.
    yield plan(counts, [Sampling(prompt_logprobs=1)] + [_EVERYTHING] * (requests - 1)), masks
    long_prompt = [min(tokens, model.max_model_len)]
    yield plan(long_prompt, [Sampling(top_p=0.5, temperature=1, prompt_logprobs=1)]), None
    yield plan([1], [Sampling(repetition_penalty=2)]), None
    yield plan([1], [Sampling()]), None
    if config.lora_config is not None:
        yield plan(counts, [Sampling()] * requests, adapter=AdapterUse(0, None)), None
    if config.speculative_config and min(tokens, model.max_model_len) > 1:
        depth = config.speculative_config.num_speculative_tokens
        depth = min(depth, tokens - 1, model.max_model_len - 1)
        drafts = min(requests, tokens // (1 + depth), MOST_GUESSES // depth)
        filtered = Sampling(top_p=0.5, temperature=1)
        for samplings in [_EVERYTHING] * drafts, [filtered], [Sampling()]:
            verifying = plan([1 + depth] * len(samplings), samplings)
            for place in verifying.rows:
                verifying.given[place] = [0] * (1 + depth)
                verifying.drafts[place] = Draft(depth, 1, [])
            yield verifying, None


def made_up_plan(
    counts: list[int], samplings: list[Sampling], groups: int, adapter: AdapterUse | None = None
) -> StepPlan:
    rows = list(range(len(counts)))
    admissions = [
        Admission(row, [0] * count, count, sampling, adapter=adapter)
        for row, count, sampling in zip(rows, counts, samplings, strict=True)
    ]
    new_blocks: list[list[tuple[int, int, int]]] = [[] for _ in range(groups)]
    starts, samples = [0] * len(rows), [True] * len(rows)
    return StepPlan(admissions, new_blocks, rows, rows, starts, counts, samples, [])
