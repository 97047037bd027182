"""What the serving benchmarks share: a server on a free loopback port, and a timed run on it."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

VLLM = [sys.executable, "-m", "vllm"]


@contextmanager
def local_server(
    flags: list[str], env: dict[str, str] | None = None, log: Any = None
) -> Iterator[tuple[int, int]]:
    """Yields the port and the process id, once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    own = ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    command = [*VLLM, "serve", *own, "--disable-uvicorn-access-log", *flags]
    env = {name: x for name, x in (env or os.environ).items() if name != "VLLM_API_KEY"}
    with subprocess.Popen(command, env=env, stdout=log, stderr=log) as server:
        try:
            while not _is_listening(port):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.1)
            yield port, server.pid
        finally:
            server.terminate()


def bench(*words: str) -> dict[str, Any]:
    """Run `vllm bench WORDS`, and return its result."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "result.json"
        subprocess.run([*VLLM, "bench", *words, "--output-json", str(path)], check=True)
        return json.loads(path.read_text())


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads, in the kernel too."""
    return sum(psutil.Process(pid).cpu_times()[:2])


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
