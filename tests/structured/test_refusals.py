"""A bad constraint is refused with its cause, and the next good one works."""

import psutil
import pytest

from support.constraints import accepts
from support.engines import greedy, start
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import GuidedDecodingParams


def refusal(llm, **constraint):
    assert accepts(llm, "a", regex="a")
    with pytest.raises(VLLMValidationError) as caught:
        llm.generate("a", greedy(structured_outputs=constraint))
    assert not llm.llm_engine.has_unfinished_requests() and accepts(llm, "b", choice=["b"])
    assert caught.value.parameter in str(caught.value)
    return str(caught.value)


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"properties": {"age": "integer"}}}, "'age' must be a schema"),
        ({"json": {"type": "float"}}, "'float'"),
        ({"json": {"$ref": "#/$defs/Gone"}}, "points at nothing"),
        ({"json": {"$ref": "other.json"}}, "no other document is fetched"),
        ({"json": "{"}, "not valid JSON"),
        ({"json": [1]}, "JSON object"),
        ({"json": {"const": float("nan")}}, "not valid JSON"),
        ({"json": nested(70)}, "--max-schema-depth"),
        ({"json": "[" * 10**5}, "not valid JSON"),
        ({"json": {"type": "string", "maxLength": "9"}}, "maxLength is not valid"),
        ({"json": {"type": "string", "pattern": "(a"}}, "can't be used"),
        ({"regex": "(a"}, "can't be used"),
        ({"regex": "a\\"}, "can't be used"),
        ({"regex": 5}, "a string"),
        ({"regex": "a" * 300_000}, "--max-grammar-bytes"),
        ({"choice": []}, "at least one"),
        ({"choice": "ab"}, "a list"),
        ({"choice": [1]}, "a string"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"structural_tag": "{}"}, "with a format"),
    ],
)
def test_on_either_backend(either, constraint, cause):
    assert cause in refusal(either, **constraint)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "(?=a)a"}, "look-around"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "minimum"),
        ({"json": {"enum": []}}, "satisf"),
        ({"json_object": True, "whitespace_pattern": "("}, "unclosed group"),
        ({"grammar": "root ::= other"}, "no rule 'other'"),
        ({"grammar": 'root ::= "a"\nb ::= ("a"'}, "line 2"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": ""}, "can't be used"),
    ],
)
def test_on_the_default_backend(llm, constraint, cause):
    assert cause in refusal(llm, **constraint)


@pytest.mark.parametrize(
    ("constraint", "cause"),
    [
        ({"json": {"type": "integer", "minimum": 3}}, "can't enforce 'minimum'"),
        ({"json": {"type": "array", "uniqueItems": True}}, "can't enforce 'uniqueItems'"),
        ({"grammar": 'root ::= "a"'}, "takes no grammar"),
        ({"choice": ["🦊"]}, "can't write '🦊'"),
    ],
)
def test_the_enforcer_refuses_what_it_would_ignore(engine_for, constraint, cause):
    assert cause in refusal(engine_for("lm-format-enforcer"), **constraint)


def test_a_chain_that_would_overflow_the_stack(llm):
    chain = {f"{i}": {"$ref": f"#/$defs/{i + 1}"} for i in range(7000)} | {"7000": {"const": 1}}
    assert accepts(llm, "1", json={"$ref": "#/$defs/0", "$defs": chain})
    nest = {f"{i}": {"items": chain[f"{i}"]} for i in range(6000)} | {"6000": {}}
    assert "can't be used" in refusal(llm, json={"$ref": "#/$defs/0", "$defs": nest})
    rules = "".join(f"A{i}: A{i + 1}\n" for i in range(15_000))
    assert "can't be used" in refusal(llm, grammar=f'start: A0\n{rules}A15000: "a"')


def test_compiling_has_a_time_limit_and_no_helper_outlives_the_engine():
    before = set(psutil.Process().children())
    with start(guided_decoding_backend="lm-format-enforcer", max_grammar_compile_seconds=1) as llm:
        assert "did not compile in 1 s" in refusal(llm, regex="(a|b)*a(a|b){30}")
    assert set(psutil.Process().children()) <= before


def test_two_spellings_at_once(llm):
    older = GuidedDecodingParams(regex="a")
    with pytest.raises(VLLMValidationError, match="guided_decoding"):
        greedy(structured_outputs={"regex": "a"}, guided_decoding=older)
    with pytest.raises(VLLMValidationError, match="guided_options_request"):
        llm.generate(
            "a", greedy(guided_decoding=older), guided_options_request={"guided_regex": "b"}
        )
