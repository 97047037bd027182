"""Plans carried out by an engine: a random model, held to a schema or to a script."""

import json
import random

import jsonschema
import pytest

from support.checkpoints import EOS
from support.engines import complete, encode, greedy, scripted, start, stream
from support.replies import read, tool
from vllm.parsers import Parsers


def with_definition(inner):
    """Parameters that refer to a definition of their own, always of the same name."""
    place = {"type": "object", "properties": inner, "required": list(inner)}
    members = {"place": {"$ref": "#/$defs/Place"}}
    return {"properties": members, "required": ["place"], "$defs": {"Place": place}}


PARAMETERS = {
    "weather": with_definition({"city": {"enum": ["Oslo", "東京"]}}),
    "time": with_definition({"zone": {"type": "integer", "minimum": 0, "maximum": 12}}),
    "ping": None,
}
TOOLS = [tool(name, parameters) for name, parameters in PARAMETERS.items()]


@pytest.fixture(scope="module")
def llm():
    with start(structured_outputs_config={"disable_any_whitespace": True}) as llm:
        yield llm


def plan_for(llm, **body):
    return Parsers(llm.get_tokenizer(), tool_parser="hermes").plan({"tools": TOOLS, **body}, "a")


def reply(llm, plan, params):
    """The whole reply, which a stream must join to however its tokens are grouped."""
    params.structured_outputs = plan.structured_outputs
    whole, deltas = complete(llm, "a", params), stream(llm, "a", params)
    message = read(plan, whole.text, whole.finish_reason)
    for size in 1, 2, 5:
        groups = [deltas[at : at + size] for at in range(0, len(deltas), size)]
        pieces = ["".join(delta.text for delta in group) for group in groups]
        assert read(plan, pieces, deltas[-1].finish_reason) == message
    return message


def test_a_required_call_fits_the_chosen_tools_own_definitions(llm):
    plan, called = plan_for(llm, tool_choice="required", parallel_tool_calls=False), set()
    for seed in range(8):
        message = reply(llm, plan, greedy(199, temperature=9, seed=seed, ignore_eos=False))
        ((name, arguments),) = message.calls
        jsonschema.validate(json.loads(arguments), PARAMETERS[name] or {"const": {}})
        assert (message.content, message.finish_reason) == ("", "tool_calls")
        called.add(name)
    assert called == set(PARAMETERS)


def test_a_named_call_and_the_same_schema_as_a_response_format(llm):
    params = greedy(99, ignore_eos=False)
    ((name, arguments),) = reply(llm, plan_for(llm, tool_choice=tool("time")), params).calls
    jsonschema.validate(json.loads(arguments), PARAMETERS[name])
    form = {
        "type": "json_schema",
        "json_schema": {"schema": PARAMETERS["time"] | {"type": "object"}},
    }
    answer = reply(llm, plan_for(llm, tools=None, response_format=form), params).content
    jsonschema.validate(json.loads(answer), PARAMETERS[name])


def test_only_a_forced_call_that_ended_reports_tool_calls(llm):
    plan = plan_for(llm, tools=TOOLS[2:], tool_choice="required", parallel_tool_calls=False)
    params = greedy(99, ignore_eos=False, structured_outputs=plan.structured_outputs)
    length = len(complete(llm, "a", params).token_ids)
    for max_tokens in range(1, length + 2):
        message = reply(llm, plan, greedy(max_tokens, ignore_eos=False))
        assert message.finish_reason == ("length" if max_tokens < length else "tool_calls")
        assert message.content == ""


@pytest.mark.parametrize(
    "call",
    [("time", {"place": {"zone": 12}}), ("weather", {"place": {"city": "東京"}}), ("ping", {})],
)
@pytest.mark.parametrize("stop", [None, "<|unrelated|>"])
def test_a_call_in_the_models_own_format(llm, call, stop):
    body = json.dumps({"name": call[0], "arguments": call[1]}, ensure_ascii=False)
    tokens = [*encode(llm, f"<tool_call>\n{body}\n</tool_call>"), EOS]
    content, _, ((name, text),), reason = reply(llm, plan_for(llm), scripted(tokens, stop=stop))
    assert (content, name, json.loads(text), reason) == ("", *call, "tool_calls")


def test_reasoning_and_then_a_forced_call():
    thought = "".join(random.Random(0).choices("<>/think {}", k=30))
    with start(reasoning_parser="qwen3") as llm:
        parsers = Parsers(llm.get_tokenizer(), reasoning_parser="qwen3")
        plan = parsers.plan({"tools": TOOLS, "tool_choice": tool("ping")}, "a")
        tokens = [*encode(llm, f"<think>{thought}</think>\n\n{{}}"), EOS]
        assert reply(llm, plan, scripted(tokens)) == ("", thought, [("ping", "{}")], "tool_calls")


STRICT = [{"function": {**TOOLS[0]["function"], "strict": True}}, *TOOLS[1:]]


def hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def test_text_and_valid_calls_are_left_as_they_are(llm):
    calls = [("weather", {"place": {"city": "Oslo"}}), ("time", {"place": {"zone": 1}})]
    text = "Well, <tool {." + "\n".join(hermes(*call) for call in calls) + " Done."
    params = scripted([*encode(llm, text), EOS], max_tokens=999)
    message = reply(llm, plan_for(llm, tools=STRICT), params)
    assert [(name, json.loads(arguments)) for name, arguments in message.calls] == calls
    assert message == read(plan_for(llm), text) and message.finish_reason == "tool_calls"
    params = scripted(encode(llm, text), stop="{.")
    assert reply(llm, plan_for(llm, tools=STRICT), params).finish_reason == "stop"


@pytest.mark.parametrize("tools", [TOOLS, STRICT])
def test_the_models_own_call_is_held_to_its_schema(llm, tools):
    text = hermes("weather", {"place": {"city": "Rome"}})
    params = scripted(encode(llm, text), max_tokens=len(text) + 20, ignore_eos=True)
    name, arguments = reply(llm, plan_for(llm, tools=tools), params).calls[0]
    jsonschema.validate(json.loads(arguments), PARAMETERS[name])


def test_a_strict_call_that_a_stop_string_cuts_short_does_not_end_with_stop(llm):
    params = scripted(encode(llm, hermes("weather", {"place": {"city": "Oslo"}})), stop="city")
    assert reply(llm, plan_for(llm, tools=STRICT), params).finish_reason == "length"
