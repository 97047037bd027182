"""Every row of `FAMILIES` in bfloat16 with graphs, against its oracle in float32."""

import pytest
import torch

from support.checkpoints import FAMILIES, checkpoint, random_prompts
from support.oracle import Oracle
from vllm import LLM, SamplingParams

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CONTEXT = 256
# On logprobs, whose spread is about 1. Rounding now and then flips a router's choice, after which a
# token may be far off, so models with experts may pass WORST at a few positions. Their typical
# error is larger too: Transformers' own is up to 0.066 in bfloat16.
TYPICAL, TYPICAL_WITH_EXPERTS, WORST, FLIPPED = 0.05, 0.075, 0.25, 0.1
SENSITIVE = {"gemma4-e": 0.4}  # In place of WORST. Transformers' own error reaches 0.34.
GREEDY = SamplingParams(temperature=0, max_tokens=30, logprobs=3, ignore_eos=True)


def errors(oracle, output):
    """At each position: the largest error in a logprob, or in the choice of the likeliest token."""
    prompt, (completion,) = output.prompt_token_ids, output.outputs
    rows = oracle.generated_logprobs(prompt, list(completion.token_ids))[len(prompt) - 1 : -1]
    for token, entries, row in zip(completion.token_ids, completion.logprobs, rows, strict=True):
        gaps = [entry.logprob - row[candidate] for candidate, entry in entries.items()]
        yield torch.stack([*gaps, row.max() - row[token]]).abs().max()


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_its_oracle(family):
    folder, prompts = checkpoint(family), random_prompts(210, 1, 17, 60, 120, 5, 190, 63, 2, 50)
    settings = {"max_num_batched_tokens": 100, "max_num_seqs": 8, "num_gpu_blocks_override": 6}
    settings |= {"max_model_len": CONTEXT, "kv_cache_memory_bytes": 2**26}
    with LLM(folder, dtype="bfloat16", **settings) as llm:
        kernels = " ".join(llm.llm_engine.info.kernels)
        outputs = [*llm.generate(prompts[:1], GREEDY), *llm.generate(prompts, GREEDY)]
        assert llm.llm_engine.stats().preemptions or not llm.llm_engine.info.num_blocks
    assert "Attention: reference" not in kernels and "ExpertsOp: reference" not in kernels
    oracle = Oracle(folder, CONTEXT)
    found = torch.stack([error for output in outputs for error in errors(oracle, output)])
    typical, flipped = (TYPICAL_WITH_EXPERTS, FLIPPED) if "ExpertsOp" in kernels else (TYPICAL, 0)
    assert found.isfinite().all() and found.median() <= typical
    assert (found > SENSITIVE.get(family, WORST)).float().mean() <= flipped
