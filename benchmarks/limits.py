"""Tries each stated limit at its value and just past it, on tiny models under a memory cap.

    python benchmarks/limits.py [text] [connections] [queue] [embeddings] [images] [batch] [others]

The status is 0 if a request at a limit is served, one past it is refused cheaply and by name, and
the server then answers as it did before.
"""

import argparse
import json
import socket
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPResponse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import limit_cases as cases
import transformers
from capped_server import CAP, CONTEXT, capped_batch, capped_server, tiny_model
from limit_cases import ALL, CHATS, COMPLETIONS, MIB, RESPONSES, Limit, request
from lora import save_adapter

REFUSAL_CPU, REFUSAL_MIB = 2, 256  # The most that a refusal may cost.
PAUSE = 0.2  # The longest that a large body may hold up another request, in seconds.


def attempt(server, name, path, body, status=200, phrase="", cpu=REFUSAL_CPU):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with server.measure() as cost:
        got, text = server.ask(path, data)
    right = got == status and phrase in text
    if status != 200:
        right &= len(text) < 4000 and cost.cpu <= cpu and cost.mib <= REFUSAL_MIB
    return report(name, path, got, cost, right, text)


def report(name, path, got, cost, right, text):
    """Prints a row, and returns whether it is right."""
    figures = f"{cost.cpu:6.2f} s CPU {cost.mib:5.0f} MiB {cost.pause:5.2f} s pause"
    print(f"{name:26} {path:27} {got} {figures}", "" if right else f"WRONG {text:.300}", flush=True)
    return right


def try_limits(server, limits, path=COMPLETIONS):
    def usual():
        status, text = server.ask(path, request(path, temperature=0))
        return status, json.loads(text).get("choices"), json.loads(text).get("data")

    before = usual()
    for name, most, paths, body, phrase, status, exact in limits:
        for each in paths:
            if exact:
                yield attempt(server, name, each, body(each, most))
            yield attempt(server, name, each, body(each, most + exact), status, phrase)
    yield before[0] == 200 and usual() == before


def text(folder):
    with capped_server(tiny_model(folder)) as server:
        yield from try_limits(server, cases.TEXT)
        yield from shared_settings(server)
        longest = request(COMPLETIONS, "7" * 2**23, truncate_prompt_tokens=9)
        with server.measure() as cost, ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda _: server.ask(COMPLETIONS, longest), range(4)))
        print(f"Four of the longest texts at once: {cost.cpu:.2f} s CPU, {cost.mib:.0f} MiB")
        yield all(status == 200 for status, _ in replies)


def shared_settings(server):
    """The most prompts, with a setting that is slow to check."""
    settings = {
        "bad_words": cases.words(1024),
        "guided_json": "{" + " " * 16 * MIB + "}",
        "stop": [word.ljust(1024) for word in cases.words(256)],
    }
    for name, value in settings.items():
        body = request(COMPLETIONS, cases.MANY, **{name: value})
        yield attempt(server, f"prompts with {name}", COMPLETIONS, body)


def connections(folder):
    """Headers, slow senders, and the bodies that take longest to parse."""
    flags = "--max-header-seconds", 2, "--max-body-seconds", 5
    with capped_server(tiny_model(folder), *flags) as server:
        for name, data, status, phrase in cases.RAW:
            with server.measure() as cost:
                got, text = exchange(server, data)
            yield report(name, "", got, cost, got == status and phrase in text, text)
        for name, body, status in cases.large_bodies():
            data = json.dumps(body, separators=(",", ":")).encode()
            with server.measure() as cost:
                got, text = server.ask(COMPLETIONS, data)
            yield report(name, COMPLETIONS, got, cost, got == status and cost.pause <= PAUSE, text)


def exchange(server, data):
    with socket.create_connection(("127.0.0.1", server.port), 30) as link:
        link.sendall(data)
        with HTTPResponse(link) as reply:
            reply.begin()
            return reply.status, reply.read().decode()


def queue(folder):
    """The one row is taken by a request that doesn't end, so all others wait."""
    endless = {"max_tokens": CONTEXT, "ignore_eos": True, "stream": True}
    fillings = {
        "--max-num-queued-reqs": [{"n": 2**14}, {"n": 2**14 - 1}],
        "--max-num-queued-tokens": [{"prompt": [5] * 2**16, "n": 2**8}] * 2,
    }
    with capped_server(tiny_model(folder), "--max-num-seqs", 1) as server:
        for flag, bodies in fillings.items():
            with ExitStack() as held:
                for body in {}, *bodies:
                    sent = server.send(COMPLETIONS, request(COMPLETIONS) | endless | body)
                    reply = held.enter_context(held.enter_context(closing(sent)).getresponse())
                    yield reply.status == 200 and (bool(body) or bool(reply.readline()))
                for path in ALL:
                    yield attempt(server, flag, path, request(path), 503, flag)
                yield server.ask("/")[0] == server.ask("/metrics")[0] == 200
            while json.loads(server.ask("/load")[1])["server_load"]:
                time.sleep(0.1)
            yield attempt(server, "emptied", COMPLETIONS, request(COMPLETIONS))


def embeddings(folder):
    with capped_server(tiny_model(folder), "--runner", "pooling") as server:
        yield from try_limits(server, cases.EMBEDDINGS, "/v1/embeddings")


def images(folder):
    def file_of(size):
        (folder / "large.png").write_bytes(cases.png(8, 8).ljust(size))
        return [(folder / "large.png").as_uri()]

    size = Limit("image bytes", 64 * MIB, CHATS, cases.showing(file_of), "max_image_bytes")
    flags = "--allowed-local-media-path", folder, "--allowed-media-domains", "127.0.0.1"
    with capped_server(tiny_model(folder, images=True), *flags, no_proxy="127.0.0.1") as server:
        yield from try_limits(server, [*cases.IMAGES, size])
        with slow_host() as url:
            body = cases.showing(lambda _: [url])(RESPONSES, 1)
            yield attempt(server, "fetch seconds", RESPONSES, body, 400, "max_image_fetch_seconds")


@contextmanager
def slow_host():
    """The URL of a file on loopback that never ends."""

    class Dripping(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError):
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
                while self.wfile.write(b"."):
                    time.sleep(0.5)

    with ThreadingHTTPServer(("127.0.0.1", 0), Dripping) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{host.server_port}/"
        host.shutdown()


def batch(folder):
    """Lines at the limit and past it, and then one as large as the cap."""
    line = json.dumps({"custom_id": 1, "url": COMPLETIONS, "body": request(COMPLETIONS)})
    with (source := folder / "in.jsonl").open("w") as file:
        for size in 32 * MIB, 32 * MIB + 1:
            print(line[:-1].ljust(size - 1) + "}", file=file)
        file.seek(file.tell() + CAP)  # The hole reads as zeros.
        print(f"\n{line}", file=file)
    cost, statuses = capped_batch(tiny_model(folder), source)
    print(f"Lines of a batch: {statuses}, {cost.cpu:.2f} s CPU, {cost.mib:.0f} MiB in all")
    yield statuses == [200, 413, 413, 200]


def others(folder):
    """Adapters' rank, a grammar's time, and the store of responses."""
    config = transformers.AutoConfig.from_pretrained(model := tiny_model(folder))

    def adapter(_, rank):
        return {
            "lora_name": f"r{rank}",
            "lora_path": save_adapter(folder / f"{rank}", config, rank),
        }

    rank = Limit("adapter rank", 16, ("/v1/load_lora_adapter",), adapter, "max_lora_rank")
    flags = "--enable-lora", "--guided-decoding-backend", "lm-format-enforcer"  # It can be slow.
    variables = "VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"
    with capped_server(model, *flags, **dict.fromkeys(variables, "1")) as server:
        yield from try_limits(server, [rank])
        body, flag = request(COMPLETIONS, guided_regex="(a|b)*a(a|b){30}"), "grammar-compile"
        yield attempt(server, "compile seconds", COMPLETIONS, body, 400, flag, cpu=20)
        tools = [{"type": "function", "name": "f", "description": "x" * 30 * MIB}]
        body = request(RESPONSES, tools=tools, tool_choice="none")  # A response repeats them.
        ids = [json.loads(server.ask(RESPONSES, body)[1])["id"] for _ in range(9)]
        kept = [server.ask(f"{RESPONSES}/{each}")[0] for each in ids]
        print(f"Nine stored responses of 30 MiB: {kept}")
        yield kept == [404] + [200] * 8


GROUPS = {
    group.__name__: group for group in (text, connections, queue, embeddings, images, batch, others)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"Default: {' '.join(GROUPS)}")
    if set(names := parser.parse_args().groups or GROUPS) - set(GROUPS):
        parser.error(f"the groups are {', '.join(GROUPS)}")
    wrong = total = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            results = list(GROUPS[name](Path(folder)))
        print(f"{name}: {sum(results)} of {len(results)} checks passed.", flush=True)
        wrong, total = wrong + results.count(False), total + len(results)
    print(f"{wrong} of {total} checks failed.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
