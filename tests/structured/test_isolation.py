"""Sequences with one grammar share nothing that could fail or stall another."""

import multiprocessing
import random
import sys

import pytest

from support.constraints import Masks, accepts
from support.engines import greedy
from vllm.structured import guidance

WORDS = r"^(\S+\s*){1,200}$"


@pytest.mark.parametrize("quote", ["", '"'])
def test_a_long_answer_between_two_short_ones(masks, quote):
    constraint = {"json": {"type": "string", "pattern": WORDS}} if quote else {"regex": WORDS}
    for text in "hi there", "the quick brown foxes jump " * 39, "hi there":
        assert masks.accepts(quote + text + quote, **constraint)
    assert not masks.accepts(quote + "a " * 201 + quote, **constraint)


def test_what_one_sequence_used_up_is_not_counted_against_the_next(llm, monkeypatch):
    """The lexer needs a state for each letter of a text that it hasn't seen."""
    monkeypatch.setitem(guidance.LIMITS, "max_lexer_states", 400)
    masks, regex = Masks(llm), "(a|b)*a(a|b){12}"
    rng = random.Random(0)
    short = ["".join(rng.choices("ab", k=10)) + "a" * 13 for _ in range(40)]
    assert all(masks.accepts(text, regex=regex) for text in short)
    assert not masks.accepts("".join(short), regex=regex)
    assert masks.accepts(short[0], regex=regex)
    masks.close()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on_with_its_parents_grammars(llm):
    def texts(count, **constraint):
        params = greedy(20, ignore_eos=False, structured_outputs=constraint)
        outputs = llm.generate(["a"] * count, params, use_tqdm=False)
        return [(each.outputs[0].text, each.outputs[0].finish_reason) for each in outputs]

    def work():
        right = (
            texts(8, json=validated) == first * 8 and texts(8, regex="new") == [("new", "stop")] * 8
        )
        sys.exit(not right)

    validated = {"oneOf": [{"const": True}, {"const": None}]}
    first = texts(1, json=validated)
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0 and first[0][1] == "stop"
    assert texts(1, json=validated) == first and accepts(llm, "later", regex="later")
