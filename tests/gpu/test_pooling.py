"""Embeddings and scores in 16 bits with graphs, against Transformers."""

import pytest
import torch

from support.checkpoints import random_prompts
from support.gpu import needs_gpu
from support.pooling import ENCODERS, TEXTS, pair_logits, pooling_model, states
from vllm import LLM

pytestmark = needs_gpu

SETTINGS = {"max_num_seqs": 8, "max_cudagraph_capture_size": 128, "kv_cache_memory_bytes": 2**26}


@pytest.mark.parametrize(
    ("family", "method"), [*((each, "MEAN") for each in ENCODERS), ("llama", "LAST")]
)
def test_embeddings(family, method):
    folder, model = pooling_model(family)
    with LLM(folder, pooler_config={"pooling_type": method}, **SETTINGS) as llm:
        for lengths in (1,), (3, 1, 17), (300, 64, 1, 65, 500):
            for output in llm.embed(random_prompts(*lengths)):
                hidden = states(model, output.prompt_token_ids)
                expected = hidden.mean(0) if method == "MEAN" else hidden[-1]
                assert torch.tensor(output.outputs.embedding) @ expected / expected.norm() > 0.998


def test_a_cross_encoder():
    folder, model = pooling_model("bert", "ForSequenceClassification")
    with LLM(folder, **SETTINGS) as llm:
        assert llm.model_config.dtype == torch.float16
        for texts in TEXTS[:2], TEXTS:
            expected = [pair_logits(folder, model, "a fox", x).sigmoid().item() for x in texts]
            actual = [output.outputs.score for output in llm.score("a fox", texts)]
            assert actual == pytest.approx(expected, abs=0.01)
