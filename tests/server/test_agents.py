"""What coding agents send, through the official clients."""

import json

import anthropic
import pytest

from support.call_formats import WRITERS
from support.clients import MOVE, anthropic_client, openai_client
from support.scripted import scripted_server
from support.servers import CHAT, HELLO

PATCH = '*** Begin Patch\n+print("é\\n")\n*** End Patch'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin" /.*/'}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted"), context=2048) as server:
        yield server


def calling(server, name, **arguments):
    call = "<think>Hm.</think>" + WRITERS["qwen3_coder"]([(name, arguments)])
    server.script(("<|start|>tool", "Done."), ("", call))


def test_both_parsers_come_from_the_template(scripted):
    calling(scripted, "move", x=2)
    tools = [{"type": "function", "function": {"name": "move", "parameters": MOVE}}]
    message = scripted.chat(tools=tools, max_tokens=200)["choices"][0]["message"]
    assert message["reasoning"] == "Hm."
    assert message["tool_calls"][0]["function"] == {"name": "move", "arguments": '{"x": 2}'}


def test_a_custom_tool_and_its_history(scripted):
    calling(scripted, "patch", input=PATCH)
    tools = [{"type": "custom", "name": "patch", "format": GRAMMAR}, {"type": "web_search"}]
    with openai_client(scripted) as client:
        asked = {"model": "tiny", "tools": tools, "include": ["reasoning.encrypted_content"]}
        with client.responses.stream(input=HELLO, **asked) as stream:
            deltas = [x.delta for x in stream if x.type == "response.custom_tool_call_input.delta"]
            thought, call = stream.get_final_response().output
        assert (call.type, call.name, call.input, "".join(deltas)) == (
            "custom_tool_call",
            "patch",
            PATCH,
            PATCH,
        )
        carried = {
            "type": "reasoning",
            "summary": [],
            "encrypted_content": thought.encrypted_content,
        }
        result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Patched."}
        reply = client.responses.create(input=[*HELLO, carried, call.to_dict(), result], **asked)
    prompt = scripted.last_prompt()
    assert reply.output_text == "Done." and "web_search" not in prompt
    assert f"<think>Hm.</think><tool_call><function=patch><parameter=input>{PATCH}" in prompt
    assert scripted.log.count("The hosted tool web_search is left out") == 1

    tools = [{"type": "custom", "custom": {"name": "patch"}}]
    [call] = scripted.chat(tools=tools, max_tokens=200)["choices"][0]["message"]["tool_calls"]
    assert (call["type"], call["custom"]) == ("custom", {"name": "patch", "input": PATCH})
    history = [*HELLO, {"role": "assistant", "tool_calls": [call]}]
    assert scripted.post(CHAT, {"messages": [*history, *HELLO], "max_tokens": 1}).ok
    assert PATCH in scripted.last_prompt()


def test_a_namespace(scripted):
    calling(scripted, "board__move", x=1)
    inner = [{"type": "function", "name": "move", "parameters": MOVE}]
    tools = [{"type": "namespace", "name": "board", "description": "A game.", "tools": inner}]
    with openai_client(scripted) as client:
        _, call = client.responses.create(input=HELLO, tools=tools).output
        assert (call.namespace, call.name, json.loads(call.arguments)) == (
            "board",
            "move",
            {"x": 1},
        )
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Moved."}
        client.responses.create(input=[*HELLO, call, result], tools=tools)
    assert (
        "A game." in scripted.last_prompt() and "<function=board__move>" in scripted.last_prompt()
    )


def test_truncation_drops_the_oldest_turns_and_keeps_the_task(scripted):
    scripted.script(("", "Yes."))
    items = [{"role": "user", "content": "The task."}]
    for n in range(40):
        items.append({"type": "function_call", "call_id": f"c{n}", "name": "f", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{n}", "output": f"({n})" * 20})
    body = {"input": items, "instructions": "Be brief."}
    assert scripted.post("/v1/responses", body).status_code == 400
    assert scripted.json("/v1/responses", **body, truncation="auto")["status"] == "completed"
    prompt = scripted.last_prompt()
    assert prompt.startswith(
        "<|start|>system\nBe brief.<|end|><|start|>user\nThe task.<|end|><|start|>assistant"
    )
    assert "(39)" in prompt and "(0)" not in prompt
    assert prompt.count("<function=f>") == prompt.count("<|start|>tool")


def test_a_deferred_tool_is_defined_where_it_is_referred_to(scripted):
    scripted.script(("", WRITERS["qwen3_coder"]([("move", {"x": 2})])))
    tools = [{"name": "find", "input_schema": {"type": "object"}}]
    tools.append({"name": "move", "input_schema": MOVE, "defer_loading": True})
    found = {
        "type": "tool_result",
        "tool_use_id": "a",
        "content": [{"type": "tool_reference", "tool_name": "move"}],
    }
    search = {"type": "tool_use", "id": "a", "name": "find", "input": {}}
    history = [
        *HELLO,
        {"role": "assistant", "content": [search]},
        {"role": "user", "content": [found]},
    ]
    with anthropic_client(scripted) as client:
        [call] = client.messages.create(
            model="", max_tokens=99, tools=tools, messages=history
        ).content
        assert (call.name, call.input) == ("move", {"x": 2})
        before, _, after = scripted.last_prompt().partition("<|start|>tool")
        assert "move" not in before and '"enum": [1, 2]' in after
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            client.messages.create(model="", max_tokens=1, messages=HELLO * 400)


def test_the_billing_header_leaves_the_prefix_cache_alone(server):
    def usage(stamp):
        texts = f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};", "Be careful. " * 40
        system = [{"type": "text", "text": text} for text in texts]
        return client.messages.create(model="", max_tokens=1, system=system, messages=HELLO).usage

    with anthropic_client(server) as client:
        first, second = usage("a1"), usage("b2")
    assert second.input_tokens <= 16 < first.input_tokens - 300
    assert (
        second.cache_read_input_tokens
        == first.input_tokens + first.cache_read_input_tokens - second.input_tokens
    )
