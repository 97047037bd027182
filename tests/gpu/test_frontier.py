"""Every row of `FRONTIER` with graphs, against Transformers in float32."""

import pytest
import torch

from support.frontier import FRONTIER, checkpoint
from vllm import LLM
from vllm.testing import Oracle
from vllm.testing.case import greedy, random_prompts

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# On logprobs, whose spread is about 1: the median error, and a bound that 90% keep. In bfloat16,
# rounding now and then changes a token's experts. Where 24 single keys are chosen in every layer,
# it often changes one of those too, and the PyTorch references then reach 0.09 and 0.9.
LIMITS, WITH_SINGLE_KEYS = {"float32": (1e-3, 1e-2), "bfloat16": (0.075, 0.35)}, (0.18, 1.6)
CASES = [(family, "bfloat16") for family in FRONTIER]
CASES += [(family, "float32") for family in ("glm-5", "glm-5-next", "qwen4-exp", "deepseek-v4")]


def errors(family, dtype, **settings):
    """At each position, the largest in a logprob. Also returns the kernels."""
    folder, prompts = checkpoint(family), random_prompts(210, 1, 17, 60, 120, 5, 190)
    settings |= {"max_num_batched_tokens": 100, "max_num_seqs": 8, "max_model_len": 256}
    with LLM(
        folder, dtype=dtype, kv_cache_memory_bytes=2**26, model_impl="vllm", **settings
    ) as llm:
        kernels, params = llm.llm_engine.info.kernels, greedy(30, logprobs=3)
        outputs = [*llm.generate(prompts[:1], params), *llm.generate(prompts, params)]
    assert outputs[1].num_cached_tokens
    oracle, found = Oracle(folder), []
    for output in outputs:
        prompt, (completion,) = output.prompt_token_ids, output.outputs
        rows = oracle.logprobs([*prompt, *completion.token_ids])[len(prompt) - 1 : -1]
        for entries, row in zip(completion.logprobs, rows, strict=True):
            found.append(max(abs(x.logprob - row[token].item()) for token, x in entries.items()))
    return torch.tensor(found), kernels


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_matches_transformers(family, dtype, caplog):
    with caplog.at_level("INFO", logger="vllm"):
        found, kernels = errors(family, dtype)
    assert not [line for line in kernels if ": reference" in line and "Linear" not in line]
    assert "Captured" in caplog.text
    fragile = dtype == "bfloat16" and family in ("deepseek-v3.2", "glm-5")
    typical, most = WITH_SINGLE_KEYS if fragile else LIMITS[dtype]
    assert found.isfinite().all() and found.median() <= typical and found.quantile(0.9) <= most
