"""Each family's calls read back as they were written, typed by the tools' schemas."""

import json
import random

import pytest

from support.call_formats import PROMPTS, TOOLS, WRITERS, random_calls
from support.replies import read, tool
from support.tokenizers import byte_level_tokenizer
from vllm.parsers import Parsers

CALLS = [("get", {"text": "a\nb", "days": 3}), ("get_all", {})]


def plan_for(name, prompt=None, reasoning="none", tools=TOOLS):
    parsers = Parsers(None, tool_parser=name, reasoning_parser=reasoning)
    return parsers.plan({"tools": tools}, PROMPTS.get(name, "") if prompt is None else prompt)


def parsed(message):
    return [(name, json.loads(text)) for name, text in message.calls]


@pytest.mark.parametrize("name", WRITERS)
def test_calls_read_back(name):
    rng, plan = random.Random(0), plan_for(name)
    for _ in range(40):
        text = WRITERS[name](calls := random_calls(rng, rng.randint(1, 3)))
        message = read(plan, text)
        assert (message.content, parsed(message), message.finish_reason) == (
            "",
            calls,
            "tool_calls",
        )
        assert read(plan, list(text)) == message


@pytest.mark.parametrize("name", WRITERS)
def test_a_call_that_is_cut_off_is_never_reported_as_made(name):
    plan, text = plan_for(name), WRITERS[name](CALLS[:1])
    for length in range(len(text)):
        if (message := read(plan, text[:length])).finish_reason == "tool_calls":
            assert parsed(message) == CALLS[:1], text[:length]


@pytest.mark.parametrize("name", WRITERS)
def test_text_that_is_no_call_is_kept_whole(name):
    for text in "Plain words.", "Use <tool_call> tags, <function=x> or [a(b)].", "1 <", "so " * 200:
        assert read(plan_for(name), list(text)) == (text, "", [], "stop")


@pytest.mark.parametrize("name", ["qwen3_coder", "glm47", "deepseek_v32", "gemma4", "openai"])
def test_a_string_is_sent_as_it_arrives(name):
    start = WRITERS[name]([("get", {"text": "a long file"})]).partition(" file")[0]
    reader = plan_for(name).reader()
    assert reader.feed(start).tool_calls[0].arguments.endswith('"a long')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "qwen3_coder",
            "<function=get>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
        ),
        ("qwen3_coder", "<tool_call><function=get><parameter=days>3</parameter></function>"),
        (
            "qwen3_coder",
            "<tool_call>\n<function=get>\n<parameter=days>\n3\n</function>\n</tool_call>",
        ),
        (
            "qwen3_coder",
            "<think>So.<tool_call>\n<function=get><parameter=days>3</parameter></function>",
        ),
        (
            "minimax_m2",
            "<minimax:tool_call><invoke name='get'><parameter name=days>3</parameter></invoke>",
        ),
        (
            "kimi_k2",
            '<|tool_call_begin|> get:0 <|tool_call_argument_begin|>{"days": 3}<|tool_call_end|>',
        ),
        ("gemma4", '<|tool_call>call:get{ <|"|>days<|"|> : 3, }<tool_call|>'),
        ("openai", ' to=functions.get<|channel|>commentary json<|message|>{"days": 3}<|call|>'),
        ("openai", '<|channel|>analysis to=get<|message|>{"days": 3}'),
    ],
)
def test_the_ways_that_models_stray(name, text):
    message = read(plan_for(name, reasoning="qwen3"), list(text))
    assert (message.content, parsed(message), message.finish_reason) == (
        "",
        [("get", {"days": 3})],
        "tool_calls",
    )


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "3", "3"),
        ({"type": "number"}, "3", 3),
        ({"type": "integer"}, "three", "three"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "3", "3"),
        ({"anyOf": [{"type": "string"}, {"type": "array"}]}, '"a"', '"a"'),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({}, "[1]", [1]),
        ({}, "NaN", "NaN"),
        ({"$ref": "#/properties/a", "type": [{}]}, "[" * 5000, "[" * 5000),
    ],
)
def test_a_value_takes_its_schemas_type(schema, text, value):
    plan = plan_for("glm47", tools=[tool("f", {"properties": {"a": schema}})])
    assert parsed(read(plan, WRITERS["glm47"]([("f", {"a": text})]))) == [("f", {"a": value})]


def test_kimis_ids_name_the_tool():
    calls = plan_for("kimi_k2").reader().finish(WRITERS["kimi_k2"](CALLS)).tool_calls
    assert [call.id for call in calls] == ["functions.get:0", "functions.get_all:1"]


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("gemma4", "", "<|channel>thought\nHm.<channel|>Yes."),
        ("mistral", "", "[THINK]Hm.[/THINK]Yes."),
        ("seed_oss", "", "<seed:think>Hm.</seed:think>\nYes."),
        ("minimax_m3", "<mm:think>", "Hm.</mm:think>Yes."),
        ("hy_v3", "", "<think>Hm.</think>Yes."),
        (
            "openai_gptoss",
            "<|start|>assistant",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        ),
        (
            "openai_gptoss",
            "<|start|>assistant<|channel|>analysis<|message|>So.",
            "Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes.<|return|>",
        ),
        (
            "muse",
            "<|start|>assistant",
            " to=self<|message|>Hm.<|eom|><|start|>assistant to=user<|message|>Yes.",
        ),
        (
            "inkling",
            "",
            "<|message_model|><|content_thinking|>Hm.<|end_message|><|message_model|><|content_text|>Yes.<|end_message|>",
        ),
        (
            "kimi_k3",
            "<|open|>think<|sep|>",
            "Hm.<|close|>think<|sep|><|open|>response<|sep|>Yes.<|close|>response<|sep|><|close|>message<|sep|>",
        ),
    ],
)
def test_reasoning(name, prompt, text):
    plan = Parsers(None, reasoning_parser=name).plan({}, prompt)
    assert read(plan, text) == read(plan, list(text)) == ("Yes.", "Hm.", [], "stop")


def test_a_checkpoints_own_response_template():
    tokenizer = byte_level_tokenizer()
    call = {"open": "<go>", "close": "</go>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"thinking": {"open": "<hm>", "close": "</hm>"}, "tool_calls": call, "content": {}}
    tokenizer.response_template = {"start_anchor": "<|start|>assistant\n", "fields": fields}
    plan = Parsers(tokenizer).plan({"tools": TOOLS}, "<|start|>assistant\n<hm>")
    text = 'So.</hm>Yes.<go>{"name": "get", "arguments": {"days": 3}}</go>'
    assert (
        read(plan, text)
        == read(plan, list(text))
        == ("Yes.", "So.", [("get", '{"days": 3}')], "tool_calls")
    )
    assert read(plan, text[:-9]) == (text[8:-9], "So.", [], "stop")
