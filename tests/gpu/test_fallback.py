"""Transformers' own code in bfloat16 on a GPU, against the same model in float32."""

import pytest
import torch

from support import census
from support.checkpoints import random_prompts
from support.engines import greedy

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

CAPTURED = ["llama", "gemma3_text", "gpt_oss", "gemma4_text", "qwen3_5_text", "bamba", "lfm2"]
CAPTURED += ["falcon_mamba", "kimi_linear"]


@pytest.mark.parametrize("model_type", [*CAPTURED, "bloom", "recurrent_gemma"])
def test_matches_transformers(model_type, caplog):
    model, folder = census.tiny(model_type)
    settings = {"device": "auto", "dtype": "bfloat16", "model_impl": "transformers"}
    with census.engine(folder, **settings) as llm:
        prompts = random_prompts(70, 2, 19, 40, 7, vocab_size=230)
        outputs = llm.generate(prompts, greedy(8, logprobs=3), use_tqdm=False)
    errors = torch.cat([census.errors(model, output) for output in outputs])
    assert errors.isfinite().all() and errors.median() < 0.075
    assert (errors > 0.25).float().mean() < 0.1  # Rounding may flip a router's choice.
    captured = any(x.startswith("Captured") and "Captured 0" not in x for x in caplog.messages)
    assert captured == (model_type in CAPTURED)
