import pytest
import torch

from support.checkpoints import BOS, VOCAB_SIZE, random_prompts
from support.oracle import oracle
from support.servers import COMPLETIONS, essence, join

[PROMPT] = random_prompts(20, vocab_size=260)


def both(server, **body):
    """The whole reply's choices, once a stream is seen to add up to the same."""
    body = {"prompt": "hello", "temperature": 0, "cache_salt": None, **body}
    whole = server.json(COMPLETIONS, **body)["choices"]
    assert server.post("/reset_prefix_cache").json() == {"success": True}  # For equal arithmetic.
    assert essence(join(server.stream(COMPLETIONS, **body))) == essence(whole)
    server.post("/reset_prefix_cache")
    return whole


@pytest.fixture(autouse=True)
def fresh_cache(server):
    server.post("/reset_prefix_cache")


def test_a_greedy_completion_matches_transformers(server, model):
    reply = server.complete(PROMPT, return_token_ids=True, ignore_eos=True, unknown_field=1)
    [choice] = reply["choices"]
    assert choice["token_ids"] == oracle(model).greedy(PROMPT, 16)
    assert choice["prompt_token_ids"] == PROMPT
    assert (choice["finish_reason"], choice["stop_reason"]) == ("length", None)
    assert reply["id"].startswith("cmpl-")
    assert (reply["object"], reply["model"]) == ("text_completion", model)
    assert reply["usage"]["total_tokens"] == 36


@pytest.mark.parametrize("prompts", [["the fox", "a dog"], random_prompts(3, 9)])
def test_choices_go_by_prompt_and_then_by_n(server, prompts):
    body = {"n": 2, "temperature": 1, "seed": 3, "return_token_ids": True, "ignore_eos": True}
    choices = both(server, prompt=prompts, **body)
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]
    alone = [c for prompt in prompts for c in server.complete(prompt, **body)["choices"]]
    assert [c["token_ids"] for c in choices] == [c["token_ids"] for c in alone]
    assert choices[0]["token_ids"] != choices[1]["token_ids"]


def test_beam_search_returns_the_best_beams(server, model):
    prompt = [5, 6, 7]
    choices = server.complete(
        prompt, n=3, use_beam_search=True, max_tokens=6, return_token_ids=True
    )
    rows = oracle(model).model.generate(
        torch.tensor([prompt]), num_beams=3, num_return_sequences=3, max_new_tokens=6
    )
    assert [choice["token_ids"] for choice in choices["choices"]] == rows[:, 3:].tolist()
    assert len(both(server, n=2, best_of=4, use_beam_search=True)) == 2


def test_best_of_returns_n(server):
    assert len(both(server, n=2, best_of=4, temperature=1, seed=0)) == 2


def test_echo_with_no_output_scores_the_prompt(server, model):
    body = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    [choice] = both(server, **body)
    assert choice["text"] == server.json("/detokenize", tokens=PROMPT)["prompt"]
    first, *scores = choice["logprobs"]["token_logprobs"]
    expected = oracle(model).logprobs(PROMPT)[range(19), PROMPT[1:]].tolist()
    assert first is None and scores == pytest.approx(expected, abs=2e-4)
    assert {len(values) for values in choice["logprobs"].values()} == {20}
    assert server.complete(**body)["usage"]["completion_tokens"] == 0
    assert both(server, prompt="the dog", echo=True, max_tokens=0)[0]["text"] == "the dog"


def test_a_greedy_token_equals_the_best_of_its_alternatives(server, model):
    """That is how lm-eval tells, even when the prompt is cached."""
    ids = PROMPT + oracle(model).greedy(PROMPT, 6)
    server.complete(ids)
    scores = server.complete([ids], echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
    pairs = list(zip(scores["token_logprobs"], scores["top_logprobs"], strict=True))
    assert [score == max(top.values()) for score, top in pairs[20:]] == [True] * 7
    assert not all(score == max(top.values()) for score, top in pairs[1:20])


@pytest.mark.parametrize(
    "body",
    [
        {"logprobs": 3, "top_k": 1, "temperature": 1},
        {"logprobs": 5, "guided_choice": ["fox", "dog"]},
        {"logprobs": 0, "prompt_logprobs": 2, "n": 3, "temperature": 1, "seed": 1},
    ],
)
def test_echoed_logprobs_are_finite_and_line_up_with_the_text(server, body):
    for choice in both(server, prompt="the fox", echo=True, max_tokens=4, **body):
        scores = choice["logprobs"]
        assert choice["text"].startswith("the fox") and scores["tokens"][0] == "<s>"
        assert all(-9999 <= x <= 0 for top in scores["top_logprobs"][1:] for x in top.values())
        assert max(map(len, scores["top_logprobs"][1:])) <= body["logprobs"] + 1
        lengths = map(len, scores["tokens"][:-1])
        offsets = scores["text_offset"]
        assert [a + n for a, n in zip(offsets[:-1], lengths, strict=True)] == offsets[1:]


def test_prompt_logprobs_and_tokens_as_ids(server, model):
    body = {"prompt_logprobs": 2, "logprobs": 0, "return_tokens_as_token_ids": True}
    [choice] = both(server, prompt=PROMPT, max_tokens=1, **body)
    expected = oracle(model).logprobs(PROMPT)
    assert choice["logprobs"]["tokens"] == [f"token_id:{expected[-1].argmax()}"]
    assert choice["prompt_logprobs"][0] is None
    for row, token, place in zip(expected, PROMPT[1:], choice["prompt_logprobs"][1:], strict=False):
        assert set(map(int, place)) == {token, *row.topk(2).indices.tolist()}
        assert place[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=2e-4)


def test_stop_strings_across_tokens(server):
    body = {"guided_choice": ["the quick brown fox jumps over"], "max_tokens": 64}
    [choice] = both(server, stop=["ick brown f"], **body)
    assert (choice["text"], choice["stop_reason"]) == ("the qu", "ick brown f")
    [choice] = both(server, stop="ick brown f", include_stop_str_in_output=True, **body)
    assert choice["text"] == "the quick brown f"
    [choice] = both(server, stop="over the", **body)  # It ends on part of one.
    assert (choice["text"], choice["stop_reason"]) == (body["guided_choice"][0], None)


def test_characters_are_never_split(server):
    text = "🙂東京😀é"
    for most in 1, 2, 3, 5, 8, 64:
        [choice] = both(server, guided_choice=[text], max_tokens=most)
        assert text.startswith(choice["text"])
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_usage_in_streams(server):
    body = {"prompt": ["the", "fox"], "max_tokens": 5}
    *chunks, last = server.stream(COMPLETIONS, **body, stream_options={"include_usage": True})
    assert last["choices"] == [] and last["usage"] == server.complete(**body)["usage"]
    for options in None, {}, {"include_usage": False}:
        chunks += server.stream(COMPLETIONS, **body, stream_options=options)
    assert all(chunk["choices"] and "usage" not in chunk for chunk in chunks)
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = server.stream(COMPLETIONS, **body, stream_options=options)
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[0] > 0 and counts[-1] == counts[-2]


def test_cached_tokens_are_reported_and_salted(server):
    def cached(**body):
        usage = server.complete(random_prompts(200)[0], max_tokens=1, **body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached() > 100, cached(cache_salt="x")] == [0, True, 0]


def test_values_at_the_edge_are_served(server):
    assert server.complete([VOCAB_SIZE - 1], logprobs=20, prompt_logprobs=20)["choices"]
    forced = server.complete(logit_bias={"77": 100}, max_tokens=3, return_token_ids=True)
    assert forced["choices"][0]["token_ids"] == [77] * 3
    both(server, seed=2**63 - 1, n=2, temperature=1)
    greedy = server.complete()["choices"]
    assert server.complete(temperature=1e-30)["choices"] == greedy
    nulls = dict.fromkeys(["logit_bias", "stop", "n", "best_of", "seed", "model", "suffix"])
    assert server.complete(**nulls)["choices"] == greedy


def test_special_tokens_and_truncation(server):
    def ids(**body):
        reply = server.complete("the quick brown fox", return_token_ids=True, **body)
        return reply["choices"][0]["prompt_token_ids"]

    assert ids() == [BOS, *ids(add_special_tokens=False)]
    assert ids(truncate_prompt_tokens=2) == ids()[-2:]
    assert ids(truncate_prompt_tokens=2, truncation_side="right") == ids()[:2]


def test_request_ids_need_not_be_unique(server):
    with server.open_stream(request_id="same") as lines:
        assert b'"id":"cmpl-same"' in next(lines)
        reply = server.post(COMPLETIONS, {"prompt": "a"}, {"X-Request-Id": "same"})
        assert reply.json()["id"] == "cmpl-same"
