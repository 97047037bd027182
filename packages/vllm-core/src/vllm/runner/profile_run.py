"""The profile run: dummy steps with a real step's peak memory, which use every sampling op."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from vllm.config import EngineConfig
from vllm.scheduler.plan import Admission, StepPlan, TokenMasks
from vllm.types.adapters import AdapterUse
from vllm.types.messages import Sampling

EVERY_SAMPLING_OP = Sampling(
    temperature=1,
    top_p=0.5,
    repetition_penalty=2,
    logit_bias={0: 1},
    logprobs=1,
)


def profile_plans(
    config: EngineConfig, groups: int
) -> Iterator[tuple[StepPlan, TokenMasks | None]]:
    """They hold no blocks, so all their KV goes to the null block."""
    model, tokens = config.model_config, config.step_tokens
    counts = fullest_step(config)
    requests = len(counts)
    bits = np.full((requests, -(-model.vocab_size // 32)), -1, np.int32)
    masks = TokenMasks(np.arange(requests, dtype=np.int32), bits)

    plan = partial(dummy_plan, groups=groups)

    # Scoring one prompt keeps every token's hidden state to the end.
    yield plan(counts, [Sampling(prompt_logprobs=1)] + [EVERY_SAMPLING_OP] * (requests - 1)), masks
    long_prompt = [min(tokens, model.max_model_len)]
    yield plan(long_prompt, [Sampling(top_p=0.5, temperature=1, prompt_logprobs=1)]), None
    yield plan([1], [Sampling(repetition_penalty=2)]), None
    yield plan([1], [Sampling()]), None


def fullest_step(config: EngineConfig) -> list[int]:
    """Each request's tokens, in a step with the most of both."""
    tokens = config.step_tokens
    requests = min(tokens, config.scheduler_config.max_num_seqs)
    return [tokens // requests + (row < tokens % requests) for row in range(requests)]


def dummy_plan(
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
