"""What reads a model's output."""

import itertools
import json
import re

import pytest

from support import fuzzing
from support.call_formats import WRITERS
from support.replies import read, tool
from vllm.frontend.stops import StopScanner
from vllm.parsers import Parsers
from vllm.plugins.kinds import TOOL_PARSERS

SOUP = [
    *fuzzing.CHARACTERS,
    *["<think>", "</think>", "<tool_call>", "</tool_call>", "</tool", "[TOOL_CALLS]", "[ARGS]"],
    *["[CALL_ID]", "<|python_tag|>", "<|python_start|>", "<|python_end|>", "f", "f(", "x=", "null"],
    *['{"name": "f"', '"arguments": ', '"parameters": ', '"id": "1"', "\\ud800", "\\U99999999"],
    *["\\xZZ", "1e999", "²", "9" * 5000, "[" * 50, '"""'],
]
CALL = '{"name": "f", "arguments": {"a": [1, "b"]}}'
GOOD = {
    "hermes": f"a <tool_call>{CALL}</tool_call> b <tool_call>{CALL}</tool_call> c",
    "llama3_json": f"{CALL}; {CALL} a <|python_tag|>{CALL}",
    "mistral": f'a [TOOL_CALLS][{CALL}, {CALL}] b [TOOL_CALLS]f[CALL_ID]x[ARGS]{{"a": 1}} c',
    "pythonic": """[f(a=[1, 'b\\n'], c={"d": (None, -2.5)}), f()] a""",
}
_CALLS = [("f", {"a": "b\nc", "d": {"e": [1, "g"]}}), ("f", {})]
QUICK = [*GOOD, "qwen3_coder", "openai"]
GOOD = {name: f"{write(_CALLS)} a" for name, write in WRITERS.items()} | GOOD


def plan(name, choice="auto"):
    request = {"tools": [tool("f")], "tool_choice": choice}
    return Parsers(None, tool_parser=name, reasoning_parser="qwen3").plan(request, "")


def in_order(plan, pieces):
    """The content, with a mark where each call starts."""
    reader, marked = plan.reader(), []
    for delta in *map(reader.feed, pieces[:-1]), reader.finish(pieces[-1]):
        places = [0, *(call.content_offset for call in delta.tool_calls if call.id), None]
        marked.append("☎".join(delta.content[a:b] for a, b in itertools.pairwise(places)))
    return "".join(marked)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x not in QUICK)) for x in GOOD]
)
def test_any_text_reads_alike_however_it_is_cut(runs, name):
    plans = [*[plan(name)] * 4, plan(name, "required"), plan(name, tool("f"))]
    marks = SOUP + re.findall("<[^<]*", GOOD[name])
    for rng in runs(400):
        soup = fuzzing.text(rng, marks, 12)
        text = rng.choice([soup, *(fuzzing.damaged_text(rng, GOOD[name], marks) for _ in range(3))])
        chosen, pieces = rng.choice(plans), fuzzing.cut(rng, text)
        message = read(chosen, text)
        assert read(chosen, pieces) == message, text
        assert in_order(chosen, pieces) == in_order(chosen, [text]), text
        assert json.dumps(message, ensure_ascii=False).encode()


def test_each_built_in_parser_is_fuzzed():
    found = map(TOOL_PARSERS.load, TOOL_PARSERS.names())
    built_in = {parser for parser in found if parser.__module__.startswith("vllm_structured.")}
    assert built_in == set(map(TOOL_PARSERS.load, [*GOOD, "hf"]))  # That is Transformers' reader.


def test_a_python_value_reads_as_python_writes_it(runs):
    pythonic = plan("pythonic")
    for rng in runs(500):
        value = fuzzing.value(rng)
        text = f"[f(a={rng.choice([repr, ascii])(value)})]"
        [(_, arguments)] = read(pythonic, fuzzing.cut(rng, text)).calls
        assert json.loads(arguments) == {"a": value}, text


def test_stop_strings_against_a_search_of_all_the_text(runs):
    for rng in runs(2000):
        stops = [
            fuzzing.text(rng, "abé", 3) + rng.choice("abé") for _ in range(rng.randrange(1, 4))
        ]
        text, include = fuzzing.text(rng, "abé", 16), rng.random() < 0.5
        scanner, seen, shown, matches = StopScanner(stops, include), "", "", []
        for piece in fuzzing.cut(rng, text):
            seen, shown = seen + piece, shown + scanner.feed(piece, True)
            if matches := [(seen.index(stop), stop) for stop in stops if stop in seen]:
                break
        start, stop = min(matches, default=(len(text), None))
        expected = text[: start + len(stop or "") * include]
        assert (shown + scanner.held, scanner.match) == (expected, stop), (stops, text)
