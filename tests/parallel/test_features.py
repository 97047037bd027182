"""What one rank can do, several can."""

import json

import pytest
import torch

from support.adapters import adapter
from support.checkpoints import checkpoint, random_prompts, save_checkpoint
from support.engines import greedy, start
from support.oracle import Oracle, oracle
from support.pooling import pooling_model, states
from support.speculation import FEW, METHODS, counts, speculation, target
from support.vision import VISION
from support.vision_oracle import VisionOracle, check_images, mixed_prompts
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm_distributed.executor import RanksExecutor

pytestmark = pytest.mark.usefixtures("threads")

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
SCHEMA = {"type": "array", "items": {"enum": ["aa", "ab"]}, "minItems": 2, "maxItems": 3}
slow = pytest.mark.slow


def generate(llm, prompts, params, **more):
    return llm.generate(prompts, params, use_tqdm=False, **more)


def tokens(outputs):
    return [completion.token_ids for output in outputs for completion in output.outputs]


@pytest.mark.parametrize("way", [TENSOR | {"async_scheduling": True}, PIPELINE])
def test_sampling_grammars_and_beams_under_preemption(way):
    params = [
        SamplingParams(seed=1, n=2, max_tokens=20, top_k=20, frequency_penalty=1),
        SamplingParams(seed=2, max_tokens=30, structured_outputs=StructuredOutputsParams(SCHEMA)),
        SamplingParams(use_beam_search=True, n=2, max_tokens=5),
        greedy(20, bad_words=["FG"], allowed_token_ids=FEW),
    ]
    prompts = random_prompts(30, 14, 20, 31)
    room = {"num_gpu_blocks_override": 6, "max_model_len": 64, "max_num_batched_tokens": 24}
    with start(**room, **way) as llm, start(**room) as alone:
        outputs = generate(llm, prompts, params)
        assert tokens(outputs) == tokens(generate(alone, prompts, params))
        assert json.loads(outputs[1].outputs[0].text) and llm.llm_engine.stats().preemptions


@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("llama", TENSOR | PIPELINE),
        pytest.param("llama", {"tensor_parallel_size": 4}, marks=slow),
        pytest.param("gpt-neox", TENSOR, marks=slow),
        pytest.param("phi3", TENSOR, marks=slow),
    ],
)
def test_adapters_match_peft(family, way):
    pairs = [adapter(family, 64), (None, Oracle(checkpoint(family), 64))]
    if family == "llama":
        pairs.append(adapter(target_modules=["embed_tokens", "lm_head", "k_proj"]))
    with start(checkpoint(family), enable_lora=True, max_model_len=64, **way) as llm:
        prompts, params = random_prompts(20) * len(pairs), greedy(3, logprobs=2, prompt_logprobs=1)
        outputs = generate(llm, prompts, params, lora_request=[request for request, _ in pairs])
    for output, (_, reference) in zip(outputs, pairs, strict=True):
        reference.check(output)


@pytest.mark.parametrize("family", [pytest.param(x, marks=[slow] * ("llava" in x)) for x in VISION])
def test_images_match_transformers(family):
    with start(checkpoint(family), max_num_batched_tokens=100, **TENSOR, **PIPELINE) as llm:
        check_images(llm, VisionOracle(checkpoint(family)), mixed_prompts(family), new_tokens=3)


@pytest.mark.parametrize(
    "method", [pytest.param(x, marks=[slow] * (x != "eagle3")) for x in METHODS]
)
def test_speculation_changes_no_token(method):
    prompts = [FEW * 5, *random_prompts(9, 17)]
    params = [
        greedy(12),
        greedy(12, allowed_token_ids=FEW),
        SamplingParams(seed=2, max_tokens=30, structured_outputs=StructuredOutputsParams(SCHEMA)),
    ]
    speculating = {"speculative_config": speculation(method), "async_scheduling": True}
    with start(target(), **speculating, **TENSOR) as llm, start(target()) as plain:
        assert tokens(generate(llm, prompts, params)) == tokens(generate(plain, prompts, params))
        assert counts(llm)["accepted_tokens"]


@pytest.mark.parametrize(
    ("method", "way"),
    [
        ("ngram", {"pipeline_parallel_size": 3}),
        ("draft_model", PIPELINE),
        pytest.param("ngram", TENSOR | PIPELINE, marks=pytest.mark.thorough),
        pytest.param(
            "draft_model", TENSOR | {"pipeline_parallel_size": 3}, marks=pytest.mark.thorough
        ),
    ],
)
def test_speculation_in_a_pipeline_changes_no_token(method, way):
    prompts = [FEW * 5, FEW * 6 + [7], *random_prompts(9, 17, 30)]
    params = [
        greedy(25, logprobs=1),
        SamplingParams(seed=1, n=2, max_tokens=25, allowed_token_ids=FEW, frequency_penalty=0.3),
        greedy(25, allowed_token_ids=FEW),
        SamplingParams(seed=2, max_tokens=30, structured_outputs=StructuredOutputsParams(SCHEMA)),
        SamplingParams(seed=3, max_tokens=25, top_k=5),
    ]
    room = {"num_gpu_blocks_override": 8, "max_model_len": 64, "max_num_batched_tokens": 24}
    drafts = {"speculative_config": speculation(method)}
    with start(target(), **room, **drafts, **way) as llm, start(target()) as plain:
        assert tokens(generate(llm, prompts, params)) == tokens(generate(plain, prompts, params))
        assert counts(llm)["accepted_tokens"] > 10 and llm.llm_engine.stats().preemptions


def test_a_head_that_reads_several_stages_is_refused():
    with pytest.raises(
        VLLMValidationError, match=r"pipeline_parallel_size must be 1 with .*eagle3"
    ):
        start(target(), speculative_config=speculation("eagle3"), **PIPELINE)


@pytest.mark.parametrize("family", ["bert", pytest.param("qwen3", marks=slow)])
def test_embeddings_and_classes_match_transformers(family):
    prompts = random_prompts(30, 7)
    folder, model = pooling_model(family)
    with start(folder, pooler_config={"pooling_type": "MEAN"}, **TENSOR, **PIPELINE) as llm:
        for prompt, output in zip(prompts, llm.embed(prompts, use_tqdm=False), strict=True):
            mean = states(model, prompt).mean(0)
            assert output.outputs.embedding == pytest.approx(
                (mean / mean.norm()).tolist(), abs=2e-5
            )
    folder, model = pooling_model(family, "ForSequenceClassification", 3)
    with start(folder, **PIPELINE) as llm:
        [output] = llm.classify(prompts[:1], use_tqdm=False)
    expected = model(torch.tensor(prompts[:1])).logits[0].softmax(0)
    assert output.outputs.probs == pytest.approx(expected.tolist(), abs=2e-5)


def test_a_pipeline_has_a_step_in_flight_for_each_stage(tmp_path, monkeypatch):
    flying, sizes, sample = [0], [], RanksExecutor.sample

    def counted(self, masks):
        wait = sample(self, masks)
        return lambda: flying.append(flying[-1] - 1) or wait()

    def forward(self, plan, original=RanksExecutor.forward):
        flying.append(flying[-1] + 1)
        sizes.append(len(plan.ids))
        original(self, plan)

    monkeypatch.setattr(RanksExecutor, "sample", counted)
    monkeypatch.setattr(RanksExecutor, "forward", forward)
    model = save_checkpoint(tmp_path, num_hidden_layers=4)
    with start(model, pipeline_parallel_size=3) as llm:
        outputs = generate(llm, random_prompts(*range(3, 9)), greedy(6))
    assert sizes == [6] + [2] * 15
    assert set(flying[5:-2]) == {2, 3}
    for output in outputs:
        oracle(model).check(output)
