"""What reads a request. Bad input may raise only the error that becomes a 400."""

import base64
import io
import json
import re
from contextlib import suppress

import llguidance
import pytest
from PIL import Image

from support import fuzzing
from support.replies import tool
from vllm.config import MediaConfig
from vllm.exceptions import VLLMValidationError
from vllm.frontend import multi_modal_data, read_messages
from vllm.frontend.media.images import open_image, to_rgb
from vllm.frontend.media.sources import reading
from vllm.frontend.turns import as_turn, with_content_as
from vllm.parsers import Parsers
from vllm.structured import schema as schemas
from vllm.structured.vocabulary import Vocabulary
from vllm_serve import limits
from vllm_serve.errors import APIError
from vllm_serve.options import ServiceOptions
from vllm_structured.gbnf.to_lark import gbnf_to_lark
from vllm_structured.json_grammar.values import schema_to_lark
from vllm_structured.schema_drafts import modernize
from vllm_structured.validation import validator

NO_TOKENS = Vocabulary([], [], frozenset())
GBNF = 'root ::= a ("," root)? # c\na ::= [^\\]a-c]+ "\\x41\\n" | \'b\'{1, 3} .*\n'
SCHEMA = {
    "$id": "a",
    "type": ["object"],
    "properties": {"a": {"$ref": "#/$defs/b"}, "c": {"items": {"$ref": "#d"}, "type": "array"}},
    "required": ["a"],
    "anyOf": [{"allOf": [{"properties": {"e": True}}]}, {"$ref": "#/anyOf/0"}],
    "$defs": {"b": {"$anchor": "d", "enum": [1], "additionalProperties": {"const": {}}}},
}


def depth(value):
    if not isinstance(value, list | dict):
        return 0
    return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)


def test_the_depth_of_a_body_is_found_without_parsing_it(runs):
    for rng in runs(500):
        value = [[fuzzing.value(rng, 5)]]
        body = json.dumps(value, ensure_ascii=rng.random() < 0.5).encode()
        limits.check_json(body, ServiceOptions(max_json_depth=depth(value)))
        tight = ServiceOptions(max_json_depth=depth(value) - 1)
        with pytest.raises(APIError, match=f"nests {depth(value)} deep"):
            limits.check_json(body, tight)
        with suppress(APIError):
            limits.check_json(fuzzing.damaged_text(rng, body, [b'"', b"\\", b"]", b"\xff"]), tight)


def expression(rng, rules, depth=3):
    """The same language, in GBNF and as a regex. It may add to `rules`."""
    kind = rng.randrange(7 if depth else 2)
    if kind == 0:
        literal = fuzzing.text(rng, 'ab"é\n', 2)
        return json.dumps(literal, ensure_ascii=rng.random() < 0.5), re.escape(literal)
    if kind == 1:
        return (rng.choice(["[ab]", "[^a]", "[a-é]", '["\\n]', "[a-]", "."]),) * 2
    a, x = expression(rng, rules, depth - 1)
    if kind == 5:
        repeat = rng.choice(["*", "+", "?", "{2}", "{1,}", "{0,2}"])
        return f"({a}){repeat}", f"(?:{x}){repeat}"
    if kind == 6:
        rules.append(f"rule-{len(rules)} ::= {a}")
        return f"rule-{len(rules) - 1}", f"(?:{x})"
    b, y = expression(rng, rules, depth - 1)
    return (f"({a} | {b})", f"(?:{x}|{y})") if kind == 2 else (f"{a} {b}", x + y)


def test_gbnf_means_what_the_same_regex_does(runs):
    tokenizer, accepted = llguidance.LLTokenizer("byte"), 0
    for rng in runs(150):
        rules = []
        root, regex = expression(rng, rules)
        grammar = "\n".join([f"root ::= {root}", *rules])
        matcher = llguidance.LLMatcher(tokenizer, gbnf_to_lark(grammar, NO_TOKENS), log_level=0)
        assert not matcher.is_error(), (grammar, matcher.get_error())
        for text in (fuzzing.text(rng, 'aab"é\n', 4) for _ in range(20)):
            copy, tokens = matcher.deep_copy(), list(text.encode())
            found = copy.try_consume_tokens(tokens) == len(tokens) and copy.is_accepting()
            assert found == bool(re.fullmatch(regex, text, re.DOTALL)), (grammar, text)
            accepted += found
    assert accepted > 100


def test_damaged_gbnf(runs):
    for rng in runs(1500):
        text = fuzzing.damaged_text(rng, GBNF, [*fuzzing.CHARACTERS, "::=", "\\u12", "root"])
        try:
            assert gbnf_to_lark(text, NO_TOKENS).startswith("start: ")
        except ValueError as error:
            assert "the grammar" in str(error), text


def test_damaged_schemas(runs):
    parsers = Parsers(None)
    odd = [*fuzzing.ODD, "#", "#/", "#/%", "#/anyOf/-1", "#/anyOf/²", "#/type/0", {"$ref": "#"}]
    for rng in runs(1000):
        schema = fuzzing.damaged_value(
            rng, SCHEMA | {"type": rng.choice(["object", ["object"]])}, odd
        )
        with suppress(VLLMValidationError):
            if rng.random() < 0.5:
                request = {"tools": [tool("f", schema)], "tool_choice": "required"}
                schema = parsers.plan(request, "").structured_outputs.json
            loaded = schemas.load_schema(schema, "schema")
            schemas.check_schema(loaded, "schema")
            with suppress(ValueError):
                validator(modern := modernize(loaded))
                assert schema_to_lark(modern, None)[0].startswith("start: ")
            schemas.close_objects(loaded)
            assert schemas.depth(loaded) == depth(loaded)


def test_damaged_messages(runs):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
    good = [{"role": "user", "content": parts}]
    good += [{"role": "assistant", "content": "a", "reasoning": "b", "tool_calls": [call]}]
    for rng in runs(1000):
        messages = fuzzing.damaged_value(rng, good)
        with suppress(VLLMValidationError):
            multi_modal_data(read := read_messages(messages))
            turns = with_content_as([as_turn(message) for message in read], False, {})
            assert all(isinstance(turn["content"], str) for turn in turns)


def test_damaged_data_urls(runs):
    Image.new("RGB", (3, 2)).save(file := io.BytesIO(), "PNG")
    good, config = (
        f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}",
        MediaConfig(),
    )
    for rng in runs(500):
        url = "data:" + fuzzing.damaged_text(rng, good.removeprefix("data:"))
        with suppress(VLLMValidationError), reading("image", 0):
            assert to_rgb(open_image(url, config)).size == (3, 2)
