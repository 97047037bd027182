"""/v1/responses, through the official client. It checks each reply against its own types."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from support.clients import CALLS, MOVE, openai_client, reasoning_fields
from support.oracle import oracle
from support.servers import HELLO

TOOLS = [{"type": "function", "name": "move", "parameters": MOVE, "strict": False}]


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def keyed(guarded):
    with openai_client(guarded, "/llm") as client:
        yield client


def both(client, **asked):
    """The whole response, once a stream's events are seen to add up to the same."""
    asked = {"input": "hello", "temperature": 0, "max_output_tokens": 400, **asked}
    whole = client.responses.create(**asked)
    with client.responses.stream(model=whole.model, **asked) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [events[0].type, events[-1].type] == ["response.created", f"response.{whole.status}"]
    texts, open_item = [], None
    for event in events[2:-1]:
        if event.type == "response.output_item.added":
            assert open_item is None
            texts, open_item = [*texts, ""], event.item.id
        elif event.type == "response.output_item.done":
            open_item = None
        else:
            assert (event.item_id, event.output_index) == (open_item, len(texts) - 1)
            texts[-1] += getattr(event, "delta", "")
    streamed = events[-1].response
    assert items(streamed) == items(whole) and texts == [text for _, text, _ in items(whole)]
    assert streamed.usage.output_tokens_details == whole.usage.output_tokens_details
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    return whole


def items(response):
    return [
        (x.type, x.arguments if x.type == "function_call" else x.content[0].text, x.status)
        for x in response.output
    ]


def saying(text):
    return {"extra_body": {"structured_outputs": {"choice": [text]}}}


def test_a_response_and_its_scores_match_transformers(client, server, model):
    scored = {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    response = both(client, max_output_tokens=8, metadata={"a": "b"}, **scored)
    ids = server.json("/tokenize", messages=HELLO)["tokens"]
    tokens = oracle(model).greedy(ids, 8)
    assert response.output_text == server.chat()["choices"][0]["message"]["content"]
    rows = oracle(model).logprobs(ids + tokens)[len(ids) - 1 : -1]
    for row, entry in zip(rows, response.output[0].content[0].logprobs, strict=True):
        found = [entry.logprob, entry.top_logprobs[1].logprob]
        assert found == pytest.approx(row.topk(2).values.tolist(), abs=2e-4)
    assert (response.usage.input_tokens, response.usage.output_tokens) == (len(ids), 8)
    assert response.incomplete_details.reason == "max_output_tokens"
    assert (response.metadata, response.temperature) == ({"a": "b"}, 0)


def test_text_and_calls_keep_their_order(client):
    response = both(client, tools=TOOLS, **saying(CALLS))
    assert [(kind, text) for kind, text, _ in items(response)] == [
        ("message", "Sure, 東京🙂."),
        ("function_call", '{"x": 1}'),
        ("message", "\nThen"),
        ("function_call", "{}"),
    ]
    assert response.status == "completed" and response.tools[0].parameters == MOVE
    assert both(client, tools=TOOLS, tool_choice="none", **saying(CALLS)).output_text == CALLS


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "move"}])
def test_a_forced_call_whole_and_cut_off(client, choice):
    asked = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    response = both(client, **asked)
    [call] = response.output
    assert (call.name, call.status) == ("move", "completed")
    assert json.loads(call.arguments)["x"] in (1, 2)
    for length in 1, response.usage.output_tokens - 4:
        cut = both(client, max_output_tokens=length, **asked)
        assert cut.status == cut.output[-1].status == "incomplete"


def test_parse_with_a_pydantic_model(client):
    class Place(pydantic.BaseModel):
        city: Literal["東京", "café"]

    response = client.responses.parse(input="hello", text_format=Place, max_output_tokens=400)
    assert isinstance(response.output_parsed, Place)


def test_a_conversation_gets_the_prompt_of_the_same_chat(client, server):
    first = client.responses.create(input="hello", tools=TOOLS, **saying(CALLS))
    result = {"type": "function_call_output", "call_id": first.output[1].call_id, "output": "done"}
    rules = {"role": "developer", "content": [{"type": "input_text", "text": "the fox"}]}
    asked = {"instructions": "a dog", "tools": TOOLS}
    calls = [{"function": {"name": "move", "arguments": x}} for x in ('{"x": 1}', "{}")]
    chat = [
        {"role": "system", "content": "a dog\nthe fox"},
        *HELLO,
        {"role": "assistant", "content": "Sure, 東京🙂.\n\nThen", "tool_calls": calls},
        {"role": "tool", "content": "done"},
    ]
    asked["input"] = [rules, *HELLO, *first.output, result]
    expected = server.chat(chat, tools=[{"function": {"name": "move"}}], max_tokens=20)
    response = both(client, max_output_tokens=20, **asked)
    assert response.output_text == expected["choices"][0]["message"]["content"]
    counted = client.responses.input_tokens.count(**asked)
    assert counted.input_tokens == response.usage.input_tokens == expected["usage"]["prompt_tokens"]


def test_reasoning_comes_first_and_is_counted(keyed, guarded):
    extra = reasoning_fields(guarded)
    response = both(keyed, max_output_tokens=3, extra_body=extra)
    assert items(response) == [("reasoning", "xxx", "incomplete")]
    assert response.usage.output_tokens_details.reasoning_tokens == 3


def test_stored_responses(keyed, client):
    asked = {"max_output_tokens": 6, "temperature": 0}
    first = keyed.responses.create(input="hello", instructions="the fox", **asked)
    second = both(keyed, input="a dog", previous_response_id=first.id, **asked)
    third = keyed.responses.create(input="there", previous_response_id=second.id, **asked)
    later = [{"role": "user", "content": text} for text in ("a dog", "there")]
    history = [*HELLO, *first.output, later[0], *second.output, later[1]]
    unstored = keyed.responses.create(input=history, store=False, **asked)
    assert (third.output_text, third.usage) == (unstored.output_text, unstored.usage)
    assert keyed.responses.retrieve(second.id) == second
    keyed.responses.delete(first.id)
    for id in first.id, third.id, unstored.id:
        with pytest.raises(openai.NotFoundError, match="whole conversation"):
            keyed.responses.create(input="a", previous_response_id=id)
    with pytest.raises(openai.NotFoundError, match="VLLM_ENABLE_RESPONSES_API_STORE"):
        client.responses.retrieve(client.responses.create(input="a", **asked).id)


def test_the_store_drops_what_was_used_least_lately(keyed):
    def stored():  # Two fit.
        return keyed.responses.create(input="a", max_output_tokens=1, user="u" * 20_000).id

    first, second = stored(), stored()
    keyed.responses.retrieve(first)
    stored()
    assert keyed.responses.retrieve(first).id == first
    with pytest.raises(openai.NotFoundError):
        keyed.responses.retrieve(second)
    assert not keyed.responses.create(input="a", max_output_tokens=1, user="u" * 60_000).store


def test_the_clients_own_errors(client, keyed):
    with pytest.raises(openai.NotFoundError):
        client.responses.create(model="other", input="a")
    with pytest.raises(openai.AuthenticationError):
        keyed.with_options(api_key="wrong").responses.create(input="a")
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        client.responses.create(input="a", max_output_tokens=10**6, stream=True)
    assert caught.value.param == "max_output_tokens"
