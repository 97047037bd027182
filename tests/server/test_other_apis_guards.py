"""/v1/responses and /v1/messages keep the server's guards."""

import json
import random

import anthropic
import openai
import pytest

from support.clients import MOVE, anthropic_client, openai_client
from support.fuzzing import damaged_value
from support.servers import HELLO, strict_json, wait_for

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
BASES = {
    RESPONSES: {"input": "hello", "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
}
LENGTHS = {RESPONSES: "max_output_tokens", MESSAGES: "max_tokens"}
BROKEN = {"type": "json_schema", "schema": {"$ref": "#/$defs/nothing"}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


SHARED = [
    ({"temperature": float("nan")}, "temperature"),
    ({"seed": 2**64}, "seed"),
    ({"logit_bias": {"384": 1}}, "logit_bias"),
    ({"tools": [{"type": "computer"}]}, "tools[0].type"),
    ({"tools": [{"type": None, "name": 3}]}, "tools[0]"),
    ({"tool_choice": {"type": "other"}}, "tool_choice.type"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
]
CASES = {
    RESPONSES: [
        ({"input": []}, "input must be"),
        ({"input": "\ud800"}, "input must be valid Unicode"),
        ({"metadata": {"a": "\ud800"}}, "metadata must be valid Unicode"),
        ({"input": [*HELLO, {"type": "item_reference"}]}, "input[1].type"),
        ({"input": user({"type": "input_file"})}, "input[0].content[0].type"),
        ({"input": user({"type": "input_image", "image_url": "data:,"})}, "A part of input"),
        ({"input": "a " * 2**20}, "maximum context length"),
        ({"max_output_tokens": 0}, "max_output_tokens"),
        ({"top_logprobs": 385}, "top_logprobs"),
        ({"text": {"format": BROKEN}}, "text.format"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"background": True}, "background"),
        ({"truncation": "middle"}, "truncation"),
    ],
    MESSAGES: [
        ({"messages": []}, "messages must be"),
        ({"system": "\ud800"}, "system must be valid Unicode"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": user({"type": "tool_result"})}, "messages[0].content[0].tool_use_id"),
        ({"messages": user({"type": "document", "source": {"type": "url"}})}, "source.type"),
        ({"system": "a " * 2**20}, "maximum context length"),
        ({"max_tokens": None}, "max_tokens"),
        ({"stop_sequences": ["a"] * 10_000}, "stop_sequences"),
        ({"output_config": {"format": BROKEN}}, "output_config"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
    ],
}

_TEXT = {"type": "text", "text": "a"}
FULL = {  # Bodies with each kind of part, for the fuzzer to damage.
    RESPONSES: {
        "instructions": "a",
        "input": [
            *user({"type": "input_text", "text": "a"}),
            {"type": "reasoning", "summary": [_TEXT], "content": [_TEXT]},
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "a"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": [_TEXT]},
        ],
        "tools": [{"type": "function", "name": "f", "description": "a", "parameters": MOVE}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": MOVE}},
        "reasoning": {"effort": "low"},
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": [_TEXT],
        "messages": [
            *user(_TEXT, {"type": "document", "source": {"type": "text", "data": "a"}}),
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "a"}]},
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}],
            },
            *user({"type": "tool_result", "tool_use_id": "1", "content": [_TEXT]}),
        ],
        "tools": [{"name": "f", "description": "a", "input_schema": MOVE}],
        "tool_choice": {"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": MOVE}},
        "thinking": {"type": "adaptive"},
    },
}


def refusal(response, status=400):
    assert response.status_code == status, response.text[:500]
    assert len(response.content) < 4000 and ".py" not in response.text
    return strict_json(response.content)["error"]["message"]


@pytest.mark.parametrize("path", BASES)
def test_bad_fields_are_refused_by_name(server, path, subtests):
    for fields, phrase in SHARED + CASES[path]:
        with subtests.test(phrase):
            assert phrase in refusal(server.post(path, BASES[path] | fields | {"stream": True}))


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        (RESPONSES, {"max_output_tokens": 2**20}, "max_output_tokens"),
        (RESPONSES, {"text": {"verbosity": "low"}}, "text.verbosity"),
        (RESPONSES, {"input": [{"role": "system", "content": []}]}, "input"),
        (
            RESPONSES,
            {"tool_choice": {"type": "allowed_tools", "mode": "none", "tools": []}},
            "tool_choice.mode",
        ),
        (MESSAGES, {"stop": ["a"] * 10_000}, "stop"),
        (MESSAGES, {"stop_sequences": ["a"] * 10_000}, "stop_sequences"),
        (MESSAGES, {"output_format": BROKEN}, "output_format"),
        (MESSAGES, {"output_config": {"format": BROKEN}}, "output_config.format"),
    ],
)
def test_an_error_starts_with_the_field_as_it_was_sent(server, path, fields, name):
    assert refusal(server.post(path, BASES[path] | fields)).split()[0] == name


@pytest.mark.parametrize("path", BASES)
def test_a_part_is_named_by_its_place_in_the_request(server, path):
    """The system message and a tool's result each shift its place in the conversation."""
    if path == RESPONSES:
        image = {"type": "input_image", "image_url": "data:,"}
        body, place = {"instructions": "a", "input": HELLO + user(image)}, "input[1].content[0]"
    else:
        image = {"type": "image", "source": {"type": "url", "url": "data:,"}}
        result = {"type": "tool_result", "tool_use_id": "1"}
        body, place = {"system": "a", "messages": user(result, image)}, "messages[0].content[1]"
    assert f"{place}.type" in refusal(server.post(path, BASES[path] | body))


@pytest.mark.parametrize("path", BASES)
def test_no_damage_to_a_body_is_a_server_error(server, path):
    rng, statuses, log = random.Random(0), set(), len(server.log)
    for _ in range(300):
        body = damaged_value(rng, BASES[path] | FULL[path])
        response = server.post(path, body | {LENGTHS[path]: 1})
        assert response.status_code in (200, 400) and strict_json(response.content), body
        statuses.add(response.status_code)
    assert statuses == {200, 400} and "Traceback" not in server.log[log:]


@pytest.mark.parametrize("path", [*BASES, f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"])
def test_the_limits_on_a_body(server, guarded, path):
    assert "--max-body-bytes" in refusal(guarded.post(path, b" " * 200_001), 413)
    assert "--max-json-depth" in refusal(server.post(path, b"[" * 129))
    assert "not valid JSON" in refusal(server.post(path, b"{"))
    assert "JSON object" in refusal(server.post(path, {}, {"Content-Type": "text/plain"}))
    long = {"input": "a" * 2**23, "messages": HELLO, "system": "a" * 2**23, "max_tokens": 1}
    limit = "--max-prompt-chars" if path.endswith("tokens") else "maximum context length"
    assert limit in refusal(server.post(path, long))


@pytest.mark.parametrize("path", BASES)
def test_a_full_queue_and_a_disconnect(guarded, path):
    endless = BASES[path] | {LENGTHS[path]: 130_000, "ignore_eos": True, "stream": True}
    wait_for(guarded.is_idle)
    with guarded.open_stream(n=7), guarded.post(path, endless, stream=True) as waiting:
        lines = waiting.iter_lines(chunk_size=None)
        assert b": keep-alive" in lines
        full = guarded.post(path, endless)
        assert "--max-num-queued-reqs" in refusal(full, 503) and full.headers["retry-after"]
    wait_for(guarded.is_idle)


def test_a_stream_that_fails_part_way_raises_in_the_client(server):
    """The grammar's second token is not among those allowed."""
    first = server.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    extra = {"structured_outputs": {"regex": "x7"}, "allowed_token_ids": first}
    with openai_client(server) as client, pytest.raises(openai.APIError, match="to the end"):
        list(client.responses.create(input="a", stream=True, extra_body=extra))
    asked = {"model": "", "messages": HELLO, "max_tokens": 9, "stream": True, "extra_body": extra}
    with anthropic_client(server) as client, pytest.raises(anthropic.APIError, match="to the end"):
        list(client.messages.create(**asked))
    body = server.post(RESPONSES, {"input": "a", "stream": True, **extra}).text
    assert json.loads(body.rpartition("data: ")[2])["response"]["status"] == "failed"
