"""Beam search with graphs and overlap, against Transformers."""

import pytest

from support.checkpoints import checkpoint, random_prompts
from support.gpu import needs_gpu
from support.oracle import oracle
from vllm import LLM
from vllm.sampling_params import BeamSearchParams

pytestmark = needs_gpu


def test_beams_that_fork_across_blocks_keep_their_own_keys():
    """Rounding may reorder close beams, so each one's score is checked, and not their choice."""
    prompts, reference = random_prompts(5, 60, 125), oracle(checkpoint())
    settings = {"max_num_batched_tokens": 64, "max_num_seqs": 16, "kv_cache_memory_bytes": 2**26}
    with LLM(checkpoint(), dtype="float16", **settings) as llm:
        outputs = llm.beam_search(prompts, BeamSearchParams(4, 9, ignore_eos=True))
    for prompt, output in zip(prompts, outputs, strict=True):
        assert len({tuple(beam.tokens) for beam in output.sequences}) == 4
        for beam in output.sequences:
            rows = reference.logprobs(beam.tokens)[len(prompt) - 1 : -1]
            total = rows[range(9), beam.tokens[len(prompt) :]].sum().item()
            assert beam.cum_logprob == pytest.approx(total, abs=0.1)
