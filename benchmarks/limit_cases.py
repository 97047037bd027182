"""Each limit that the manual states for a request, and requests of any size to try on it."""

import base64
import io
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from capped_server import CONTEXT
from PIL import Image

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
CHATS = CHAT, RESPONSES, MESSAGES
ALL = COMPLETIONS, *CHATS
COUNTERS = "/tokenize", f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens"
MIB = 2**20


class Limit(NamedTuple):
    name: str
    most: int  # A request of this size is served, and one of the next size is refused.
    paths: tuple[str, ...]
    body: Callable[[str, int], Any]  # From a path and a size.
    phrase: str  # In the refusal.
    status: int = 400
    exact: bool = True  # If not, `most` is only refused.


def request(path, text="a", **fields):
    if path.startswith(RESPONSES):
        return {"input": text, "max_output_tokens": 1} | fields
    if path in (COMPLETIONS, "/tokenize"):
        return {"prompt": text, "max_tokens": 1} | fields
    if path == "/v1/embeddings":
        return {"input": text} | fields
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1} | fields


def field(name, value=lambda size: size, **others):
    return lambda path, size: request(path, **{name: value(size)}, **others)


def text(value, **others):
    return lambda path, size: request(path, value(size), **others)


def padded(path, size):
    body = json.dumps(request(path)).encode()
    return body + b" " * (size - len(body))


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


def with_values(path, size):
    empty = json.dumps(request(path, unknown=[0]))
    used = sum(map(empty.count, ",:")) + 16 * sum(map(empty.count, "[{"))
    return request(path, unknown=[0] * (size - used + 1))


def schema_of_bytes(size):
    return {"json": {"title": "x" * (size - len('{"title":""}'))}}


def schema_of_depth(depth):
    return {"json": {"examples": nested(depth - 1)}}


def scores(path, count):
    if path == COMPLETIONS:
        return request(path, logprobs=count)
    return request(path, logprobs=True, top_logprobs=count)


def output_length(path, count):
    name = "max_output_tokens" if path == RESPONSES else "max_tokens"
    return request(path, **{name: count}, structured_outputs={"choice": ["a"]})


def past_call(path, size):
    """Its arguments are JSON in a string."""
    call = {"name": "f", "arguments": '{"a":[' + "[]," * (size // 3) + "[]]}"}
    if path == RESPONSES:
        return request(path, [{"type": "function_call", "call_id": "1", **call}])
    return request(path, messages=[{"role": "assistant", "tool_calls": [{"function": call}]}])


def echoed(path, count):
    fields = {"echo": True, "add_generation_prompt": False, "truncate_prompt_tokens": 9}
    return request(path, " information" * (MIB // 12), n=count, **fields)


def png(width, height):
    Image.new("1", (width, height)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def showing(urls):
    def body(path, size):
        parts = {
            CHAT: lambda url: {"type": "image_url", "image_url": {"url": url}},
            RESPONSES: lambda url: {"type": "input_image", "image_url": url},
            MESSAGES: lambda url: {"type": "image", "source": {"type": "url", "url": url}},
        }
        content = list(map(parts[path], urls(size)))
        return request(
            path, [{"role": "user", "content": content}] if path == RESPONSES else content
        )

    return body


def data_url(content):
    return f"data:image/png;base64,{base64.b64encode(content).decode()}"


def words(count):
    return [f"word {i}" for i in range(count)]


def with_headers(size):
    return b"GET /health HTTP/1.1\r\nCookie: ".ljust(size - 4, b"a") + b"\r\n\r\n"


def large_bodies():
    """Each is near the limit on bytes or on values. Yields a name, the body and its status."""
    values, size = 2**21 - 100, 32 * MIB - 100
    unknown = {
        "floats": [1.2345678e-200] * values,
        "huge integers": [10**4000] * 8000,
        "short strings": ["abcdefghijk"] * values,
        "lists": [[1]] * (values // 18),
        "text": "a" * size,
        "escapes": '"' * (size // 2),
        "escaped emoji": "🐍" * (size // 12),
    }
    for name, value in unknown.items():
        yield f"a body of {name}", request(COMPLETIONS, unknown=value), 200
    yield "a body of token ids", request(COMPLETIONS, [5] * values), 400
    bias = dict.fromkeys(map(str, range(values // 2)), 1)
    yield "a body of keys", request(COMPLETIONS, logit_bias=bias), 400


def refused(name, size, paths, body, phrase):
    return Limit(name, size, paths, body, phrase, exact=False)


ONE, BOTH, LONG = (COMPLETIONS,), (COMPLETIONS, CHAT), "maximum context length"
MANY = ["a"] * 1024
BODY = Limit("body bytes", 32 * MIB, (*ALL, *COUNTERS), padded, "--max-body-bytes", 413)
RAW = [  # A name, the bytes to send, and the reply's status and phrase.
    ("header bytes", with_headers(2**16), 200, ""),
    ("header bytes", with_headers(2**16 + 1), 431, "--max-header-bytes"),
    ("header bytes, 32 MiB", with_headers(32 * MIB), 431, "--max-header-bytes"),
    ("header seconds", with_headers(100)[:-2], 408, "--max-header-seconds"),
    ("body seconds", b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{", 408, "body-seconds"),
]
# fmt: off
TEXT = [
    BODY,
    Limit("JSON depth", 128, (*ALL, *COUNTERS), field("unknown", lambda n: nested(n - 1)),
          "--max-json-depth"),
    Limit("JSON values", 2**21, (*ALL, *COUNTERS), with_values, "--max-json-values"),
    refused("values in arguments", 30 * MIB, (CHAT, RESPONSES), past_call, "--max-json-values"),
    Limit("text bytes", 2**23, ("/tokenize",), text(lambda n: "7" * n), "--max-prompt-chars"),
    Limit("text bytes, in emoji", 2**21, ONE, text(lambda n: "🐍" * n, truncate_prompt_tokens=9),
          "--max-prompt-chars"),
    refused("text bytes", 2**23 + 1, (*COUNTERS[1:], *BOTH),
            text(lambda n: "7" * n, truncate_prompt_tokens=9), "--max-prompt-chars"),
    Limit("text bytes out", 2**23 // len(" information"), ("/detokenize",),
          lambda _, n: {"tokens": [1096] * n}, "--max-prompt-chars"),
    Limit("context", CONTEXT, ONE, text(lambda n: [5] * n), LONG),
    refused("context, in text", CONTEXT + 1, ALL, text(lambda n: "7" * n), LONG),
    refused("context, 80 times over", 80 * CONTEXT, ALL, text(lambda n: "7" * n), LONG),
    refused("context, in emoji", 8 * CONTEXT, ALL, text(lambda n: "🐍" * n), LONG),
    Limit("output length", CONTEXT, ALL, output_length, LONG),
    Limit("prompts", 1024, ONE, text(lambda n: ["a"] * n), "--max-completion-prompts"),
    Limit("n", 2**14, ONE, field("n"), "--max-n-sequences"),
    refused("prompts times n", 17, ONE, field("n", prompt=MANY), "--max-n-sequences"),
    Limit("request tokens", 2**14, ONE, text(lambda n: [5] * n, n=1024), "--max-request-tokens"),
    refused("prompts times bad words", 17, ONE,
            field("bad_words", lambda n: ["7" * 1024] * n, prompt=MANY), "--max-request-tokens"),
    refused("prompts times schema", 2**17, ONE,
            field("structured_outputs", schema_of_bytes, prompt=MANY), "--max-request-tokens"),
    refused("n times echo", 65, (CHAT,), echoed, "--max-request-tokens"),
    Limit("request id", 256, BOTH, field("request_id", lambda n: "x" * n), "request_id"),
    Limit("logprobs", 20, (*BOTH, RESPONSES), scores, "max_logprobs"),
    Limit("prompt logprobs", 20, BOTH, field("prompt_logprobs"), "max_logprobs"),
    Limit("logprob ids", 128, BOTH, field("logprob_token_ids", lambda n: [*range(n)]), "128 ids"),
    Limit("beams", 128, BOTH, field("n", use_beam_search=True), "max_beam_width"),
    Limit("stop strings", 256, ALL, field("stop", words), "max_stop_strings"),
    Limit("stop ids", 256, ALL, field("stop_token_ids", lambda n: [*range(n)]), "max_stop_strings"),
    Limit("stop length", 1024, ALL, field("stop", lambda n: "x" * n), "max_stop_string_len"),
    Limit("bad words", 1024, ALL, field("bad_words", words), "max_bad_words"),
    Limit("bad word length", 1024, ALL, field("bad_words", lambda n: ["x" * n]),
          "max_stop_string_len"),
    Limit("grammar bytes", 2**18, ALL, field("structured_outputs", schema_of_bytes),
          "--max-grammar-bytes"),
    refused("grammar bytes in a string", 10 * MIB, ALL,
            field("structured_outputs", lambda n: {"json": '{"a":[' + "[]," * n + "[]]}"}),
            "--max-grammar-bytes"),
    Limit("schema depth", 64, ALL, field("structured_outputs", schema_of_depth),
          "--max-schema-depth"),
]
EMBEDDINGS = [
    BODY._replace(paths=("/v1/embeddings",)),
    Limit("context", CONTEXT, ("/v1/embeddings",), text(lambda n: [5] * n), LONG),
    refused("context, 80 times over", 80 * CONTEXT, ("/v1/embeddings",), text(lambda n: "7" * n),
            LONG),
    Limit("prompts", 1024, ("/v1/embeddings",), text(lambda n: ["a"] * n),
          "--max-completion-prompts"),
    Limit("documents", 1023, ("/rerank",), lambda _, n: {"query": "a", "documents": ["a"] * n},
          "--max-completion-prompts"),
    refused("text bytes", 2**21 + 1, ("/v1/embeddings",),
            text(lambda n: "🐍" * n, truncate_prompt_tokens=9), "--max-prompt-chars"),
]
IMAGES = [
    Limit("images", 256, CHATS, showing(lambda n: [data_url(png(8, 8))] * n),
          "limit_mm_per_prompt"),
    Limit("image pixels", 8000, CHATS, showing(lambda n: [data_url(png(10_000, n))]),
          "max_image_pixels"),
    Limit("image aspect", 200, CHATS, showing(lambda n: [data_url(png(n, 1))]), "200 times"),
]
# fmt: on
