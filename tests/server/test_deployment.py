"""Flags, guards and plugins, on a server that has them all."""

import re

import pytest

from support.servers import CHAT, COMPLETIONS, ENDLESS, HELLO, wait_for

PUBLIC = {"/", "/health", "/ping", "/version", "/metrics", "/page"}


def test_every_route_but_the_public_ones_needs_a_key(guarded):
    paths = guarded.get("/openapi.json").json()["paths"]
    routes = [(method, re.sub("{.*}", "first", path)) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/", "/docs", "/redoc", "/openapi.json", "/nowhere")]
    assert {("post", "/tokenize"), ("post", "/invocations"), ("get", "/tokens")} < set(routes)
    keys = {None: False, "Bearer wrong": False, "Bearer ": False, "Basic 0123": False}
    keys |= {"Bearer 0123": True, "bearer other-key": True}
    for method, path in routes:
        for root in "", "/llm":
            for key, right in keys.items():
                url = guarded.url + root + path
                reply = guarded.http.request(method, url, headers={"Authorization": key})
                assert (reply.status_code != 401) == (right or path in PUBLIC), (path, key)
    denied = guarded.get("/v1/models", headers={"Authorization": None})
    assert denied.json() == {"error": "Unauthorized"}


def test_tls_and_the_root_path(guarded):
    assert guarded.url.startswith("https://")
    assert guarded.post("/llm" + COMPLETIONS, {"prompt": "a"}).status_code == 200
    assert "/llm/openapi.json" in guarded.get("/docs").text


def test_served_names(guarded, model):
    cards = guarded.get("/v1/models").json()["data"]
    assert [(card["id"], card["max_model_len"]) for card in cards] == [
        ("first", 131072),
        ("second", 131072),
    ]
    assert guarded.get("/v1/models/second").json() == cards[1]
    assert guarded.complete(model="second")["model"] == "first"
    assert guarded.post(COMPLETIONS, {"prompt": "a", "model": model}).status_code == 404


def test_templates(guarded):
    def text(**body):
        ids = guarded.chat(return_token_ids=True, **body)["prompt_token_ids"]
        return guarded.json("/detokenize", tokens=ids)["prompt"]

    assert text() == "hello\ncalm"
    assert text(chat_template_kwargs={"mood": "glad"}) == "hello\nglad"
    assert text(chat_template="{{ messages[0].role }}: {{ messages[0].content }}") == "user: hello"
    unsafe = guarded.post(CHAT, {"messages": HELLO, "chat_template": "{{ messages.append(1) }}"})
    assert unsafe.status_code == 400 and "unsafe" in unsafe.text


def test_middleware_and_headers(guarded):
    reply = guarded.post(COMPLETIONS, {"prompt": "a"}, {"X-Request-Id": "mine"})
    assert (reply.headers["x-function"], reply.headers["x-request-id"]) == ("yes", "mine")
    reply = guarded.get("/class")
    assert reply.json()["version"] and reply.headers["x-request-id"] and reply.headers["date"]


@pytest.mark.parametrize(("origin", "status"), [("app", 200), ("other", 400)])
def test_only_listed_origins_are_allowed(guarded, origin, status):
    headers = {"Origin": f"https://{origin}.example", "Access-Control-Request-Method": "POST"}
    reply = guarded.http.options(guarded.url + CHAT, headers=headers | {"Authorization": None})
    assert reply.status_code == status


def test_a_plugins_route_and_sink(guarded):
    before = guarded.get("/tokens").json()
    assert guarded.post("/continue?text=fox").json()["usage"]["completion_tokens"] == 3
    assert guarded.get("/tokens").json() == before + 3


def test_routes_behind_flags_are_off(guarded):
    assert guarded.get("/tokenizer_info").status_code == 404
    for path in "/reset_prefix_cache", "/start_profile", "/generate":
        assert guarded.post(path).status_code == 404


def test_a_body_of_unstated_length_is_limited_too(guarded):
    reply = guarded.http.post(guarded.url + COMPLETIONS, data=iter([b" " * 50_001] * 4))
    assert reply.status_code == 413


def test_the_log_holds_no_prompt(guarded):
    guarded.complete("a private matter", top_k=0, seed=4711)
    assert "seed=4711" in guarded.log and "private" not in guarded.log


def test_a_full_queue_answers_503(guarded):
    wait_for(guarded.is_idle)
    with guarded.open_stream(n=7), guarded.open_stream() as waiting:
        wait_for(lambda: guarded.metric("num_requests_waiting") == 6)  # --max-num-seqs won.
        reply = guarded.post(COMPLETIONS, ENDLESS)
        assert (reply.status_code, reply.headers["retry-after"]) == (503, "1")
        assert reply.json()["error"]["type"] == "Service Unavailable"
        assert "--max-num-queued-reqs" in reply.text
        assert next(waiting) == b": keep-alive"
    wait_for(guarded.is_idle)
    with guarded.open_stream(n=2), guarded.open_stream(prompt=[5] * 20_000):
        reply = guarded.post(COMPLETIONS, ENDLESS)
        assert reply.status_code == 503 and "--max-num-queued-tokens" in reply.text
    wait_for(guarded.is_idle)
    assert guarded.post(COMPLETIONS, {"prompt": "a", "n": 9}).status_code == 400  # It never fits.
    assert len(guarded.complete(n=8, temperature=1)["choices"]) == 8
