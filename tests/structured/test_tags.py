"""Structural tags, against regexes that describe the same texts."""

import itertools
import json
import re

import pytest

from vllm.exceptions import VLLMValidationError

DIGIT = {"type": "regex", "pattern": "[0-9]"}
TAG = {"type": "tag", "begin": "<a", "content": DIGIT, "end": ">"}
TRIGGERED = {"type": "triggered_tags", "triggers": ["<a"], "tags": [TAG]}
FREE, CALL = "((?!<a).)*", "<a1>"
ANY = {"type": "any_text"}


def tag(format):
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": format})}


def const(text):
    return {"type": "const_string", "value": text}


@pytest.mark.parametrize(
    ("format", "pattern"),
    [
        (TRIGGERED, f"({FREE}{CALL})*{FREE}"),
        (TRIGGERED | {"triggers": ["<a"] * 9}, f"({FREE}{CALL})*{FREE}"),  # One grammar has it all.
        (TRIGGERED | {"at_least_one": True}, f"({CALL}{FREE})+"),
        (TRIGGERED | {"stop_after_first": True}, f"{FREE}({CALL})?"),
        (TRIGGERED | {"excludes": ["11"]}, f"(((?!<a|11).)*{CALL})*((?!<a|11).)*"),
        (TAG | {"content": ANY, "end": [">", "11"]}, "<a((?!>|11).)*(>|11)"),
        (
            {"type": "sequence", "elements": [ANY, const(">"), {"type": "star", "content": DIGIT}]},
            "[^>]*>1*",
        ),
        ({"type": "tags_with_separator", "tags": [TAG], "separator": "a"}, f"({CALL}(a{CALL})*)?"),
        (
            {
                "type": "repeat",
                "min": 1,
                "max": 2,
                "content": {"type": "or", "elements": [TAG, DIGIT]},
            },
            f"({CALL}|1){{1,2}}",
        ),
        (TAG | {"content": {"type": "grammar", "grammar": 'root ::= "1"+'}}, "<a1+>"),
        (
            TRIGGERED
            | {"tags": [TAG | {"content": {"type": "plus", "content": DIGIT}, "end": ""}]},
            f"({FREE}<a1+)*{FREE}",
        ),
    ],
)
def test_formats(masks, format, pattern):
    pieces = "<a", CALL, "<", "a", "1", ">"
    for text in {"".join(x) for n in range(4) for x in itertools.product(pieces, repeat=n)}:
        assert masks.accepts(text, **tag(format)) == bool(re.fullmatch(pattern, text)), text


def test_the_older_spelling_and_a_keyword_that_is_checked_at_the_end(masks):
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    value = {
        "structures": [{"begin": "<f=a>", "schema": schema, "end": "</f>"}],
        "triggers": ["<f="],
    }
    for text, valid in ("[1, 2]", True), ("[1, 1]", False), ("[a]", False):
        assert masks.accepts(f"So <f=a>{text}</f> then.", structural_tag=value) == valid


def test_a_style_of_xml(masks):
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    format = {"type": "json_schema", "json_schema": schema, "style": "minimax_xml"}
    assert masks.accepts('<parameter name="a">1</parameter>', **tag(format))
    assert not masks.accepts('<parameter name="a">x</parameter>', **tag(format))


@pytest.mark.parametrize(
    ("format", "cause"),
    [
        ({"type": "dispatch"}, "dispatch.* not supported"),
        (ANY | {"max_tokens": 3}, "max_tokens is not supported"),
        (TRIGGERED | {"triggers": ["<b"]}, "has no trigger"),
        (TRIGGERED | {"triggers": [3]}, "triggers must be text"),
        (TRIGGERED | {"tags": [3]}, "begin must be text"),
        ({"type": "json_schema", "json_schema": {}, "style": "yaml"}, "'yaml' is none of json"),
        ({"type": "json_schema", "json_schema": {"type": "text"}}, "the type 'text'"),
    ],
)
def test_refusals(masks, format, cause):
    with pytest.raises(VLLMValidationError, match=cause):
        masks.start(**tag(format))
