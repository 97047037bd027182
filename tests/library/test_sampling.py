"""Each way of picking tokens, against Transformers' logits and its own logits processors."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers

from support.checkpoints import EOS, VOCAB_SIZE, random_prompts
from support.engines import complete, encode, greedy, scripted, start
from vllm import SamplingParams
from vllm.sampling_params import RepetitionDetectionParams

(PROMPT,) = random_prompts(12)


def sampled(max_tokens=12, **values):
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **values)


def tokens(outputs):
    return [[each.token_ids for each in output.outputs] for output in outputs]


@pytest.mark.parametrize(
    ("values", "warpers"),
    [
        ({}, []),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        ({"min_p": 0.3}, [transformers.MinPLogitsWarper(0.3)]),
        (
            {"top_k": 9, "top_p": 0.6},
            [transformers.TopKLogitsWarper(9), transformers.TopPLogitsWarper(0.6)],
        ),
    ],
)
def test_draws_follow_the_distribution(llm, reference, values, warpers):
    count, prompt = 600, PROMPT[:2]
    scores = transformers.LogitsProcessorList(warpers)(None, reference.logits(prompt)[-1:] / 0.6)
    expected = scores[0].softmax(0) * count
    params = sampled(1, n=count, temperature=0.6, seed=0, **values)
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    drawn = Counter(each.token_ids[0] for each in output.outputs)
    assert all(expected[token] > 0 for token in drawn)
    for token in expected.topk(8).indices.tolist():
        assert abs(drawn[token] - expected[token]) <= 4 * expected[token].sqrt()


def test_a_seed_holds_in_any_batch_and_under_preemption(llm):
    prompts = random_prompts(30, 5, 17, 40, 1, 22)
    params = [sampled(30, seed=i, n=1 + i % 2, top_p=0.9, frequency_penalty=1) for i in range(6)]
    alone = [llm.generate([x], p, use_tqdm=False)[0] for x, p in zip(prompts, params, strict=True)]
    crowd = [*prompts[::-1], PROMPT], [*params[::-1], sampled()]
    assert tokens(llm.generate(*crowd, use_tqdm=False))[-2::-1] == tokens(alone)
    overlap = llm.llm_engine.scheduler_config.async_scheduling
    tight = {"num_gpu_blocks_override": 8, "block_size": 16, "max_num_batched_tokens": 24}
    with start(seed=9, async_scheduling=overlap, **tight) as other:
        assert tokens(other.generate(prompts, params, use_tqdm=False)) == tokens(alone)
        assert other.llm_engine.stats().preemptions
    assert tokens(alone)[1][0] != tokens(alone)[1][1]


def test_the_engines_seed_fixes_requests_that_have_none():
    def two_calls(seed):
        with start(seed=seed) as llm:
            return [complete(llm, PROMPT, sampled(seed=x)).token_ids for x in (None, -1)]

    first, second = two_calls(0)
    assert first != second
    assert two_calls(0) == [first, second] != two_calls(1)


@pytest.mark.parametrize("seed", [2**63 - 1, -(2**63)])
def test_the_extreme_seeds_work_and_repeat(llm, seed):
    first, second = tokens(llm.generate([PROMPT] * 2, sampled(seed=seed, n=2), use_tqdm=False))
    assert first == second and first[0] != first[1]


def test_n_gives_indexed_completions_and_best_of_the_likeliest(llm, reference):
    (every,) = llm.generate([PROMPT], sampled(n=5, seed=1, logprobs=0), use_tqdm=False)
    reference.check(every, greedy=False)
    assert [each.index for each in every.outputs] == list(range(5))
    ranked = sorted(every.outputs, key=lambda each: -each.cumulative_logprob)
    (best,) = llm.generate([PROMPT], sampled(n=2, best_of=5, seed=1), use_tqdm=False)
    assert [(each.index, each.token_ids, each.logprobs) for each in best.outputs] == [
        (index, each.token_ids, None) for index, each in enumerate(ranked[:2])
    ]


@pytest.mark.parametrize(
    ("repetition", "frequency", "presence"),
    [(1.8, 0, 0), (0.4, 0, 0), (1, -0.7, 0), (1, 0, -2), (0.6, 0.5, -1.5)],
)
def test_penalties(llm, reference, repetition, frequency, presence):
    prompt = PROMPT + reference.greedy(PROMPT, 6) + random_prompts(60, seed=3)[0]

    def edit(output, logits):
        penalize = transformers.RepetitionPenaltyLogitsProcessor(float(repetition))
        logits = penalize(torch.tensor([prompt + output]), logits[None])[0]
        for token, count in Counter(output).items():
            logits[token] -= frequency * count + presence
        return logits

    expected = reference.greedy(prompt, 24, edit)
    assert expected != reference.greedy(prompt, 24)
    params = greedy(
        24, repetition_penalty=repetition, frequency_penalty=frequency, presence_penalty=presence
    )
    outputs = llm.generate([prompt] * 2, [params, greedy(24)], use_tqdm=False)
    assert outputs[0].outputs[0].token_ids == expected
    reference.check(outputs[1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_extreme_but_legal_values_in_half_precision(dtype):
    winner = {"logit_bias": {50: 20}}
    with start(dtype=dtype) as llm:
        for values in (
            *({"temperature": x} for x in (1e-4, 1e-30)),
            {"top_p": 1e-300},
            {"min_p": 1},
            {"top_k": 1, "temperature": 1e300},
            {"top_k": 2**63 - 1, "temperature": 0.1},
        ):
            assert complete(llm, PROMPT, sampled(4, **winner, **values)).token_ids == [50] * 4
        for values in {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}:
            output = complete(llm, PROMPT, sampled(4, logprobs=1, **values))
            assert math.isfinite(output.cumulative_logprob)
            assert (output.token_ids[0] in PROMPT) == (values["repetition_penalty"] < 1)


def test_bias_and_allowed_tokens(llm, reference):
    last = VOCAB_SIZE - 1
    assert complete(llm, [last], greedy(3, logit_bias={str(last): 100})).token_ids == [last] * 3
    allowed = [9, 40, 200]
    bonus = torch.zeros(VOCAB_SIZE).index_fill(0, torch.tensor(allowed), 100)
    expected = reference.greedy(PROMPT, 8, lambda _, logits: logits + bonus)
    params = greedy(allowed_token_ids=allowed, logit_bias={7: 100})
    assert complete(llm, PROMPT, params).token_ids == expected


def test_a_bad_word_is_never_completed(llm):
    x, z = encode(llm, "x") + encode(llm, "z")
    wish = {"allowed_token_ids": [x, z], "logit_bias": {x: 100}}
    assert complete(llm, PROMPT, greedy(6, bad_words=["xxx"], **wish)).text == "xxzxxz"
    assert complete(llm, PROMPT, greedy(3, bad_words=["x"], **wish)).text == "zzz"


def test_min_tokens_holds_back_every_stop_token(llm):
    for token, values in (EOS, {}), (50, {"stop_token_ids": [50]}):
        params = greedy(min_tokens=3, logit_bias={token: 100}, ignore_eos=False, **values)
        output = complete(llm, PROMPT, params)
        assert (output.token_ids.index(token), output.finish_reason) == (3, "stop")


def test_logprobs_are_the_models_own_whatever_picks_the_token(llm, reference):
    params = sampled(5, logprobs=4, top_k=1, temperature=0.3, logit_bias={50: 100})
    (output,) = llm.generate([PROMPT], params, use_tqdm=False)
    reference.check(output, greedy=False)
    (completion,) = output.outputs
    for position in completion.logprobs:
        assert {entry.rank for entry in position.values()} == {1, 2, 3, 4, position[50].rank}
        assert position[50].decoded_token == llm.get_tokenizer().decode(50)
    total = sum(position[50].logprob for position in completion.logprobs)
    assert completion.cumulative_logprob == pytest.approx(total)


def test_each_request_gets_the_logprobs_it_asked_for(llm, reference):
    asks = [{}, {"logprobs": 0}, {"logprobs": 20}, {"logprob_token_ids": [5, 6]}]
    outputs = llm.generate([PROMPT] * 4, [greedy(1, **ask) for ask in asks], use_tqdm=False)
    plain, *scored = (output.outputs[0] for output in outputs)
    assert plain.logprobs is plain.cumulative_logprob is None
    assert [len(each.logprobs[0]) for each in scored] == [1, 20, 3]
    for output in outputs:
        reference.check(output)


def test_the_whole_vocabulary_can_be_scored(reference):
    with start(max_logprobs=-1) as llm:
        params = greedy(1, logprobs=-1, prompt_logprobs=VOCAB_SIZE)
        (output,) = llm.generate([PROMPT[:2]], params, use_tqdm=False)
        assert len(output.outputs[0].logprobs[0]) == len(output.prompt_logprobs[1]) == VOCAB_SIZE
        reference.check(output)
        with pytest.raises(ValueError, match=r"logprobs .* the vocabulary's size"):
            complete(llm, PROMPT, greedy(logprobs=VOCAB_SIZE + 1))


def test_prompt_logprobs_are_whole_even_if_the_prompt_is_cached(llm, reference):
    prompts = random_prompts(150, 1, seed=5)
    llm.generate(prompts, greedy(1), use_tqdm=False)
    params = sampled(1, n=2, prompt_logprobs=1, detokenize=False)
    for output in llm.generate(prompts, params, use_tqdm=False):
        assert len(output.prompt_logprobs) == len(output.prompt_token_ids)
        assert all(1 in {x.rank for x in place.values()} for place in output.prompt_logprobs[1:])
        reference.check(output, greedy=False)


def test_logits_processors_of_both_shapes_run_in_order(llm, reference):
    calls = []

    def negate(output, logits):
        return -logits

    def spy(prompt, output, logits):
        calls.append((prompt, output))
        return logits.roll(1)

    expected = reference.greedy(PROMPT, 5, lambda _, logits: (-logits).roll(1))
    assert complete(llm, PROMPT, greedy(5, logits_processors=[negate, spy])).token_ids == expected
    assert calls == [(PROMPT, expected[:count]) for count in range(5)]


@pytest.mark.parametrize("fault", [lambda logits: 1 / 0, lambda logits: None, lambda x: x[:3]])
def test_a_failing_processor_ends_only_its_own_request(llm, reference, fault):
    def third_time_unlucky(output, logits):
        return fault(logits) if len(output) == 2 else logits

    params = [greedy(logits_processors=[third_time_unlucky]), greedy()]
    failed, other = llm.generate([PROMPT] * 2, params, use_tqdm=False)
    assert (failed.outputs[0].finish_reason, len(failed.outputs[0].token_ids)) == ("error", 2)
    assert isinstance(failed.error, ZeroDivisionError | ValueError)
    assert other.error is None and len(other.outputs[0].token_ids) == 8
    reference.check(other)


def test_repetition_ends_an_output_where_a_plain_search_finds_it(llm):
    rng = random.Random(0)
    prompts, params, expected = [], [], []
    for _ in range(40):
        script, least = rng.choices([10, 11, 12][: rng.randint(2, 3)], k=20), rng.choice([0, 7])
        low, high = sorted(rng.choices(range(5), k=2))
        count = rng.randint(2, 3)
        ends = [
            end
            for end in range(max(least, 1), len(script))
            for size in range(max(low, 1), high + 1)
            if script[:end][-size * count :] == script[:end][-size:] * count and size <= end
        ]
        expected.append((script[: ends[0]], "repetition") if ends else (script, "length"))
        rule = RepetitionDetectionParams(high, low, count)
        prompts.append(PROMPT)
        params.append(scripted(script, repetition_detection=rule, min_tokens=least))
    outputs = [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]
    assert [(output.token_ids, output.finish_reason) for output in outputs] == expected
    assert {reason for _, reason in expected} == {"repetition", "length"}


@pytest.mark.parametrize(
    "rule",
    [
        {"max_pattern_size": 2},
        {"min_pattern_size": 1},
        {"size": 1},
        {"max_pattern_size": 1025, "min_count": 2},
    ],
)
def test_a_bad_rule_for_repetition(llm, rule):
    with pytest.raises(ValueError, match="repetition_detection"):
        complete(llm, PROMPT, SamplingParams(repetition_detection=rule))
