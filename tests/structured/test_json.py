"""Output under a schema is held to `jsonschema` and pydantic."""

import json
from enum import Enum

import jsonschema
import pydantic
import pytest

from support.constraints import accepts, samples
from support.engines import complete, encode, greedy, start, stream
from vllm.sampling_params import GuidedDecodingParams, SamplingParams, StructuredOutputsParams

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Pet(pydantic.BaseModel):
    name: str
    colour: Colour


class Owner(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)
    age: int | None = None


BOTH = {
    "any object": {"type": "object"},
    "scalars": record(a={"type": "integer"}, b={"type": "boolean"}, c={"type": "null"}),
    "string": record(a={"type": "string"}),
    "pattern": record(a={"type": "string", "pattern": "^[a-c]{2}-[0-9]$"}),
    "array": {"type": "array", "items": {"enum": ["x", "yy"]}, "minItems": 2, "maxItems": 3},
    "union": record(a={"anyOf": [FLAG, {"type": "null"}]}),
    "references": Owner.model_json_schema(),
}
DEFAULT_ONLY = {
    "length": record(a={"type": "string", "minLength": 2, "maxLength": 6}),
    "range": {"type": "integer", "minimum": -5, "exclusiveMaximum": 300, "multipleOf": 7},
    "tuple": {"type": "array", "prefixItems": [{"const": 1.5}, FLAG], "items": False},
    "recursive": record(next={"anyOf": [{"$ref": "#"}, {"type": "null"}]}),
    "merged": {"allOf": [FLAG, record(n={"enum": [1, 2]})], "maxProperties": 2},
    "map": {"type": "object", "additionalProperties": {"type": "boolean"}, "maxProperties": 1},
    "formats": record(a={"type": "string", "format": "ipv4"}, b={"const": "x", "format": "own"}),
}


def validate(texts, schema):
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize("name", BOTH)
def test_output_fits_the_schema(either, name):
    validate(samples(either, 6, json=BOTH[name]), BOTH[name])


@pytest.mark.parametrize("name", DEFAULT_ONLY)
def test_output_fits_a_harder_schema(llm, name):
    validate(samples(llm, json=DEFAULT_ONLY[name]), DEFAULT_ONLY[name])


def test_a_json_object(either):
    assert accepts(either, '{"a": [1, {"b": "c"}]}', json_object=True)
    assert not accepts(either, "[1]", json_object=True)


def test_valid_json_is_never_ruled_out_by_its_layout(either):
    value = {"pets": [{"name": 'a"\\', "colour": "red"}], "age": -12}
    for layout in {}, {"separators": (",", ":")}, {"indent": 2}:
        assert accepts(either, json.dumps(value, **layout), json=Owner)


@pytest.mark.parametrize("value", ["1,", "1, ", "6.E4", "6.", "01", "'a'", "[1,]"])
def test_near_misses_of_json_are_ruled_out(either, value):
    assert not accepts(either, f'{{"a": {value}}}', json_object=True)


def test_a_string_holds_no_control_character(either):
    for schema in record(a={"type": "string"}), record(a={"type": "string", "maxLength": 9}):
        assert accepts(either, '{"a": "\\" \\\\"\n}', json=schema)
        assert not any(accepts(either, f'{{"a": "\\"{x}"}}', json=schema) for x in "\n\t\x01")


def test_unlisted_keys_need_the_schemas_word(llm):
    text = '{"ok": true, "more": 1}'
    assert not accepts(llm, text, json=FLAG)
    assert accepts(llm, text, json=FLAG | {"additionalProperties": True})


def test_whitespace_is_bounded(either):
    bias = {token: 100 for space in "\n \t" for token in encode(either, space)}
    params = greedy(200, logit_bias=bias, ignore_eos=False, structured_outputs={"json": FLAG})
    output = complete(either, "a", params)
    assert output.finish_reason == "stop" and len(output.token_ids) < 150
    validate([output.text], FLAG)


def test_whitespace_options(llm):
    for options, good, bad in (
        ({"disable_any_whitespace": True}, '{"ok": true}', '{\n"ok": true}'),
        ({"whitespace_pattern": "\t?"}, '{\t"ok":true}', '{"ok": true}'),
    ):
        assert accepts(llm, good, json=FLAG, **options)
        assert not accepts(llm, bad, json=FLAG, **options)
    with start(structured_outputs_config={"disable_any_whitespace": True}) as compact:
        assert not accepts(compact, '{\n"ok": true}', json=FLAG)


def test_characters_beyond_ascii_appear_as_themselves(llm):
    values = ["北京", "crème", "🦊"]
    schema = record(größe={"enum": values})
    seen = set()
    for seed in range(16):
        params = SamplingParams(
            max_tokens=150,
            temperature=9,
            seed=seed,
            logit_bias={encode(llm, "\\")[0]: -100},  # A model that doesn't want escapes.
            structured_outputs={"json": schema},
        )
        text = complete(llm, "a", params).text
        assert text == "".join(delta.text for delta in stream(llm, "a", params))
        value = json.loads(text)["größe"]
        assert "größe" in text and value in text
        seen.add(value)
    assert seen == set(values)


def test_every_spelling_gives_the_same_output(llm):
    text = json.dumps(Pet.model_json_schema())
    texts = {
        complete(llm, "a", greedy(30, **values)).text
        for values in (
            {"structured_outputs": StructuredOutputsParams(json=Pet)},
            {"structured_outputs": {"json": json.loads(text)}},
            {"structured_outputs": {"json": f"\ufeff{text}\r\n"}},
            {"guided_decoding": GuidedDecodingParams(json=text, backend="xgrammar")},
            {"guided_decoding": GuidedDecodingParams.from_optional(json=Pet, regex=None)},
        )
    }
    (older,) = llm.generate("a", greedy(30), guided_options_request={"guided_json": text})
    assert texts == {older.outputs[0].text} and older.outputs[0].text.startswith("{")
