"""Every model gives Transformers' tokens and logprobs, however its requests are scheduled.

A new family is a row in `support.checkpoints.FAMILIES`, and a real model a row in `REAL`.
"""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.checkpoints import FAMILIES, checkpoint
from support.engines import SMOL
from support.oracle import Oracle
from vllm.testing import ModelCase, ModelSuite

REAL = [SMOL, "distilbert/distilgpt2"]
TEXT = (
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote in his "
    "book the name of every ship that passed. In forty years he had missed only one night, when "
    "his daughter was born in the village across the bay, and he never stopped wondering which "
    "ships had gone by in the dark without anyone there to count them."
)


class TestFamily(ModelSuite):
    @pytest.fixture(scope="class", params=[*FAMILIES, *REAL])
    @classmethod
    def case(cls, request):
        name, on_cpu = request.param, {"arguments": {"device": "cpu"}}
        if name in FAMILIES:  # The prompts are past each RoPE scaling's original length.
            oracle = Oracle(checkpoint(name), ModelCase.context)
            return ModelCase(checkpoint(name), oracle, tolerance=2e-4, **on_cpu)
        ids = AutoTokenizer.from_pretrained(name).encode(TEXT)
        return ModelCase(name, Oracle(name), [ids[:45], ids[45:60], ids[60:61]], 6, 64, **on_cpu)

    @pytest.mark.thorough
    def test_replayed(self, case, llm, monkeypatch):
        super().test_replayed(case, llm, monkeypatch)

    @pytest.mark.thorough
    @pytest.mark.parametrize("overlap", [True, False])
    def test_chunked_and_under_preemption(self, case, overlap):
        super().test_chunked_and_under_preemption(case, overlap)

    # The default suite has these for a few families, in tests/parallel, tests/lora and tests/quant.
    @pytest.mark.slow
    def test_on_two_ranks(self, case, llm, caplog):
        super().test_on_two_ranks(case, llm, caplog)

    @pytest.mark.slow
    def test_with_lora(self, case, tmp_path):
        if Path(case.model, "twin").is_dir():
            pytest.skip("Its oracle's modules have other names.")
        super().test_with_lora(case, tmp_path)

    @pytest.mark.slow
    def test_quantized(self, case):
        super().test_quantized(case)
