"""What each proposer drafts, when it backs off, and what is refused."""

import random
import shutil
from types import SimpleNamespace

import pytest

from support.checkpoints import checkpoint, edit_json, random_prompts, save_checkpoint
from support.engines import complete, greedy, start
from support.oracle import oracle
from support.speculation import FEW, counts, eagle, speculation, target
from support.tokenizers import byte_fallback_tokenizer
from vllm import EngineArgs
from vllm.exceptions import CheckpointError, PluginError, VLLMValidationError
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation import planner
from vllm.speculation.adaptive import AcceptanceRate, DraftCosts
from vllm.speculation.ngram import NgramProposer


@pytest.mark.parametrize("layout", ["original", "speculators"])
def test_eagle3_proposes_as_the_paper_says(layout, monkeypatch):
    (folder, head), made = eagle(layout), []
    commit = Scheduler.commit

    def watch(self, plan, result):
        made.extend((plan.ids[i], plan.starts[i], x) for i, x in result.draft_tokens.items())
        return commit(self, plan, result)

    monkeypatch.setattr(Scheduler, "commit", watch)
    config = {"model": folder, "num_speculative_tokens": 3, "adaptive": False}
    settings = {"max_num_batched_tokens": 16, "async_scheduling": True}
    with start(target(), speculative_config=config, **settings) as llm:
        params = greedy(16, allowed_token_ids=FEW)
        outputs = llm.generate(random_prompts(1, 40), params, use_tqdm=False)
        assert counts(llm)["accepted_tokens"] > 0
    assert len(made) > 10
    for index, position, draft_tokens in made:
        tokens = outputs[index].prompt_token_ids + outputs[index].outputs[0].token_ids
        assert draft_tokens == head.propose(
            oracle(target()).model, tokens[: position + 1], len(draft_tokens)
        )


def test_ngram_goes_on_from_the_latest_longest_match():
    rng = random.Random(0)
    for _ in range(40):
        low = rng.randint(1, 3)
        high, tokens = low + rng.randint(0, 4), []
        proposer = NgramProposer({"prompt_lookup_min": low, "prompt_lookup_max": high})
        for _ in range(30):
            tokens += rng.choices([0, 55_296, 200_000], k=rng.randint(1, 3))
            matches = [
                (size, end)
                for size in range(low, high + 1)
                for end in range(size, len(tokens))
                if tokens[end - size : end] == tokens[-size:]
            ]
            expected = (tokens[max(matches)[1] :] * 4)[:4] if matches else []
            assert proposer.propose(tokens, 4) == expected


@pytest.mark.parametrize(
    ("cost", "right", "least", "most"),
    [(0.05, True, 200, 400), (0.2, False, 1, 75), (1.5, True, 1, 80)],
    ids=["pays", "is wrong", "is slow"],
)
def test_it_backs_off_where_drafting_is_a_loss(monkeypatch, cost, right, least, most):
    """On a made-up clock, by which a step takes 1, and `cost` more for each draft token."""
    config = speculation("ngram", adaptive=True)
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens, most: [FEW[not right]] * most)
    with start(speculative_config=config) as llm:

        def now():
            stats = llm.llm_engine.stats()
            return stats.steps + cost * (stats.computed_tokens - stats.steps)

        monkeypatch.setattr(planner, "time", SimpleNamespace(perf_counter=now))
        complete(llm, [5], greedy(300, allowed_token_ids=FEW[:1]))
        assert least <= counts(llm)["draft_tokens"] <= most


def test_a_callers_pauses_do_not_raise_the_cost(monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", lambda _, tokens, most: [FEW[0]] * most)
    clock = SimpleNamespace(paused=0)
    with start(speculative_config=speculation("ngram", adaptive=True)) as llm:
        engine = llm.llm_engine
        clock.perf_counter = lambda: engine.stats().steps + clock.paused
        monkeypatch.setattr(planner, "time", clock)
        engine.add_request("0", [5], greedy(300, allowed_token_ids=FEW[:1]))
        while engine.has_unfinished_requests():
            engine.step()
            clock.paused += 100 * bool(counts(llm)["drafts"])
        assert counts(llm)["accepted_tokens"] > 200


def test_rare_rejections_cost_under_two_percent():
    """They never come in a row, so their cost is never timed."""
    costs, rate, num_draft = DraftCosts(), AcceptanceRate(), 0
    for step in range(4000):
        count = 0 if step % 10 else rate.draft_length(costs.per_token(1), 8)
        costs.observe(1, count, 1 + 0.1 * count)
        rate.observe(count, 0)
        num_draft += count
    assert 0 < 0.1 * num_draft < 0.02 * 4000
    assert costs.per_token(1) > 0.05


def test_no_draft_tokens_from_a_batch_size_on():
    params = greedy(8, allowed_token_ids=FEW[:1])
    with start(speculative_config=speculation("ngram", disable_by_batch_size=3)) as llm:
        for size in 3, 2:
            llm.generate([FEW[:1]] * size, params, use_tqdm=False)
            assert bool(counts(llm)["drafts"]) == (size == 2)
        assert counts(llm)["accepted_tokens_per_pos"] == [4, 2, 2, 2]


@pytest.mark.parametrize(
    "arguments",
    [
        {"speculative_model": "[ngram]", "num_speculative_tokens": 3, "ngram_prompt_lookup_max": 4},
        {"spec_method": "ngram", "spec_tokens": 3, "speculative_config": {"prompt_lookup_max": 4}},
    ],
)
def test_other_spellings(arguments):
    config = EngineArgs(checkpoint(), **arguments).create_engine_config().speculative_config
    assert (config.method, config.num_speculative_tokens) == ("ngram", 3)
    assert config.options == {"prompt_lookup_min": 2, "prompt_lookup_max": 4}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"num_speculative_tokens": None}, "num_speculative_tokens must be an integer"),
        ({"num_speculative_tokens": 33}, "at most 32"),
        ({"method": "medusa"}, "draft_model, eagle3, .*mtp, ngram"),
        ({"method": "draft_model"}, "given a model"),
        ({"model": "some/model"}, "without a model"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 2}, "prompt_lookup_min must be at most 2"),
        ({"prompt_lookup": 3}, "prompt_lookup"),
    ],
)
def test_a_bad_config(values, message):
    with pytest.raises((VLLMValidationError, PluginError), match=message):
        start(speculative_config=speculation("ngram", **values))


def test_a_draft_that_does_not_suit_is_refused_at_start_up(tmp_path):
    larger = save_checkpoint(tmp_path / "larger", vocab_size=400)
    other = save_checkpoint(tmp_path / "other")
    byte_fallback_tokenizer().save_pretrained(other)
    wide = shutil.copytree(eagle("original")[0], tmp_path / "eagle3")
    edit_json(wide / "config.json", target_hidden_size=128)
    for model, draft, message in [
        (target(), larger, "vocabulary of 400 tokens"),
        (target(), other, "tokenizer differs"),
        (target(), tmp_path / "missing", "no folder"),
        (target(), checkpoint("mamba"), "recurrent state"),
        (target(), wide, "hidden states of 128 features"),
        (checkpoint(), eagle("original")[0], "the target has 2"),
    ]:
        config = {"model": str(draft), "num_speculative_tokens": 2}
        with pytest.raises(CheckpointError, match=f"^The draft model.*{message}"):
            start(model, speculative_config=config)
