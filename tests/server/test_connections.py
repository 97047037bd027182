"""Large headers, slow senders and large bodies. None of them holds up anyone else."""

import json
import select
import socket
import ssl
from contextlib import ExitStack
from http.client import HTTPResponse

import pytest

from support.servers import CHAT, COMPLETIONS
from vllm.api import ChatCompletionRequest
from vllm_serve.dialects.messages.request import MessagesRequest

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


def head(path, size, key="0123"):
    lines = f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
    return f"{lines}Content-Type: application/json\r\nContent-Length: {size}\r\n\r\n".encode()


@pytest.fixture
def send():
    """Opens a connection, and sends bytes on it."""

    def send(server, data):
        link = socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2])), 30)
        if server.url.startswith("https"):
            trust = ssl.create_default_context(cafile=server.http.verify)
            link = trust.wrap_socket(link, server_hostname="127.0.0.1")
        stack.enter_context(link).sendall(data)
        return link

    with ExitStack() as stack:
        yield send


def reply(link):
    with HTTPResponse(link) as response:
        response.begin()
        return response.status, response.read().decode()


def of_size(size):
    return b"GET /health HTTP/1.1\r\nCookie: ".ljust(size - 4, b"a") + b"\r\n\r\n"


def test_the_limit_on_headers_is_exact_and_holds_for_each_request(send, server, guarded):
    for each, most in (server, 2**16), (guarded, 8192):
        link = send(each, b"")
        for size, status in (most, 200), (most, 200), (most + 1, 431):
            link.sendall(of_size(size))
            found, text = reply(link)
            assert found == status
        message = json.loads(text)["error"]["message"]
        assert f"over {most} bytes" in message and "--max-header-bytes" in message


@pytest.mark.parametrize(
    ("start", "unit"),
    [
        (b"GET /health HTTP/1.1\r\nCookie: ", b"aaaa"),
        (b"GET /health?", b"aaaa"),
        (b"GET /health HTTP/1.1\r\n", b"a:\r\n"),
        (b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nTrailer: ", b"aaaa"),
    ],
    ids=["a value", "the URL", "many", "a trailer"],
)
def test_huge_headers_are_refused_before_they_end(send, server, start, unit):
    assert reply(send(server, start + unit * 2**21))[0] == 431
    assert "Traceback" not in server.log


def test_only_a_slow_sender_is_timed_out(send, guarded):
    """The limits are 2 s here."""
    with guarded.open_stream() as lines:
        silent = send(guarded, b"")
        slow_head = send(guarded, HEALTH[:-5])
        slow_body = send(guarded, head(COMPLETIONS, 100) + b"{")
        keyless = send(guarded, head(COMPLETIONS, 100, key="wrong") + b"{")
        second = send(guarded, HEALTH)
        assert (reply(keyless)[0], reply(second)[0]) == (401, 200)
        keyless.sendall(b" ")
        second.sendall(b"\r\n")
        for link, flag in (slow_head, "header"), (slow_body, "body"), (second, "header"):
            status, text = reply(link)
            assert status == 408 and f"--max-{flag}-seconds" in text
        assert silent.recv(1) == keyless.recv(1) == b""
        assert next(lines) and guarded.get("/load").json()["server_load"] == 1
    assert "Traceback" not in guarded.log


def test_a_request_that_begins_during_the_answer_before_is_timed_too(send, guarded):
    body = b'{"prompt": "a", "max_tokens": 2000, "ignore_eos": true, "stream": true}'
    link = send(guarded, head(COMPLETIONS, len(body)) + body)
    with HTTPResponse(link) as response:
        response.begin()
        link.sendall(HEALTH[:-5])
        assert response.read().endswith(b"[DONE]\n\n")
    assert reply(link)[0] == 408


def test_a_blank_line_after_a_body_does_not_time_out_its_answer(send, guarded):
    body = b'{"prompt": "a", "max_tokens": 130000, "ignore_eos": true}'
    link = send(guarded, head(COMPLETIONS, len(body)) + body)
    assert guarded.get("/health").ok
    link.sendall(b"\r\n")
    assert send(guarded, b"").recv(1) == send(guarded, b"").recv(1) == b""  # Twice the limit.
    assert guarded.get("/load").json()["server_load"] == 1


@pytest.mark.parametrize("path", [COMPLETIONS, "/v1/messages"])
def test_others_are_answered_while_a_large_body_is_parsed(send, server, path):
    body = b'{"unknown": [' + b"1.5e-200," * 500_000 + b"0]}"
    large, small = send(server, head(path, len(body)) + body[:-1]), send(server, b"")

    def ask():
        small.sendall(HEALTH)
        assert reply(small)[0] == 200

    for _ in range(200):  # Each turn of the server's loop reads more of what was sent.
        ask()
    large.sendall(body[-1:])
    answered = 0
    while not select.select([large], [], [], 0)[0]:
        ask()
        answered += 1
    assert reply(large)[0] == 400 and answered >= 10


def test_a_large_body_means_what_a_small_one_does(server):
    body = {"messages": [{"role": "user", "content": 'a "東"\n🙂'}], "max_tokens": 4, "seed": 1}
    padded = json.dumps(body).encode()[:-1] + b" " * 2**20
    choices = [server.post(CHAT, x).json()["choices"] for x in (body, padded + b"}")]
    assert choices[0] == choices[1]
    message = server.post(CHAT, padded + b"]").json()["message"]
    assert f"not valid JSON: Expecting ',' delimiter (character {len(padded)})" in message


def test_checking_a_body_copies_none_of_its_objects():
    """It is done on the event loop, and one object may have a million keys."""
    for kind in ChatCompletionRequest, MessagesRequest:
        given = {"messages": [{"role": "user"}], "max_tokens": 1, "logit_bias": {"1": 1}}
        body = kind.model_validate(given)
        assert body.logit_bias is given["logit_bias"] and body.messages[0] is given["messages"][0]
