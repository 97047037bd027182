"""Each format is written here by `json` or `repr`, and must read back as what was written."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.replies import read, tool
from vllm.parsers import Parsers

seeded = settings(derandomize=True, max_examples=60, deadline=None, database=None)


def as_json(calls, key="arguments"):
    return [json.dumps({"name": name, key: arguments}) for name, arguments in calls]


def as_python(calls):
    spelled = (f"{name}({', '.join(f'{k}={v!r}' for k, v in a.items())})" for name, a in calls)
    return f"[{', '.join(spelled)}]"


# name: (parser, tool_choice, how calls are written)
FORMATS = {
    "hermes": (
        "hermes",
        "auto",
        lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in as_json(calls)),
    ),
    "llama": ("llama3_json", "auto", lambda calls: "; ".join(as_json(calls, "parameters"))),
    "llama-tagged": (
        "llama3_json",
        "auto",
        lambda calls: "<|python_tag|>" + "; ".join(as_json(calls, "parameters")),
    ),
    "mistral": ("mistral", "auto", lambda calls: f"[TOOL_CALLS] [{', '.join(as_json(calls))}]"),
    "mistral-args": (
        "mistral",
        "auto",
        lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(a)}" for name, a in calls),
    ),
    "pythonic": ("pythonic", "auto", as_python),
    "required": (None, "required", lambda calls: f"[{','.join(as_json(calls))}]"),
}
MARKUP = [
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<|python_start|>",
    "<|python_end|>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<think>",
    "</think>",
    '{"name": "f"',
    ', "arguments": ',
    "f(",
    *"{}[]()<>\"'\\,;:= \n1é",
]

strings = st.text(max_size=6) | st.lists(st.sampled_from(MARKUP), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | strings,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=5,
)
arguments = st.dictionaries(st.sampled_from(["a", "name", "city_2"]), values)
call_lists = st.lists(st.tuples(st.sampled_from(["f", "g"]), arguments), min_size=1, max_size=3)


def plan_for(name, reasoning=None, **body):
    parser, choice, _ = FORMATS[name]
    request = {"tools": [tool("f"), tool("g")], "tool_choice": choice, **body}
    return Parsers(None, tool_parser=parser, reasoning_parser=reasoning).plan(request, "")


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(len(text) + 1)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]


def parsed(message):
    return [(name, json.loads(text)) for name, text in message.calls]


@pytest.mark.parametrize("name", FORMATS)
@seeded
@given(call_lists)
def test_calls_read_back_with_no_markup_in_the_content(name, calls):
    plan, text = plan_for(name), FORMATS[name][2](calls)
    message = read(plan, text)
    assert (message.content, parsed(message), message.finish_reason) == ("", calls, "tool_calls")
    assert read(plan, list(text)) == message


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("reasoning", [None, "qwen3"])
def test_a_stream_joins_to_the_whole_reply_however_it_is_cut_or_damaged(name, reasoning):
    rng, plan = random.Random(0), plan_for(name, reasoning)
    calls = [("f", {"a": {"b": [1, 'x"}']}, "name": 25}), ("g", {})]
    for _ in range(600):
        text = rng.choice(["", " ", "Sure. ", "<think>Hm.</think>\n\n"]) + FORMATS[name][2](calls)
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(MARKUP) + text[at + rng.choice([0, 0, 1, 9, 999]) :]
        assert read(plan, cut(text, rng)) == read(plan, list(text)) == read(plan, text), text


@pytest.mark.parametrize("name", FORMATS)
def test_only_a_finished_call_reports_tool_calls(name):
    plan, text = plan_for(name), FORMATS[name][2]([("f", {"a": {"b": 1}, "n": 25})])
    for length in range(len(text) + 1):
        assert read(plan, text[:length], "length").finish_reason == "length"
        if (message := read(plan, text[:length])).finish_reason == "tool_calls":
            assert parsed(message) == [("f", {"a": {"b": 1}, "n": 25})]
        else:
            assert length < len(text)


@pytest.mark.parametrize("name", FORMATS)
def test_parallel_calls_can_be_turned_off(name):
    text = FORMATS[name][2]([("f", {"a": 1}), ("g", {"a": 2})])
    message = read(plan_for(name, parallel_tool_calls=False), text)
    assert (parsed(message), message.finish_reason) == ([("f", {"a": 1})], "tool_calls")


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "pythonic"])
@pytest.mark.parametrize(
    "text",
    [
        " Plain words.\n",
        '{"name": "Ada", "age": 36}',
        '{"answer": 1}',
        "[1, 2] or [print(x)]",
        "Use <tool_call> tags, or [TOOL_CALLS] if you like.",
        "1 <",
    ],
)
def test_text_that_is_no_call_is_kept_whole(name, text):
    assert read(plan_for(name), list(text)) == (text, "", [], "stop")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('{"name": "f"}', {}),
        ('{"name": "f", "arguments": null}', {}),
        ('{"arguments": {"a": 1}, "name": "f"}', {"a": 1}),
        ('{"name": "f", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ('{"name": "f", "arguments": {"a": 1}', {"a": 1}),
        ('{"type": "function", "name": "f", "parameters": {"a": 1}, "id": "7"}', {"a": 1}),
    ],
)
def test_the_ways_that_models_stray(body, expected):
    message = read(plan_for("hermes"), list(f"Let me see.\n<tool_call>{body}</tool_call>"))
    assert (message.content, parsed(message)) == ("Let me see.", [("f", expected)])


def test_arguments_are_sent_as_they_arrive():
    reader = plan_for("hermes").reader()
    (first,) = reader.feed('<tool_call>{"name": "f", "arguments": {"a": "lo').tool_calls
    assert (first.name, first.arguments) == ("f", '{"a": "lo')
    assert reader.feed("ng").tool_calls[0].arguments == "ng"


@pytest.mark.parametrize("value", ["g()", "1+1", "x", "nan", "[" * 5000, "'\\U99999999'"])
def test_python_is_read_as_data_only(value):
    text = f"[f(a={value})]"
    assert read(plan_for("pythonic"), text) == (text, "", [], "stop")


def test_mistral_ids_fit_its_template_even_for_a_forced_call():
    plan = plan_for("mistral", tool_choice={"type": "function", "function": {"name": "g"}})
    (call,) = plan.reader().finish("[TOOL_CALLS]g[ARGS]{}").tool_calls
    assert call.name == "g" and len(call.id) == 9 and call.id.isalnum()
