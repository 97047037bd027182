"""Real servers on loopback, and short ways to call them."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests
from prometheus_client.parser import text_string_to_metric_families

VLLM = [sys.executable, "-m", "vllm"]
ON_CPU = ["--device", "cpu", "--dtype", "float32", "--kv-cache-memory-bytes", "128M"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}  # The server and the tests share the cores.

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "hello"}]
ENDLESS = {"prompt": "hello", "max_tokens": 130_000, "ignore_eos": True}


class Server:
    def __init__(self, *flags, command=(*VLLM, "serve"), env=None, host="127.0.0.1"):
        place = ["--port", "0", *(["--host", host] if host else [])]
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it lasts as long as this)
        self.process = subprocess.Popen(
            [*command, *ON_CPU, *place, *map(str, flags)],
            stdout=self._log,
            stderr=self._log,
            env=os.environ | ENVIRONMENT | (env or {}),
        )
        self.http = requests.Session()
        self.http.trust_env = False
        self._seen = []

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        for process in self.children(), [self.process]:
            for each in process:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def ready(self):
        wait_for(lambda: "Serving on" in self.log or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"Serving on (\S+)", self.log)[1]
        return self

    def children(self):
        """All that it has had whenever this was called."""
        with suppress(psutil.NoSuchProcess):
            now = psutil.Process(self.process.pid).children(recursive=True)
            self._seen += [child for child in now if child not in self._seen]
        return self._seen

    def get(self, path, **how):
        return self.http.get(self.url + path, timeout=120, **how)

    def post(self, path, body=None, headers=None, **how):
        """`body` may hold NaN, or be the bytes to send."""
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": "application/json", **(headers or {})}
        return self.http.post(self.url + path, data=data, headers=headers, timeout=120, **how)

    def json(self, path, **body):
        response = self.post(path, body)
        assert response.status_code == 200, response.text
        return strict_json(response.content)

    def complete(self, prompt="hello", **body):
        return self.json(COMPLETIONS, **{"prompt": prompt, "temperature": 0, **body})

    def chat(self, messages=HELLO, **body):
        return self.json(CHAT, **{"messages": messages, "temperature": 0, "max_tokens": 8, **body})

    def stream(self, path, **body):
        response = self.post(path, {"temperature": 0, **body, "stream": True})
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/event-stream")
        return events(response.content)

    @contextmanager
    def open_stream(self, **body):
        """The lines of a completion that is under way, on a connection that closes afterwards."""
        with self.post(COMPLETIONS, {**ENDLESS, **body, "stream": True}, stream=True) as response:
            assert response.status_code == 200, response.text
            yield response.iter_lines(chunk_size=None)

    def samples(self):
        families = text_string_to_metric_families(self.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        [value] = [
            sample.value
            for sample in self.samples()
            if sample.name == f"vllm:{name}" and labels.items() <= sample.labels.items()
        ]
        return value

    def is_idle(self):
        gauges = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
        return not any(map(self.metric, gauges)) and not self.get("/load").json()["server_load"]


def strict_json(data):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(data.decode(), parse_constant=refuse)


def events(data):
    """A whole stream's chunks. It must end with the done marker."""
    *blocks, done, end = (block for block in data.split(b"\n\n") if not block.startswith(b":"))
    assert (done, end) == (b"data: [DONE]", b"")
    assert all(block.startswith(b"data: ") for block in blocks)
    return [strict_json(block[6:]) for block in blocks]


def join(chunks):
    """The choices that a stream adds up to, in the form of a whole reply's."""
    choices = {}
    for part in (part for chunk in chunks for part in chunk["choices"]):
        choice = choices.setdefault(part["index"], {})
        assert not choice.get("finish_reason")
        _add(choice, {"message" if key == "delta" else key: x for key, x in part.items()})
    return [choices[index] for index in sorted(choices)]


def essence(value):
    """Without what is empty, and without calls' ids and places, which only a stream has."""
    if isinstance(value, list):
        return [essence(item) for item in value]
    if not isinstance(value, dict):
        return value
    dropped = ("id", "index") if "function" in value else ()
    return {k: essence(x) for k, x in value.items() if x not in (None, "", []) and k not in dropped}


def _add(total, part):
    for key, value in part.items():
        if key == "tool_calls":
            calls = total.setdefault(key, [])
            for call in value:
                calls += [{}] * (call["index"] == len(calls))
                _add(calls[call["index"]], call)
        elif isinstance(value, dict):
            total[key] = _add(total.get(key) or {}, value)
        elif isinstance(value, str | list) and total.get(key):
            total[key] = total[key] + value
        elif value is not None:
            total[key] = value
    return total


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
