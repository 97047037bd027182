"""The official client, and a fuzzer, against a real model."""

import json
import random
import re
from typing import Literal

import openai
import pydantic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, seed, settings

from support.engines import SMOL
from support.oracle import oracle
from support.servers import Server, wait_for
from vllm.api import ChatCompletionRequest, CompletionRequest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client, of completions.

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
VALID = {"/v1/completions": {"prompt": "Hello"}, "/v1/chat/completions": {"messages": QUESTION}}
KNOWN = {*CompletionRequest.model_fields, *ChatCompletionRequest.model_fields}


@pytest.fixture(scope="module")
def smol():
    # The cap keeps a fuzzed request that sets no length short.
    flags = ["--max-model-len", 256, "--override-generation-config.max_new_tokens", 4]
    flags += ["--max-n-sequences", 4, "--tool-call-parser", "hermes"]
    with Server(SMOL, *flags, "--enable-tokenizer-info-endpoint") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(smol):
    with openai.OpenAI(base_url=f"{smol.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_chat_whole_and_streamed(client):
    [model] = client.models.list()
    asked = {"model": model.id, "messages": QUESTION, "temperature": 0, "max_tokens": 20}
    reply = client.chat.completions.create(**asked)
    assert "Paris" in reply.choices[0].message.content
    with client.chat.completions.stream(**asked, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == reply.choices[0].message.content
    assert (streamed.usage, streamed.choices[0].finish_reason) == (reply.usage, "stop")


def test_completions_whole_and_streamed(client):
    asked = {"model": SMOL, "prompt": "The capital of France is", "temperature": 0, "max_tokens": 6}
    [choice] = client.completions.create(**asked, extra_body={"return_token_ids": True}).choices
    assert choice.token_ids == oracle(SMOL).greedy(choice.prompt_token_ids, 6)
    chunks = client.completions.create(**asked, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_parse_with_a_pydantic_model(client):
    class Place(pydantic.BaseModel):
        city: Literal["Berlin", "Paris", "Rome"]

    class Answer(pydantic.BaseModel):
        capital: Place
        sure: bool

    reply = client.chat.completions.parse(
        model=SMOL, messages=QUESTION, response_format=Answer, temperature=0, max_tokens=60
    )
    assert reply.choices[0].message.parsed.capital == Place(city="Paris")


def test_a_tool_round_trip(client):
    class Weather(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]

    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    asked = {"model": SMOL, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}
    with client.chat.completions.stream(
        **asked, messages=messages, tool_choice="required", parallel_tool_calls=False, max_tokens=60
    ) as stream:
        [choice] = stream.get_final_completion().choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    reply = client.chat.completions.create(
        **asked,
        messages=[*messages, choice.message, result],
        max_tokens=24,
        extra_body={"return_token_ids": True},
    )
    assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
    tokens = {"tokens": reply.prompt_token_ids}
    assert result["content"] in client.post("../detokenize", body=tokens, cast_to=dict)["prompt"]


@pytest.mark.parametrize("index", [0, 1])
def test_the_examples_of_the_other_apis(smol, request, capsys, index):
    text = (request.config.rootpath / "docs/apis.md").read_text()
    code, names = re.findall(r"```python\n(.*?)```", text, re.DOTALL)[index], {}
    assert code.count("http://localhost:8000") == 1
    exec(code.replace("http://localhost:8000", smol.url), names)
    names["client"].close()
    assert "Paris" in capsys.readouterr().out


def test_the_clients_own_errors(client):
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="other", messages=QUESTION)
    with pytest.raises(openai.BadRequestError, match="maximum context length") as caught:
        client.completions.create(model=SMOL, prompt="word " * 300, stream=True)
    assert caught.value.param == "prompt"


@pytest.mark.parametrize(
    ("examples", "least"),
    [
        (6, 0),
        pytest.param(25, 10, marks=pytest.mark.thorough),
        pytest.param(50, 10, marks=pytest.mark.slow),
    ],
)
def test_schemathesis_finds_no_server_error(smol, examples, least):
    """On each route that generates, a fuzzed value of at least `least` fields must do so."""
    schema = schemathesis.openapi.from_url(f"{smol.url}/openapi.json")
    for operation in (result.ok() for result in schema.get_all_operations()):
        statuses, generating = set(), set()
        for mode in schemathesis.GenerationMode:
            if operation.body or mode.is_positive:
                fields = fuzz(operation, mode, examples, statuses)
                if operation.path in VALID:
                    fields = random.Random(0).sample(fields, min(len(fields), examples + 2 * least))
                    generating |= send_alone(smol, operation, fields, statuses)
        if operation.path in VALID:
            assert {200, 400} <= statuses, operation.path
            assert len(generating) >= least, (operation.path, generating)
    assert "Traceback" not in smol.log
    wait_for(smol.is_idle)


def send(case):
    reply = case.call(timeout=300)
    assert reply.status_code < 500 and b'"code":5' not in reply.content, case.body
    return reply.status_code


def fuzz(operation, mode, examples, statuses):
    """Returns the bodies' fields that the routes know, each with a value that sets it."""
    seen = {}

    @seed(0)
    @settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=HealthCheck
    )
    @given(operation.as_strategy(generation_mode=mode))
    def run(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # Or nearly every reply would be a 404.
            seen.update({repr(field): field for field in case.body.items()})
        statuses.add(send(case))

    run()
    return [(name, value) for name, value in seen.values() if name in KNOWN and value is not None]


def send_alone(server, operation, fields, statuses):
    """One field or another gets nearly every random body refused. Alone, each goes deeper.

    Returns the names of those with which the model generated.
    """

    def generates(fields):
        before = server.metric("generation_tokens_total")
        body = VALID[operation.path] | fields
        statuses.add(status := send(operation.Case(body=body, media_type="application/json")))
        return status == 200 and server.metric("generation_tokens_total") > before

    assert generates({})
    return {name for name, value in fields if generates({name: value})}
