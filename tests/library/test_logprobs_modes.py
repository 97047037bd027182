"""Each `logprobs_mode`, against Transformers' logits and its logits processors."""

import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import BeamSearchParams

pytestmark = pytest.mark.thorough

(PROMPT,) = random_prompts(20)
SCORED = {"logprobs": 8, "prompt_logprobs": 1, "max_tokens": 6, "ignore_eos": True, "seed": 1}
CASES = [
    ({"temperature": 0}, []),
    ({"temperature": 1.3}, [TemperatureLogitsWarper(1.3)]),
    (
        {"temperature": 0.7, "repetition_penalty": 1.5, "top_k": 5, "top_p": 0.8},
        [
            RepetitionPenaltyLogitsProcessor(1.5),
            TemperatureLogitsWarper(0.7),
            TopKLogitsWarper(5),
            TopPLogitsWarper(0.8),
        ],
    ),
]


@pytest.mark.parametrize("stage", ["raw", "processed"])
@pytest.mark.parametrize("unit", ["logprobs", "logits"])
def test_each_mode(stage, unit):
    with start(logprobs_mode=f"{stage}_{unit}") as llm:
        params = [SamplingParams(**SCORED, **values) for values, _ in CASES]
        outputs = llm.generate([PROMPT] * len(CASES), params, use_tqdm=False)
    for output, (_, processors) in zip(outputs, CASES, strict=True):
        ids = PROMPT + output.outputs[0].token_ids
        logits = oracle(checkpoint()).logits(ids).clone()
        for position, scores in enumerate(output.prompt_logprobs[1:] + output.outputs[0].logprobs):
            row = logits[position][None]
            for process in (
                processors if stage == "processed" and position >= len(PROMPT) - 1 else ()
            ):
                row = process(torch.tensor([ids[: position + 1]]), row)
            row = row[0].log_softmax(0) if unit == "logprobs" else row[0]
            assert ids[position + 1] in scores
            for token, score in scores.items():
                assert score.logprob == pytest.approx(float(row[token]), abs=1e-3)


def test_a_request_with_no_token_left_is_not_taken_for_nan():
    with start(logprobs_mode="processed_logprobs") as llm:
        params = greedy(logprobs=1, logits_processors=[lambda ids, logits: logits - torch.inf])
        assert "rule out each token" in str(llm.generate([PROMPT], params)[0].error)


def test_beams_are_not_ranked_by_logits():
    with (
        start(logprobs_mode="raw_logits") as llm,
        pytest.raises(VLLMValidationError, match="logprobs_mode"),
    ):
        llm.beam_search([PROMPT], BeamSearchParams(2, 2))
