"""A plugin's routes answer on a real server, behind its key."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any, ClassVar

import pytest

from vllm.testing.case import random_checkpoint

_KEY = "a-key-for-tests"
_START_SECONDS = 300
_CHAT_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


@dataclass
class RouteClient:
    port: int

    def send(self, route: str, body: Any = None, key: str = _KEY) -> tuple[int, str]:
        """The status and text for a route such as "POST /path". `body` is JSON, or bytes."""
        method, path = route.split()
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            connection.request(method, path, data, headers)
            response = connection.getresponse()
            return response.status, response.read().decode()


class RouteSuite:
    """Set `requests`. For tests of your own, the fixture `client` calls a tiny model's server."""

    requests: ClassVar[Mapping[str, Any]]  # From a route, such as "POST /path", to a body or None.
    public: ClassVar[Sequence[str]] = ()  # Those of them that need no key.
    flags: ClassVar[Sequence[str]] = ()  # For `vllm serve`.

    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tmp_path_factory: pytest.TempPathFactory) -> Iterator[RouteClient]:
        folder = tmp_path_factory.mktemp("server")
        model, log = random_checkpoint(folder / "model"), folder / "log"
        (folder / "model/chat_template.jinja").write_text(_CHAT_TEMPLATE)
        command = [sys.executable, "-m", "vllm", "serve", model, f"--api-key={_KEY}"]
        command += ["--host=127.0.0.1", "--port=0", "--kv-cache-memory-bytes=128M", *cls.flags]
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not (ready := re.search(r"Serving on \S+:(\d+)", log.read_text())):
                    assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                    time.sleep(0.1)
                yield RouteClient(int(ready[1]))
            finally:
                server.terminate()

    def test_each_answers(self, client: RouteClient) -> None:
        assert self.requests
        for route, body in self.requests.items():
            status, text = client.send(route, body)
            assert 200 <= status < 300, (route, text)

    def test_only_the_public_ones_take_a_wrong_key(self, client: RouteClient) -> None:
        for route, body in self.requests.items():
            status, _ = client.send(route, body, key="wrong")
            assert (status != 401) == (route in self.public), route

    def test_a_bad_body_is_the_clients_error(self, client: RouteClient) -> None:
        for route, body in self.requests.items():
            if isinstance(body, dict):
                mistyped = {name: {"of": ["another type"]} for name in body}
                bad_bodies: list[Any] = [b"{", [], mistyped]
                for bad in bad_bodies:
                    status, text = client.send(route, bad)
                    assert 400 <= status < 500, (route, bad, text)
        assert client.send("GET /health")[0] == 200
