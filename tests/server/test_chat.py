import json

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.oracle import oracle
from support.replies import tool
from support.servers import CHAT, HELLO, essence, join

POINT = {"type": "object", "properties": {"x": {"enum": [1, 2]}}, "required": ["x"]}
MOVE = {
    "type": "object",
    "properties": {"to": {"$ref": "#/$defs/Place"}},
    "required": ["to"],
    "$defs": {"Place": POINT},
}
SAY = MOVE | {"$defs": {"Place": {"enum": ["東京", "café"]}}}
TOOLS = [tool("move", MOVE), tool("say", SAY)]


def both(server, **body):
    """The whole reply's choice, once a stream is seen to add up to the same."""
    body = {"messages": HELLO, "temperature": 0, "max_tokens": 300, **body}
    whole = server.json(CHAT, **body)["choices"]
    assert essence(join(server.stream(CHAT, **body))) == essence(whole)
    return whole[0]


def prompt_ids(server, messages, **body):
    return server.chat(messages, max_tokens=1, return_token_ids=True, **body)["prompt_token_ids"]


def test_a_chat_matches_transformers(server, model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    reply = server.chat(return_token_ids=True, logprobs=True, top_logprobs=3, ignore_eos=True)
    [choice], tokens = reply["choices"], oracle(model).greedy(ids, 8)
    assert (reply["prompt_token_ids"], choice["token_ids"]) == (ids, tokens)
    assert reply["id"].startswith("chatcmpl-") and reply["object"] == "chat.completion"
    assert server.json("/tokenize", messages=HELLO)["tokens"] == ids
    rows = oracle(model).logprobs(ids + tokens)[len(ids) - 1 : -1]
    for row, entry in zip(rows, choice["logprobs"]["content"], strict=True):
        scores = [entry["logprob"], *(other["logprob"] for other in entry["top_logprobs"])]
        assert scores == pytest.approx([row.max().item(), *row.topk(3).values.tolist()], abs=2e-4)
        assert bytes(entry["bytes"]).decode(errors="replace") == entry["token"]


def test_a_stream_opens_each_choice_with_its_role(server):
    body = {"messages": HELLO, "n": 2, "temperature": 1, "seed": 0, "max_completion_tokens": 4}
    chunks = server.stream(CHAT, **body, max_tokens=99, ignore_eos=True, return_token_ids=True)
    opening = {"role": "assistant", "content": ""}
    assert [chunk["choices"][0]["delta"] for chunk in chunks[:2]] == [opening] * 2
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {
        (chunks[0]["id"], "chat.completion.chunk")
    }
    assert [(len(c["token_ids"]), c["finish_reason"]) for c in join(chunks)] == [(4, "length")] * 2


@pytest.mark.parametrize("role", ["system", "user", "tool"])
def test_content_as_parts(server, role):
    def ids(content):
        return prompt_ids(server, [{"role": role, "content": content}])

    one, two = ({"type": "text", "text": text} for text in ("the fox", "a dog"))
    assert ids([one]) == ids("the fox")
    assert ids([one, two]) == ids("the fox\na dog")


@pytest.mark.parametrize(
    ("arguments", "shown"), [("null", "f()"), ("", "f()"), ('{"a": "b"}', 'f(a="b";)')]
)
def test_calls_in_the_history(server, arguments, shown):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    ids = prompt_ids(server, [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}])
    assert shown in server.json("/detokenize", tokens=ids)["prompt"]


def test_continuing_and_echoing_the_last_message(server):
    messages = [*HELLO, {"role": "assistant", "content": "the quick"}]
    body = {"continue_final_message": True, "add_generation_prompt": False}
    choice = both(server, messages=messages, echo=True, guided_choice=[" fox"], **body)
    assert choice["message"]["content"] == "the quick fox"
    ids = prompt_ids(server, messages, **body)
    assert server.json("/detokenize", tokens=ids)["prompt"].endswith("the quick")


def test_prompt_logprobs_are_at_the_top(server):
    body = {"messages": HELLO, "prompt_logprobs": 0, "max_tokens": 2}
    reply = server.chat(**body)
    assert len(reply["prompt_logprobs"]) == reply["usage"]["prompt_tokens"]
    streamed = [x for chunk in server.stream(CHAT, **body) if (x := chunk.get("prompt_logprobs"))]
    assert streamed == [reply["prompt_logprobs"]]


@pytest.mark.parametrize(
    "spelling",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SAY}}},
        {"structured_outputs": {"json": SAY}},
        {"guided_json": json.dumps(SAY)},
    ],
)
def test_each_spelling_of_a_schema(server, spelling):
    spaces = server.json("/tokenize", prompt=" \n", add_special_tokens=False)["tokens"]
    (backslash,) = server.json("/tokenize", prompt="\\", add_special_tokens=False)["tokens"]
    bias = dict.fromkeys(spaces, 50) | {backslash: -100}  # Escapes are allowed, but never forced.
    choice = both(server, logit_bias=bias, **spelling)
    content = choice["message"]["content"]
    jsonschema.validate(json.loads(content), SAY)
    assert choice["finish_reason"] == "stop" and "\\u" not in content


@pytest.mark.parametrize(
    "spelling",
    [
        {"guided_regex": "ab{2}"},
        {"guided_grammar": 'root ::= "a" "bb"'},
        {"structured_outputs": {"choice": ["abb"]}},
    ],
)
def test_other_constraints(server, spelling):
    assert both(server, **spelling)["message"]["content"] == "abb"


@pytest.mark.parametrize("choice", ["required", tool("move"), tool("say")])
def test_forced_calls_fit_their_schemas(server, choice):
    reply = both(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False)
    [call] = reply["message"]["tool_calls"]
    name = call["function"]["name"]
    assert choice in ("required", tool(name)) and call["id"] and call["type"] == "function"
    jsonschema.validate(json.loads(call["function"]["arguments"]), {"move": MOVE, "say": SAY}[name])
    assert (reply["finish_reason"], reply["message"]["content"]) == ("tool_calls", None)


def test_only_a_finished_call_reports_tool_calls(server):
    body = {"tools": [tool("f", POINT)], "tool_choice": "required", "parallel_tool_calls": False}
    length = server.chat(max_tokens=300, **body)["usage"]["completion_tokens"]
    reasons = [both(server, max_tokens=n, **body)["finish_reason"] for n in range(1, length + 2)]
    assert reasons == ["length"] * (length - 1) + ["tool_calls"] * 2


@pytest.mark.parametrize("arguments", [{"n": 12}, {"a": {"b": [1, "}"]}}, {}])
def test_calls_in_the_models_own_format(server, arguments):
    call = f"<tool_call>\n{json.dumps({'name': 'move', 'arguments': arguments})}\n</tool_call>"
    body = {"tools": TOOLS, "guided_choice": [f"Sure.\n{call}\n{call}"], "stop": "unrelated"}
    choice = both(server, **body)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Sure.", "tool_calls")
    calls = choice["message"]["tool_calls"]
    assert [json.loads(each["function"]["arguments"]) for each in calls] == [arguments] * 2
    assert len(both(server, **body, parallel_tool_calls=False)["message"]["tool_calls"]) == 1
    assert both(server, **body, tool_choice="none")["message"]["content"].endswith(call)


def test_reasoning_has_both_names(guarded):
    server = guarded
    body = {"chat_template_kwargs": {"mood": "<think>"}, "max_tokens": 3}
    [fox] = server.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    message = both(server, logit_bias={fox: 100}, **body)["message"]
    assert message["reasoning"] == message["reasoning_content"] == "xxx"
    assert message["content"] is None
    assert both(server, include_reasoning=False, **body)["message"]["reasoning"] is None
