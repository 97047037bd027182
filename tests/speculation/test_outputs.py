"""Draft tokens change nothing but the number of steps."""

import json
from functools import cache

import pytest

from support.adapters import adapter
from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start, stream
from support.oracle import oracle
from support.speculation import FEW, METHODS, counts, speculation, target
from vllm import SamplingParams
from vllm.sampling_params import StructuredOutputsParams

PROMPTS = [*random_prompts(1, 17, 60), FEW * 5, FEW * 8 + [7], FEW * 8 + [9]]
SCHEMA = {"type": "array", "items": {"enum": ["aaaa", "aaab"]}, "minItems": 3, "maxItems": 5}


def sampled(seed, max_tokens=30, **values):
    return SamplingParams(**{"ignore_eos": True, **values}, seed=seed, max_tokens=max_tokens)


CASES = {
    "greedy": lambda i: greedy(30 + i, logprobs=2, prompt_logprobs=i % 2 or None),
    "sampled": lambda i: sampled(i, temperature=0.5, logprobs=1, n=2),
    "filtered": lambda i: sampled(i, top_k=3 * i, top_p=0.8, min_p=0.02 * i),
    "penalized": lambda i: sampled(
        i, allowed_token_ids=FEW, frequency_penalty=0.3 * (i % 3), repetition_penalty=1 + i % 2
    ),
    "stop tokens": lambda i: sampled(
        i, logit_bias=dict.fromkeys(FEW, 6), stop_token_ids=FEW[:1], min_tokens=4 * i
    ),
    "stop strings": lambda i: sampled(i, 60, allowed_token_ids=FEW, stop=["FG", "HHH"]),
    "structured": lambda i: sampled(
        i, 80, ignore_eos=False, top_k=2, structured_outputs=StructuredOutputsParams(json=SCHEMA)
    ),
    "beside those with no draft tokens": lambda i: [
        greedy(20),
        greedy(20, bad_words=["FG"], allowed_token_ids=FEW),
        greedy(20, logits_processors=[lambda output, logits: logits.roll(len(output))]),
        SamplingParams(use_beam_search=True, n=2, max_tokens=6),
    ][i % 4],
}


@cache
def engine(method=None):
    return start(target(), speculative_config=method and speculation(method))


def run(llm, case):
    return llm.generate(PROMPTS, [CASES[case](i) for i in range(len(PROMPTS))], use_tqdm=False)


def summary(outputs):
    each = [completion for output in outputs for completion in output.outputs]
    return [(x.token_ids, x.text, x.finish_reason, x.stop_reason) for x in each]


@cache
def plain(case):
    return summary(run(engine(), case))


def assert_unchanged(llm, case):
    before, outputs = counts(llm), run(llm, case)
    assert summary(outputs) == plain(case)
    assert counts(llm)["draft_tokens"] > before["draft_tokens"]
    if case in ("greedy", "sampled"):
        for output in outputs:
            oracle(target()).check(output, greedy=case == "greedy")
    return outputs


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", METHODS)
def test_the_output_is_that_of_plain_steps(method, case):
    outputs = assert_unchanged(engine(method), case)
    if case == "structured":
        assert all(3 <= len(json.loads(output.outputs[0].text)) <= 5 for output in outputs)


@pytest.mark.parametrize("case", ["penalized", "stop tokens", "stop strings", "structured"])
def test_some_of_those_draft_tokens_are_accepted_and_some_are_not(case):
    llm = engine("ngram")
    before, _ = counts(llm), run(llm, case)
    num_accepted, made = (
        counts(llm)[key] - before[key] for key in ("accepted_tokens", "draft_tokens")
    )
    assert 0 < num_accepted < made


@pytest.mark.parametrize("method", METHODS)
def test_with_chunks_preemption_and_overlap(method):
    tight = {"max_num_batched_tokens": 12, "num_gpu_blocks_override": 9, "max_model_len": 128}
    config = speculation(method, num_speculative_tokens=3)
    with start(target(), speculative_config=config, async_scheduling=True, **tight) as llm:
        for case in "greedy", "penalized", "stop tokens":
            assert_unchanged(llm, case)
        stats = llm.llm_engine.stats()
        assert stats.preemptions and stats.prefix_hits and stats.cache_usage == 0


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("jamba", "ngram"),
        ("mamba", "draft_model"),
        pytest.param("baichuan-m1", "draft_model", marks=pytest.mark.thorough),
    ],
)
def test_recurrent_state_rolls_back(family, method):
    cases = "penalized", "stop tokens", "structured"
    with start(checkpoint(family)) as llm:
        expected = [summary(run(llm, case)) for case in cases]
    tight = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 12, "max_model_len": 160}
    config = speculation(method)
    with start(
        checkpoint(family), speculative_config=config, async_scheduling=True, **tight
    ) as llm:
        assert [summary(run(llm, case)) for case in cases] == expected
        first, second, *_ = counts(llm)["accepted_tokens_per_pos"]
        assert counts(llm)["drafts"] > first > second >= (method == "ngram")


@pytest.mark.parametrize(
    "backend", ["guidance", pytest.param("lm-format-enforcer", marks=pytest.mark.slow)]
)
def test_a_grammar_with_overlap(backend):
    params = sampled(0, 40, structured_outputs=StructuredOutputsParams(regex="(ab|abc){12}"))
    params.ignore_eos, settings = False, {"guided_decoding_backend": backend}
    with start(target(), **settings) as llm:
        expected = summary(llm.generate(PROMPTS, params, use_tqdm=False))
    config = speculation("ngram")
    with start(target(), speculative_config=config, async_scheduling=True, **settings) as llm:
        assert summary(llm.generate(PROMPTS, params, use_tqdm=False)) == expected
        assert counts(llm)["accepted_tokens"] > 20


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt2", "deepseek-v3", "llama"])
def test_a_model_that_drafts_for_itself_is_always_right(family):
    """So its keys are all in place: past a window, after a prefix hit, and after preemption."""
    folder = checkpoint(family)
    config = speculation("draft_model", model=folder)
    tight = {"max_num_batched_tokens": 24, "num_gpu_blocks_override": 9, "max_model_len": 128}
    with start(folder, speculative_config=config, async_scheduling=True, **tight) as llm:
        for params in greedy(40), sampled(1, top_p=0.9):
            for output in llm.generate(PROMPTS, params, use_tqdm=False):
                oracle(folder).check(output, greedy=params.temperature == 0)
        assert counts(llm)["accepted_tokens"] == counts(llm)["draft_tokens"] > 200


def test_with_an_adapter_beside_the_base():
    pairs = (
        adapter(target_modules=["embed_tokens", "lm_head", "v_proj"]),
        (None, oracle(checkpoint())),
    )
    config = speculation("draft_model", model=checkpoint())
    with start(speculative_config=config, enable_lora=True) as llm:
        requests = [request for request, _ in pairs]
        outputs = llm.generate(PROMPTS[1:3], greedy(20, logprobs=1), lora_request=requests)
        assert 0 < counts(llm)["accepted_tokens"] < counts(llm)["draft_tokens"]
    for output, (_, reference) in zip(outputs, pairs, strict=True):
        reference.check(output)


def test_a_stream_gets_several_tokens_at_once():
    params = greedy(40, allowed_token_ids=FEW[:1])
    deltas = stream(engine("ngram"), FEW[:1] * 3, params)
    assert [len(delta.token_ids) for delta in deltas] == [1, *[5] * 7, 4]


def test_draft_tokens_stop_at_the_end_of_the_context():
    params = greedy(None, allowed_token_ids=FEW[:1])
    (output,) = engine("ngram").generate([FEW[:1] * 500], params, use_tqdm=False)
    assert (len(output.outputs[0].token_ids), output.outputs[0].finish_reason) == (12, "length")
