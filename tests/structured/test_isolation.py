"""Sequences with one grammar share nothing that could fail or stall another."""

import json
import multiprocessing
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support.constraints import Masks, accepts
from support.engines import SMOL, greedy
from vllm import SamplingParams
from vllm.api import Reasoning
from vllm.sampling_params import StructuredOutputsParams
from vllm.types.structured_outputs import ChatRules
from vllm_structured.answer_validator import AnswerValidator
from vllm_structured.backends import guidance
from vllm_structured.backends.matcher import Matcher

WORDS = r"^(\S+\s*){1,200}$"


def test_a_long_answer_between_two_short_ones():
    """It takes a real vocabulary to make the lexer work this hard."""
    with closing(Masks(SMOL)) as masks:
        schema = {"type": "string", "pattern": WORDS}
        for text in "hi there", "internationalization éléphant " * 99, "hi there":
            assert masks.accepts(f'"{text}"', json=schema)
        assert not masks.accepts(f'"{"a " * 201}"', json=schema)


def test_what_one_sequence_used_up_is_not_counted_against_the_next(monkeypatch):
    """The lexer needs a state for each letter of a text that it hasn't seen."""
    monkeypatch.setitem(guidance.LIMITS, "max_lexer_states", 400)
    masks, regex = Masks(), "(a|b)*a(a|b){12}"
    rng = random.Random(0)
    short = ["".join(rng.choices("ab", k=10)) + "a" * 13 for _ in range(40)]
    assert all(masks.accepts(text, regex=regex) for text in short)
    assert not masks.accepts("".join(short), regex=regex)
    assert masks.accepts(short[0], regex=regex)
    masks.close()


def test_answers_that_are_slow_to_validate_hold_up_no_other():
    doubling = {f"{i}": {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    slow = json.dumps({"$defs": doubling | {"60": {"minItems": 1}}, "$ref": "#/$defs/0"})
    with closing(AnswerValidator(seconds=1)) as finder, ThreadPoolExecutor(3) as threads:
        stuck = [threads.submit(finder.find, slow, "[1]") for _ in range(3)]
        assert "'uniqueItems'" in finder.find('{"uniqueItems": true}', "[1, 1]")
        assert not any(each.done() for each in stuck)
        assert all("did not validate" in str(each.exception()) for each in stuck)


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


def test_masks_that_are_computed_together_are_each_sequences_own(llm, monkeypatch):
    sizes, batcher = [], Matcher.batcher
    counting = staticmethod(lambda each, words: (sizes.append(len(each)), batcher(each, words)))
    monkeypatch.setattr(Matcher, "batcher", counting)
    kinds = {"regex": "[a-f]{3}[0-9]{9}"}, {"json": {"type": "array", "uniqueItems": True}}
    params = [SamplingParams(seed=i, structured_outputs=kinds[i % 2]) for i in range(12)]
    together = llm.generate(["a"] * 12, params, use_tqdm=False)
    assert max(sizes) >= 8
    for own, output in zip(params, together, strict=True):
        (alone,) = llm.generate("a", own, use_tqdm=False)
        assert output.outputs[0].token_ids == alone.outputs[0].token_ids


def test_a_chats_constraint_is_the_same_for_each_prompt_of_a_batch(llm):
    rules = ChatRules(reasoning=Reasoning("<think>", "</think>", opened=True))
    params = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a", _chat=rules))
    prepare = llm.llm_engine.preparer.prepare
    first = prepare("0", "a", params)
    assert prepare("1", "b", params, like=first).constraint.reasoning == rules.reasoning
