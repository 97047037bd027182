"""Each is refused by name, while another request is under way and comes to no harm."""

import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from support.checkpoints import VOCAB_SIZE
from support.replies import tool
from support.servers import CHAT, COMPLETIONS, HELLO, strict_json, wait_for
from vllm.frontend.prompts import in_turn


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


EITHER = [
    ("logit_bias", {"5": 1, str(VOCAB_SIZE): 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"fox": 1}),
    ("logit_bias", {"5": math.nan}),
    ("logit_bias", {"5": "high"}),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("allowed_token_ids", [VOCAB_SIZE]),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [5] * (VOCAB_SIZE + 1)),
    ("n", 10**9),
    ("n", 0),
    ("prompt_logprobs", VOCAB_SIZE + 1),
    ("seed", 2**64),
    ("seed", 2**63),
    ("seed", -(2**63) - 1),
    ("priority", 2**63),
    ("temperature", math.nan),
    ("temperature", math.inf),
    ("temperature", "warm"),
    ("repetition_penalty", math.nan),
    ("repetition_penalty", math.inf),
    ("top_p", 0),
    ("max_tokens", 0),
    ("max_tokens", 131073),
    ("min_tokens", -1),
    ("stop", ["x"] * 257),
    ("stop", "x" * 1025),
    ("stop", [""]),
    ("stop", ["\ud800"]),
    ("stop", [["x"]]),
    ("request_id", "\ud800"),
    ("cache_salt", ""),
    ("length_penalty", 2),
    ("kv_transfer_params", {"a": 1}),
    ("logits_processors", ["a.b"]),
    ("stream_options", {"include_usage": "maybe"}),
    ("guided_regex", "(a"),
    ("guided_grammar", "root ::= missing"),
    ("guided_choice", []),
    ("guided_json", {"description": "x" * 300_000}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("response_format", {"type": "xml"}),
]
SCHEMAS = [{"properties": {"a": "string"}}, {"type": "text"}, {"$ref": "#/$defs/missing"}]
PROMPTS = [[VOCAB_SIZE], [-1], [2**63], [[5], [5, VOCAB_SIZE]], [], [[5], []], [5, "a"], [1.5]]
PROMPTS += [None, {}, "\ud800", [5] * 131073, ["a"] * 1025, "a" * 10**7]
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
ECHO = {"echo": True, "add_generation_prompt": False}

CASES = [
    *((path, {name: x}, name) for name, x in EITHER for path in (COMPLETIONS, CHAT)),
    *((path, schema(x), "response_format") for x in SCHEMAS for path in (COMPLETIONS, CHAT)),
    *((COMPLETIONS, {"prompt": prompt}, "prompt") for prompt in PROMPTS),
    (COMPLETIONS, {"prompt": "", "add_special_tokens": False}, "prompt"),
    (COMPLETIONS, {"prompt": ["a", ""], "add_special_tokens": False}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 1000, "n": 100}, "n"),
    (COMPLETIONS, {"prompt": [5] * 30_000, "n": 16_000}, "prompt"),
    (COMPLETIONS, {"prompt": [5] * 30_000, "n": 16, "echo": True, "logprobs": 20}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 1000, "bad_words": ["x" * 1000] * 17}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 1000, "guided_choice": ["x" * 70_000]}, "prompt"),
    (COMPLETIONS, {"prompt": ["a"] * 1000, "vllm_xargs": dict.fromkeys(range(17_000))}, "prompt"),
    (COMPLETIONS, {"logprobs": VOCAB_SIZE + 1}, "logprobs"),
    (COMPLETIONS, {"logprobs": 21, "echo": True}, "logprobs"),
    (COMPLETIONS, {"suffix": "x"}, "suffix"),
    (CHAT, {"logprobs": True, "top_logprobs": VOCAB_SIZE + 1}, "top_logprobs"),
    (CHAT, {"top_logprobs": 1}, "top_logprobs"),
    (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": ["hello"]}, "messages"),
    (CHAT, {"messages": [{"content": "hello"}]}, "messages[0].role"),
    (CHAT, user(7), "messages[0].content"),
    (CHAT, user([IMAGE]), "messages[0].content[0].type"),
    (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
    (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs"),
    (CHAT, {"tools": [{"function": {}}]}, "tools"),
    (CHAT, {"tools": [tool("f", {"type": "text"})], "tool_choice": "required"}, "tools"),
    (CHAT, {"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice"),
    (COMPLETIONS, {"prompt": "a" * (2**23 + 1), "truncate_prompt_tokens": 9}, "prompt"),
    (COMPLETIONS, {"prompt": "🙂" * 2**21 + "a", "truncate_prompt_tokens": 9}, "prompt"),
    (CHAT, {**user("a" * 10**5), **ECHO, "n": 1000, "truncate_prompt_tokens": 9}, "n"),
    ("/tokenize", {"prompt": "🙂" * 2**21 + "a"}, "prompt"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [-1]}, "tokens"),
    ("/detokenize", {"tokens": [2**64]}, "tokens"),
    ("/invocations", {"messages": 3}, "messages"),
]


@contextmanager
def bystander(server):
    expected = server.complete(max_tokens=300, ignore_eos=True)["choices"][0]["text"]
    with server.open_stream(temperature=0) as lines:
        yield
        assert server.metric("num_requests_running") == 1
        text = ""
        while len(text) < len(expected):
            text += "".join(json.loads(x[6:])["choices"][0]["text"] for x in [next(lines)] if x)
    assert text.startswith(expected)
    assert server.get("/health").status_code == 200
    assert server.complete(guided_choice=["fox"])["choices"][0]["text"] == "fox"
    wait_for(server.is_idle)


def refusal(server, response, status=400):
    assert response.status_code == status, response.text[:500]
    body = strict_json(response.content)
    assert body == {"error": body["error"], "object": "error", **body["error"]}
    assert body["code"] == status and len(response.content) < 4000
    assert "Traceback" not in response.text and ".py" not in response.text
    return body


def test_bad_fields(server, subtests):
    server.complete(guided_choice=["fox"])
    with bystander(server):
        for path, fields, name in CASES:
            for stream in False, True:
                with subtests.test(f"{path} {fields!r:.100} {stream=}"):
                    base = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": HELLO}}.get(path, {})
                    body = {**base, "max_tokens": 1, "stream": stream, **fields}
                    error = refusal(server, server.post(path, body))
                    assert error["param"] == name
                    assert name in error["message"]


@pytest.mark.parametrize(
    ("data", "status", "phrase"),
    [
        (b"", 400, "JSON object"),
        (b"[1]", 400, "JSON object"),
        (b'{"prompt": "a"', 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (b'{"prompt": "a", "n": ' + b"9" * 5000 + b"}", 400, "not valid JSON"),
        (b'{"x": ' + b"[" * 128 + b"]" * 128 + b"}", 400, "--max-json-depth"),
        (b"[" * 10**5, 400, "--max-json-depth"),
        (b'{"prompt": [' + b"5," * 2**21 + b"5]}", 400, "--max-json-values"),
        (b'{"prompt": [' + b"[]," * 2**17 + b"[]]}", 400, "--max-json-values"),
        (b" " * (2**25 + 1), 413, "--max-body-bytes"),
    ],
    ids=range(10),
)
def test_bad_bodies(server, data, status, phrase):
    assert phrase in refusal(server, server.post(COMPLETIONS, data), status)["message"]


def test_bodies_just_inside_the_limits(server):
    deep = b'\xef\xbb\xbf{"prompt": "a", "x": ' + b"[" * 127 + b"]" * 127 + b"}"
    assert server.post(COMPLETIONS, deep).status_code == 200
    assert server.complete('\\"[{' * 200 + "\\", user="[," * 2**21, max_tokens=1)["choices"]


@pytest.mark.parametrize("text", ["7" * (2**20 + 1), "🐍" * (2**18 + 1)], ids=len)
def test_a_text_far_past_the_context_is_not_tokenized_whole(server, text):
    error = refusal(server, server.post(COMPLETIONS, {"prompt": text}))
    assert f"{len(text)} characters" in error["message"]


def test_long_texts_are_tokenized_on_one_thread():
    def thread_for(text):
        return in_turn(lambda _: threading.get_ident(), text)

    with ThreadPoolExecutor(4) as pool:
        [shared] = set(pool.map(thread_for, ["é" * 2**19 + "a"] * 8))
    assert thread_for("é" * 2**19) == threading.get_ident() != shared == thread_for("a" * 2**21)


def test_tokens_that_spell_too_much_text(server):
    [token] = server.json("/tokenize", prompt="<|start|>", add_special_tokens=False)["tokens"]
    error = refusal(server, server.post("/detokenize", {"tokens": [token] * (2**23 // 9 + 1)}))
    assert "--max-prompt-chars" in error["message"]


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_a_calls_arguments_are_held_to_the_limits_on_json(server, path):
    def past(*texts):
        calls = [{"function": {"name": "f", "arguments": text}} for text in texts]
        body = {"messages": [{"role": "assistant", "tool_calls": calls}]}
        return refusal(server, server.post(path, body))["message"]

    assert "--max-json-values" in past(*['{"a": [' + "[]," * 2**16 + "[]]}"] * 2)
    assert "--max-json-depth" in past('{"a": ' + "[" * 128 + "]" * 128 + "}")


def test_prompts_that_share_their_checks_get_their_own_results(guarded):
    prompts = ["a", "hello<think>", "b<think></think>"]  # Reasoning is free of the constraint.
    fields = {"guided_regex": "[a-z]{9}", "bad_words": ["fox"], "temperature": 1, "seed": 3, "n": 2}

    def texts(prompt):
        return [x["text"] for x in guarded.complete(prompt, **fields, max_tokens=9)["choices"]]

    assert texts(prompts) == [text for prompt in prompts for text in texts(prompt)]


def test_a_schema_in_a_string_is_measured_before_it_is_parsed(server):
    body = {"prompt": "a", "max_tokens": 1, "guided_json": '{"a": [' + "[]," * 2**18}
    assert "--max-grammar-bytes" in refusal(server, server.post(COMPLETIONS, body))["message"]
    assert server.complete(max_tokens=1, guided_json="{" + " " * 2**19 + "}")["choices"]


def test_long_salts_share_a_prefix_only_if_equal(server):
    def cached(salt):
        usage = server.complete([5] * 100, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    assert [cached("s" * 10**6 + end) for end in "aba"] == [False, False, True]


def test_a_request_that_fails_part_way(server):
    """The grammar's second token is not among those allowed."""
    first = server.json("/tokenize", prompt="x", add_special_tokens=False)["tokens"]
    body = {"prompt": "a", "guided_regex": "x7", "allowed_token_ids": first}
    with bystander(server):
        assert refusal(server, server.post(COMPLETIONS, body))["param"] == "guided_regex"
        assert server.stream(COMPLETIONS, **body)[-1]["error"]["param"] == "guided_regex"


def test_the_types_of_errors(server):
    def kind(response, status):
        return refusal(server, response, status)["type"]

    assert kind(server.post(COMPLETIONS, {"prompt": "a", "n": 0}), 400) == "BadRequestError"
    assert kind(server.post(COMPLETIONS, {}), 400) == "Bad Request"
    for path in COMPLETIONS, CHAT, "/tokenize", "/detokenize":
        body = {"model": "other", "prompt": "a", "messages": HELLO, "tokens": [5]}
        assert kind(server.post(path, body), 404) == "NotFoundError"
    assert kind(server.get("/v1/models/other"), 404) == "NotFoundError"
    assert kind(server.get("/nowhere"), 404) == "NotFoundError"
    assert kind(server.get(COMPLETIONS), 405) == "Method Not Allowed"


def test_another_origins_page_gets_nothing(server):
    origin = {"Origin": "https://page.example"}
    asked = server.http.options(
        server.url + COMPLETIONS, headers=origin | {"Access-Control-Request-Method": "POST"}
    )
    assert "access-control-allow-origin" not in asked.headers
    for kind in "text/plain", None:  # What a page may send without asking.
        refusal(server, server.post(COMPLETIONS, {"prompt": "a"}, origin | {"Content-Type": kind}))
