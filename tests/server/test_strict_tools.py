"""Where no grammar holds a strict tool's calls, one that breaks the schema ends with an error."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import openai
import pytest

from support.clients import anthropic_client, openai_client
from support.servers import CHAT, HELLO, ON_CPU, Server

X = {"type": "integer", "maximum": 3}
MOVE = {"type": "object", "properties": {"x": X}, "required": ["x"]}
BROKEN = "in a call to 'move', the answer's /x breaks the schema's 'maximum'"
LLAMA = ["--tool-call-parser", "llama3_json"]


@pytest.fixture(scope="module")
def llama(model):
    with Server(model, *LLAMA, "--max-grammar-compile-seconds", 2) as server:
        yield server.ready()


def functions(schema=MOVE):
    return [
        {"name": "move", "parameters": schema, "strict": True},
        {"name": "lax", "parameters": MOVE, "strict": False},
    ]


def tools(schema=MOVE):
    return [{"type": "function", "function": each} for each in functions(schema)]


def call(x, name="move"):
    return f'{{"name": "{name}", "parameters": {{"x": {x}}}}}'


def saying(text):
    return {"structured_outputs": {"choice": [text]}, "temperature": 0}


# Each yields what its client is told is done: calls where the API marks their ends, then the reply.
def chat(server, stream, extra, schema=MOVE):
    reply = openai_client(server).chat.completions.create(
        model="",
        messages=HELLO,
        tools=tools(schema),
        max_tokens=400,
        stream=stream,
        extra_body=extra,
    )
    for chunk in reply if stream else [reply]:
        yield from (choice.finish_reason for choice in chunk.choices if choice.finish_reason)


def responses(server, stream, extra, schema=MOVE):
    listed = [{"type": "function", **each} for each in functions(schema)]
    reply = openai_client(server).responses.create(
        model="", input="hi", tools=listed, max_output_tokens=400, stream=stream, extra_body=extra
    )
    if not stream:
        yield reply.status
    for event in reply if stream else ():
        if event.type == "response.failed":
            raise openai.OpenAIError(event.response.error.message)
        if event.type == "error":
            raise openai.OpenAIError(event.message)
        if event.type == "response.output_item.done":
            yield "call"
        if event.type == "response.completed":
            yield event.response.status


def messages(server, stream, extra, schema=MOVE):
    listed = [{"input_schema": each.pop("parameters"), **each} for each in functions(schema)]
    reply = anthropic_client(server).messages.create(
        model="", messages=HELLO, tools=listed, max_tokens=400, stream=stream, extra_body=extra
    )
    if not stream:
        yield reply.stop_reason
    for event in reply if stream else ():
        if event.type == "content_block_stop":
            yield "call"
        if event.type == "message_delta":
            yield event.delta.stop_reason


ENDINGS = {chat: "tool_calls", responses: "completed", messages: "tool_use"}
ERRORS = openai.OpenAIError, anthropic.APIError


def failure(done):
    """The message of an error that comes before anything is reported as done."""
    with pytest.raises(ERRORS) as caught:
        next(done)
    body = getattr(caught.value, "body", None)
    return body.get("error", body)["message"] if body else str(caught.value)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ENDINGS)
def test_only_an_invalid_call_to_a_strict_tool_fails(llama, server, api, stream):
    for each, form in (llama, "{}; {}"), (server, "<tool_call>{}</tool_call><tool_call>{}"):
        *_, ending = api(each, stream, saying(form.format(call(3), call(4, "lax"))))
        assert ending == ENDINGS[api]
        assert BROKEN in failure(api(each, stream, saying(form.format(call(4), call(3)))))


@pytest.mark.parametrize("stream", [False, True])
def test_with_a_response_format(llama, server, stream):
    def constant(text):
        schema = {"name": "n", "schema": {"const": json.loads(text)}}
        return {"response_format": {"type": "json_schema", "json_schema": schema}}

    assert list(chat(llama, stream, constant(call(3)))) == ["tool_calls"]
    assert "pattern" in failure(chat(server, stream, constant("1"), {"pattern": "("}))


def test_with_no_constraint(llama):
    """The model repeats the one token that is allowed."""
    [token] = llama.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    [choice] = llama.chat(tools=tools(), allowed_token_ids=[token])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("x" * 8, "length")
    assert "pattern" in failure(chat(llama, False, {}, {"pattern": "("}))


@pytest.mark.parametrize("stream", [False, True])
def test_a_later_call_of_any_choice_is_checked(llama, stream):
    extra = saying(f"{call(4, 'lax')}; {call(3)}; {call(4)}") | {"n": 2, "temperature": 1}
    assert BROKEN in failure(chat(llama, stream, extra))
    assert list(chat(llama, stream, extra | {"parallel_tool_calls": False})) == ["tool_calls"] * 2


@pytest.mark.parametrize("text", [call("NaN"), call("1,"), call(1)[:-2]])
def test_arguments_that_are_not_json(llama, text):
    assert "'move', the answer is not JSON" in failure(chat(llama, False, saying(text), {"a": 1}))


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_max_tokens_cuts_off_ends_with_length(llama, stream):
    assert list(chat(llama, stream, saying(call("4" * 2000)))) == ["length"]


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ({"properties": {"x": {"minimum": "1"}}}, "'move', its minimum is not valid"),
        ({"properties": {"x": {"$ref": "other.json"}}}, "no other document is fetched"),
        (json.loads('{"not":' * 70 + "{}" + "}" * 70), "--max-schema-depth"),
    ],
)
def test_an_unusable_schema_is_refused_before_a_stream_starts(llama, schema, problem):
    response = llama.post(CHAT, {"messages": HELLO, "tools": tools(schema), "stream": True})
    assert response.status_code == 400 and problem in response.json()["error"]["message"]


def test_a_costly_schema_fails_alone(llama):
    """Each definition doubles the work."""
    doubling = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}] * 2} for i in range(60)}
    costly = {"properties": {"x": {"$ref": "#/$defs/d0"}}, "$defs": doubling | {"d60": X}}
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(failure, chat(llama, False, saying(call(3)), costly))
        while not slow.done():
            assert list(chat(llama, False, saying(call(3)))) == ["tool_calls"]
    assert "--max-grammar-compile-seconds" in slow.result()


def test_run_batch(vllm, model, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    bodies = [{"messages": HELLO, "tools": tools(), **saying(call(x))} for x in (4, 3)]
    lines = [{"custom_id": "a", "method": "POST", "url": CHAT, "body": body} for body in bodies]
    source.write_text("\n".join(map(json.dumps, lines)))
    assert vllm("run-batch", "-i", source, "-o", target, "--model", model, *LLAMA, *ON_CPU)[0] == 0
    bad, good = map(json.loads, target.read_text().splitlines())
    assert bad["response"]["status_code"] == 400 and BROKEN in bad["error"]["message"]
    assert good["response"]["body"]["choices"][0]["finish_reason"] == "tool_calls"
