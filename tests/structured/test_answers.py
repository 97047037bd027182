"""A valid answer gets out unchanged, and an invalid one never ends with "stop"."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from support.checkpoints import EOS
from support.constraints import accepts, samples
from support.engines import complete, encode, greedy, scripted, start
from support.speculation import counts, speculation

INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
EMAIL = {
    "type": "string",
    "pattern": r"^(?!\.)(?!.*\.\.)[\w.'+-]*\w@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$",
}
WORDS = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
NESTED = {"a": {"a": {"a": {"a": {"a": {"a": 1}}}}}}
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def nest(depth):
    return {"type": "object", "properties": {"a": nest(depth - 1)}} if depth else {}


def string(**keywords):
    return {"type": "string", **keywords}


def attempt(llm, text, schema, prompt="a", **values):
    """The output of a model that wants to write `text`, and then stop."""
    params = scripted([*encode(llm, text), EOS], structured_outputs={"json": schema}, **values)
    return llm.generate([prompt], params, use_tqdm=False)[0]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"enum": [1234567890123456789]}, "1234567890123456789", "1234567890123456768"),
        ({"const": [2**70 + 1]}, f"[{2**70 + 1}]", f"[{2**70}]"),
        ({"type": "number", "minimum": 0, "maximum": 0.95}, "0.9", "0.96"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1}, "2.5e-07", "1e-400"),
        ({"type": "number", "minimum": 0, "multipleOf": 0.01}, "19.90", "19.999"),
        (INT64, str(2**63 - 1), str(2**63)),
        (INT64, str(-(2**63)), str(-(2**63) - 1)),
        (string(maxLength=5), r'"Ren\u00e9e"', r'"Ren\u00e9es"'),
        (string(maxLength=2), r'"\ud83e\udd8a\/"', r'"\ud83e"'),
        (string(pattern=r"^\p{L}+$"), r'"Ren\u00e9e"', r'"Ren\u00d7e"'),
        (string(pattern=r"(?i)^[a-c]\d$"), '"B7"', '"B٣"'),
        (string(pattern=r"^[\w-.]{1,100000}$"), '"a-b.c"', '"é"'),
        ({"enum": ["Renée", "Renate"]}, r'"Ren\u00e9e"', r'"Ren\u00e8e"'),
        (nest(6), json.dumps(NESTED, indent=4), '{"b": 1}'),
        ({"type": "array"}, "[1,  2]", "[1,,2]"),
        (string(nullable=True), "null", "1"),
        (string(enum=["a"], nullable=True), "null", '"b"'),
        (string(format="duration"), '"PT1H5S"', '"PT5S1H"'),
        (string(format="duration"), '"P1Y2D"', '"P1YT"'),
        ({"properties": {"a": {}, "b": {}}}, '{"b": 1, "a": 2}', '{"b": 1, "b": 2}'),
        ({"properties": {"a": {}, "b": {}}, "required": ["a"]}, '{"a": 1}', '{"b": 1, "a": 2}'),
        (EMAIL, '"o\'neil.j@mail.example.org"', '"o..neil@example.org"'),
        (string(format="date"), '"2024-02-29"', '"2023-02-29"'),
        (string(format="date-time"), '"2000-02-29T23:59:59Z"', '"2100-02-29T23:59:59Z"'),
        (string(format="uri-reference"), '"../a?b#c"', '"a b"'),
        (string(format="json-pointer"), '"/a~1b"', '"a"'),
        (string(format="regex"), '"(a)"', '"(a"'),
        ({"name": "n", "strict": True, "schema": {"type": "array"}}, "[]", "3"),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": INT64}}, "3", "[]"),
        ({"type": "function", "function": {"name": "f", "parameters": nest(1)}}, "{}", "3"),
        ({"$schema": DRAFT_7, "items": [INT64], "additionalItems": False}, "[1]", "[1, 2]"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"dependencies": {"a": ["b"]}}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ({"oneOf": [{"properties": {"a": {}}}, {"required": ["a"]}]}, "{}", '{"a": 1}'),
        ({"type": "integer", "not": {"const": 1}}, "12", "1"),
    ],
)
def test_a_valid_answer_gets_out_and_one_near_it_does_not(llm, schema, good, bad):
    assert accepts(llm, good, json=schema) and not accepts(llm, bad, json=schema)


def test_a_branch_that_nothing_fits_is_never_entered(llm):
    assert set(samples(llm, json={"anyOf": [{"not": {}}, {"const": 1}]})) == {"1"}


def test_an_object_with_very_many_optional_keys(masks):
    schema = {"type": "object", "properties": {f"k{i}": INT64 for i in range(100)}}
    assert masks.accepts('{"k3": 1, "k70": 2, "k99": 3}', json=schema)
    assert not masks.accepts('{"k70": 1, "k70": 2}', json=schema)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    kittens: list["Cat"] = pydantic.Field([], max_length=1)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: float = pydantic.Field(1, gt=0, le=99.5)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], Dog(kind="dog", weight=99)),
        (Cat, Cat(kind="cat", kittens=[Cat(kind="cat")])),
        (dict[Colour, int], {Colour.BLUE: 1, Colour.RED: 2}),
        (dict[uuid.UUID, bool], {uuid.UUID(int=5): True}),
        (set[Colour], {Colour.BLUE, Colour.RED}),
        (Annotated[set[str], pydantic.Field(max_length=1)], {"é"}),
        (
            tuple[datetime.date, ipaddress.IPv6Address],
            (datetime.date.max, ipaddress.ip_address("::1")),
        ),
        (
            Annotated[decimal.Decimal, pydantic.Field(max_digits=5, decimal_places=2)],
            decimal.Decimal("1.50"),
        ),
        (pydantic.UUID4, uuid.UUID(int=5, version=4)),
        (datetime.timedelta, -datetime.timedelta(days=400, hours=1, seconds=1.5)),
    ],
)
def test_schemas_as_pydantic_writes_them(llm, annotation, value):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    assert accepts(llm, adapter.dump_json(value, indent=4).decode(), json=schema)
    if not isinstance(value, decimal.Decimal | datetime.timedelta):  # Their schemas allow any size.
        for text in samples(llm, 6, json=schema):
            adapter.validate_json(text)


@pytest.mark.parametrize(
    ("schema", "text", "breach"),
    [
        (
            {"properties": {"tags": WORDS}},
            '{"tags": ["a", "a"]}',
            "/tags breaks the schema's 'uniqueItems'",
        ),
        ({"anyOf": [WORDS, {"type": "null"}]}, '["a", "a"]', "'uniqueItems'"),
        (string(pattern=r"^(a|b)\1$"), '"ab"', "'pattern'"),
        ({"type": "array", "contains": {"const": 1}}, "[2]", "'contains'"),
        ({"oneOf": [{"type": "array"}, {"maxItems": 1}]}, "[]", "'oneOf'"),
    ],
)
def test_a_breach_is_an_error_that_names_the_keyword(llm, schema, text, breach):
    output = attempt(llm, text, schema)
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == (text, "error")
    assert breach in str(output.error)


def test_another_backends_answers_are_validated_too(engine_for):
    llm, schema = engine_for("lm-format-enforcer"), string(format="date")
    assert accepts(llm, '"2024-02-29"', json=schema)
    assert "'format'" in str(attempt(llm, '"2023-02-29"', schema).error)


def test_a_breach_after_a_draft_token_names_the_keyword():
    schema = {"const": ["a", "a"], "uniqueItems": True}
    options = {"json": schema, "whitespace_pattern": "x"}
    with start(speculative_config=speculation("ngram")) as llm:
        prompt = {"prompt_token_ids": [t for c in '["a","a"] ' for t in encode(llm, c)]}
        bias = dict.fromkeys(prompt["prompt_token_ids"], 100)
        params = greedy(20, ignore_eos=False, logit_bias=bias, structured_outputs=options)
        prompt["prompt_token_ids"] *= 2
        (output,) = llm.generate([prompt], params)
        assert "'uniqueItems'" in str(output.error) and counts(llm)["accepted_tokens"]


def test_validation_has_a_time_limit():
    doubling = {f"{i}": {"allOf": [{"$ref": f"#/$defs/{i + 1}"}] * 2} for i in range(60)}
    slow = {"$defs": doubling | {"60": {"minItems": 1}}, "contains": {"$ref": "#/$defs/0"}}
    with start(max_grammar_compile_seconds=1) as llm:
        assert "did not validate the answer in 1 s" in str(attempt(llm, "[[1]]", slow).error)
        assert accepts(llm, '["a"]', json=WORDS)


@pytest.mark.parametrize("constraint", [{"json": {"const": ["a,b"]}}, {"choice": ["a,b"]}])
def test_an_answer_that_a_stop_cuts_short_does_not_report_stop(llm, constraint):
    values = {"ignore_eos": False, "structured_outputs": constraint}
    for stop in {"stop": ","}, {"stop_token_ids": encode(llm, ",")}:
        assert complete(llm, "a", greedy(40, **values, **stop)).finish_reason == "length"
    assert complete(llm, "a", greedy(40, **values, stop="!")).finish_reason == "stop"
