"""Each field that a client can send changes the answer, is refused, or is known to be harmless."""

import json
from fnmatch import fnmatchcase
from functools import cache, partial

import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints

from support.client_types import Walk
from support.clients import MOVE, anthropic_client, openai_client
from support.replies import tool, with_think_tokens
from support.servers import CHAT, COMPLETIONS, HELLO, Server, essence, join

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# It shows all that real templates do, and its model always reasons unless there is a `switch`.
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {{ tool.function.description }} "
    "{{ tool.function.parameters }}{% endfor %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}"
    "<{{ m.role }}>{{ m.name }}{{ m.tool_call_id }}{{ m.reasoning }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.id }}{{ call.function | tojson }}{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{{ reasoning_effort }}"
    "{% if switch %}({{ enable_thinking }}){% elif always %}<think>{{ '\\n' }}"
    "{% endif %}{% endif %}"
)
SCHEMA = {"type": "object"}
AT_ONCE = {"logit_bias": {372: -100}}  # That is <think>, which a constraint lets come first.
SHARED = {**AT_ONCE, "seed": 1, "ignore_eos": True, "chat_template_kwargs": {"switch": True}}
APIS = {
    CHAT: (
        chat_params.CompletionCreateParamsNonStreaming,
        {"messages": HELLO, "max_tokens": 6},
    ),
    COMPLETIONS: (
        completion_create_params.CompletionCreateParamsNonStreaming,
        {"prompt": "hello", "max_tokens": 6},
    ),
    RESPONSES: (
        response_create_params.ResponseCreateParamsNonStreaming,
        {
            "input": "hello",
            "max_output_tokens": 6,
            "tools": [{"type": "function", "name": "sample"}],
        },
    ),
    f"{RESPONSES}/input_tokens": (input_token_count_params.InputTokenCountParams, {"input": "a"}),
    MESSAGES: (
        message_create_params.MessageCreateParamsNonStreaming,
        {"messages": HELLO, "max_tokens": 6, "tools": [{"name": "sample", "input_schema": SCHEMA}]},
    ),
    f"{MESSAGES}/count_tokens": (
        message_count_tokens_params.MessageCountTokensParams,
        {"messages": HELLO},
    ),
}
EXCUSED = {
    "Refused in a test below": "prompt_cache_options reasoning.experimental",
    "For billing, storage and routing": "user metadata store service_tier safety_identifier speed "
    "access_programs storage_routing inference_geo diagnostics user_profile_id workspace_id",
    "Speed alone: every prefix is cached, and arguments always stream": "*cache_control "
    "*prompt_cache_breakpoint prompt_cache_key prompt_cache_retention prompt_cache_options.mode "
    "*_options.ttl *.comparison_response_id prediction *.eager_input_streaming *.defer_loading",
    "For streams, or for what is refused": "stream stream_options background_options "
    "max_tool_calls image",
    "An earlier reply's bookkeeping": "input*.id input*.status input*.phase *.annotations "
    "input*.logprobs *:text.citations *.caller *.namespace *.toolset_name *.async "
    "input:shell_call.environment input:shell_call_output.max_output_length",
    "Only its maker can read it": "*.encrypted_content *.signature *:redacted_thinking.data",
    "A schema is always enforced, and is no part of the prompt": "*json_schema.name "
    "*json_schema.description *json_schema.strict",
    "Reasoning comes whole": "reasoning.summary reasoning.generate_summary",
    "These requests can't show it, and other tests do": "stop stop_sequences *_penalty "
    "parallel_tool_calls *.disable_parallel_tool_use thinking*.display *.budget_tokens *.strict "
    "*.format:json_schema.schema *_code *_error.code truncation tools.name tools:*_2025*.name",
    "Of a hosted tool, which is left out": "*tools:file_search.* *tools:mcp.* "
    "*tools:code_interpreter.* *tools:image_generation.* *:container_auto.* *.container_id "
    "*tools:tool_search.description *tools:tool_search.parameters *.execution *tools.type "
    "*tools.external_web_access *tools.filters *tools.image_settings *tools.search_* "
    "*tools.user_location tools.allowed_callers *.approval_request_id",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = with_think_tokens(tmp_path_factory.mktemp("thinker"), max_position_embeddings=16384)
    flags = "--chat-template", TEMPLATE, "--tool-call-parser", "hermes"
    with Server(model, *flags, "--reasoning-parser", "qwen3") as server:
        yield server.ready()


@pytest.mark.parametrize("path", APIS)
def test_no_field_of_a_clients_is_passed_over(server, path):
    @cache
    def answer_to(body):
        response = server.post(path, body.encode())
        assert response.status_code in (200, 400, 404), (body, response.text)
        if response.status_code != 200:
            return None
        reply = response.json()
        usage = reply.get("usage", reply)
        said = reply.get("choices") or reply.get("content") or reply.get("output")
        return usage, [{**essence(x), "id": None, "call_id": None} for x in said or ()]

    def answer(body):
        return answer_to(json.dumps(SHARED | body))

    kind, body = APIS[path]
    patterns = " ".join(EXCUSED.values()).split()
    if counted := APIS.get(path.rpartition("/")[0]):  # One reader serves both routes.
        patterns += get_type_hints(counted[0])
    walk = Walk(answer, lambda name: any(fnmatchcase(name, each) for each in patterns))
    assert answer(body) is not None
    walk.through(kind, body)
    assert not walk.unnoticed, (
        f"Make each work, or refuse it, or say in EXCUSED why it can't matter: {walk.unnoticed}"
    )
    assert counted or len(walk.noticed) > 10


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, RESPONSES, MESSAGES])
def test_upstreams_fields_that_arent_built_are_refused(server, path):
    fields = {"watermarking": True, "kv_transfer_params": {"a": 1}, "ec_transfer_params": {"a": 1}}
    if path != COMPLETIONS:
        fields["media_io_kwargs"] = {"image": {"rgba_background_color": [0, 0, 0]}}
    if path in (CHAT, COMPLETIONS):
        fields |= {"prompt_logprob_start": 1, "trace_decode_token_ids": [5]}
    for name, value in fields.items():
        response = server.post(path, APIS[path][1] | {name: value})
        assert response.status_code == 400 and f"{name} is not supported" in response.text


def test_responses_options_that_arent_built_are_refused(server):
    for name, body in {
        "prompt_cache_options.prewarm": {"prompt_cache_options": {"prewarm": True}},
        "reasoning.experimental": {"reasoning": {"experimental": {"persistent": {}}}},
        "reasoning.context": {"reasoning": {"context": "all_turns"}},
        "text.verbosity": {"text": {"verbosity": "low"}},
    }.items():
        assert server.post(RESPONSES, {"input": "a", **body}).json()["error"]["param"] == name


def prompt(server, **body):
    return server.chat(max_tokens=1, return_prompt_text=True, **body)["prompt_text"]


def count(server, text):
    return server.json("/tokenize", prompt=text, add_special_tokens=False)["count"]


def test_reasoning_effort_turns_reasoning_on_and_off(server):
    def ending(effort, **variables):
        text = prompt(server, reasoning_effort=effort, chat_template_kwargs=variables)
        return text.removeprefix("<user>hello<assistant>")

    assert ending("none", switch=True) == "(False)"
    assert ending("low", switch=True) == "low(True)"
    assert ending("none", switch=True, enable_thinking=True) == "(True)"
    assert ending("low", always=True) == "low<think>\n"
    assert ending("none", always=True) == "<think>\n\n</think>\n\n"
    closed = count(server, "<user>hello<assistant><think>\n\n</think>\n\n")
    for path, body in (
        (f"{RESPONSES}/input_tokens", {"input": "hello", "reasoning": {"effort": "none"}}),
        (f"{MESSAGES}/count_tokens", {"messages": HELLO, "thinking": {"type": "disabled"}}),
    ):
        reply = server.json(path, **body, chat_template_kwargs={"always": True})
        assert reply["input_tokens"] == closed


def test_a_budget_ends_thinking(server):
    [x] = server.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    body = {"messages": HELLO, "max_tokens": 6, "logit_bias": {x: 100}}
    body["chat_template_kwargs"] = {"always": True}
    message = server.chat(**body, thinking_token_budget=3)["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == ("xxx", "xx")
    for display, shown in ("summarized", "xxx"), ("omitted", ""):
        thinking = {"type": "enabled", "budget_tokens": 3, "display": display}
        thought, answer = server.json(MESSAGES, **body, thinking=thinking)["content"]
        assert (thought["thinking"], answer["text"]) == (shown, "xx")


def test_earlier_turns_reasoning_can_be_left_out(server):
    def length(*thoughts, **reasoning):
        parts = [{"type": "reasoning_text", "text": text} for text in thoughts]
        items = [{"type": "reasoning", "content": parts}, {"role": "assistant", "content": "a"}]
        body = {"input": [*HELLO, *items, *HELLO], "reasoning": reasoning}
        return server.json(f"{RESPONSES}/input_tokens", **body)["input_tokens"]

    assert length("Hmm.", context="current_turn") == length() < length("Hmm.")


def test_a_developer_is_heard_on_each_api(server):
    messages = [{"role": "developer", "content": "Be brief."}, *HELLO]
    assert prompt(server, messages=messages) == "<system>Be brief.<user>hello<assistant>"
    counted = server.json(f"{RESPONSES}/input_tokens", input=messages)["input_tokens"]
    assert counted == count(server, "<system>Be brief.<user>hello<assistant>")


def test_a_documents_title_and_a_search_results_source(server):
    text = {"type": "text", "media_type": "text/plain", "data": "c"}
    blocks = [
        {"type": "document", "title": "a", "context": "b", "source": text},
        {"type": "search_result", "title": "d", "source": "e", "content": "f"},
    ]
    reply = server.json(f"{MESSAGES}/count_tokens", messages=[{"role": "user", "content": blocks}])
    shown = "<user>Title: a\nContext: b\nc\nTitle: d\nSource: e\nf<assistant>"
    assert reply["input_tokens"] == count(server, shown)


def test_functions_are_called_in_the_older_form(server):
    functions = [{"name": "move", "parameters": MOVE}, {"name": "rest"}]
    body = {"messages": HELLO, "functions": functions, "temperature": 0, "max_tokens": 200}
    tools = [{"type": "function", "function": function} for function in functions]
    body |= AT_ONCE
    assert prompt(server, functions=functions) == prompt(server, tools=tools)
    call = '<tool_call>{"name": "move", "arguments": {"x": 2}}</tool_call>'
    with openai_client(server) as client:
        for asked in {"function_call": {"name": "move"}}, {"guided_choice": [call * 2]}:
            [choice] = client.chat.completions.create(model="", **body, extra_body=asked).choices
            message = choice.message
            assert (choice.finish_reason, message.function_call.name) == ("function_call", "move")
            assert json.loads(message.function_call.arguments)["x"] in (1, 2)
            assert not message.tool_calls and message.content is None
            assert essence(join(server.stream(CHAT, **body, **asked))) == [
                essence(choice.to_dict())
            ]
    history = [*HELLO, message.to_dict(), {"role": "function", "name": "move", "content": "Moved."}]
    assert '{"x": 2}}<tool>moveMoved.' in prompt(server, messages=history)
    [choice] = server.chat(**body, function_call="none", guided_choice=[call])["choices"]
    assert choice["message"]["content"] == call


def test_only_allowed_tools_are_called_and_the_prompt_stays_the_same(server):
    tools = [tool("move", MOVE), tool("rest")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    assert prompt(server, tools=tools, tool_choice=choice) == prompt(server, tools=tools)
    body = {**AT_ONCE, "parallel_tool_calls": False, "max_output_tokens": 200, "input": "hello"}
    tools = [{"type": "function", **each["function"]} for each in tools]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    [call] = server.json(RESPONSES, **body, tools=tools, tool_choice=choice)["output"]
    assert (call["type"], call["name"]) == ("function_call", "rest")


def test_strict_tools_get_valid_arguments_unforced(server):
    tag, brace = server.json("/tokenize", prompt="<tool_call>{", add_special_tokens=False)["tokens"]
    body = {"logit_bias": {tag: 100, brace: 90}, "frequency_penalty": 2, "temperature": 0}
    move = {"name": "move", "strict": True}
    tools = [{"type": "function", "function": {**move, "parameters": MOVE}}]
    [choice] = server.chat(tools=tools, max_tokens=150, **body)["choices"]
    found = [json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])]
    tools = [{"type": "function", **move, "parameters": MOVE}]
    reply = server.json(RESPONSES, input="hello", tools=tools, max_output_tokens=150, **body)
    found.append(json.loads(next(x["arguments"] for x in reply["output"] if "arguments" in x)))
    tools = [{**move, "input_schema": MOVE}]
    reply = server.json(MESSAGES, messages=HELLO, tools=tools, max_tokens=150, **body)
    found.append(next(x["input"] for x in reply["content"] if "input" in x))
    assert all(arguments in ({"x": 1}, {"x": 2}) for arguments in found)


@pytest.mark.parametrize("kept", ['{"x": ', '{"x": "Os'])
def test_a_call_that_was_cut_off_can_be_sent_back(server, kept):
    start = '<tool_call>{"name": "move", "arguments": ' + kept
    extra = {"structured_outputs": {"choice": [start + "?" * 99]}, "temperature": 0}
    [marks] = zip(
        *(
            server.json("/tokenize", prompt=x, add_special_tokens=False)["tokens"]
            for x in set(start)
        ),
        strict=True,
    )
    extra["logit_bias"] = dict.fromkeys(marks, 100)  # So each character is a token.
    most = len(start)
    asked = {"model": "", "extra_body": extra}
    with openai_client(server) as client:
        ask = partial(
            client.chat.completions.create, tools=[tool("move")], max_tokens=most, **asked
        )
        [choice] = ask(messages=HELLO).choices
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, call.function.arguments.strip()) == ("length", kept.strip())
        result = {"role": "tool", "tool_call_id": call.id, "content": "No."}
        assert ask(messages=[*HELLO, choice.message, result]).choices
        history = [*HELLO, choice.message.to_dict(), *HELLO]
        assert json.dumps(call.function.arguments) in prompt(server, messages=history)

        tools = [{"type": "function", "name": "move"}]
        ask = partial(client.responses.create, tools=tools, max_output_tokens=most, **asked)
        [call] = ask(input=HELLO).output
        assert (call.status, call.arguments.strip()) == ("incomplete", kept.strip())
        assert ask(input=[*HELLO, call, *HELLO]).output
    with anthropic_client(server) as client:
        tools = [{"name": "move", "input_schema": SCHEMA}]
        ask = partial(client.messages.create, tools=tools, max_tokens=most, **asked)
        message = ask(messages=HELLO)
        assert (message.stop_reason, message.content[0].type) == ("max_tokens", "tool_use")
        assert ask(messages=[*HELLO, {"role": "assistant", "content": message.content}, *HELLO])


def test_many_cut_off_calls_dont_add_up_to_deep_json(server):
    calls = [{"function": {"name": "f", "arguments": '{"a": ['}}] * 200
    assert server.chat([*HELLO, {"role": "assistant", "tool_calls": calls}], max_tokens=1)


def test_repetition_ends_a_reply_on_each_api(server):
    [x] = server.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    fields = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}}
    fields["logit_bias"] = {x: 100}
    [choice] = server.complete(**fields)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("xxx", "repetition")
    [choice] = join(server.stream(CHAT, messages=HELLO, **fields))
    assert (choice["message"]["content"], choice["stop_reason"]) == ("xxx", "repetition_detected")
    reply = server.json(RESPONSES, input="a", **fields)
    assert (reply["output"][0]["content"][0]["text"], reply["status"]) == ("xxx", "incomplete")
    reply = server.json(MESSAGES, messages=HELLO, max_tokens=9, **fields)
    assert (reply["content"][0]["text"], reply["stop_reason"]) == ("xxx", "max_tokens")
    assert server.metric("request_success_total", finished_reason="repetition") == 4
