"""A tiny model's server under a memory cap, and what a piece of work costs it. Linux only."""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path

import psutil
import transformers
from local_server import VLLM, local_server

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 131_072
CAP = 4 * 2**30  # For each process's heap and other private memory.
ENGINE = ["--load-format", "dummy", "--device", "cpu", "--kv-cache-memory-bytes", "256M"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}  # A thread that waits uses CPU time.
IMAGE_TOKEN = "<filename>"  # One of the tokenizer's own.


def tiny_model(folder, images=False):
    """No weights, and a real tokenizer. With a window, its arithmetic is linear in the length."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    sizes |= {"num_hidden_layers": 2}
    config = transformers.MistralConfig(
        **sizes,
        architectures=["MistralForCausalLM"],
        num_key_value_heads=1,
        sliding_window=64,
        vocab_size=len(tokenizer),
        max_position_embeddings=CONTEXT,
    )
    if images:
        config = transformers.LlavaConfig(
            architectures=["LlavaForConditionalGeneration"],
            text_config=config,
            vision_config=transformers.CLIPVisionConfig(**sizes, image_size=8, patch_size=4),
            image_token_index=tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
        )
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    if images:
        Path(folder, "preprocessor_config.json").write_text('{"size": 8, "crop_size": 8}')
    return str(folder)


@dataclass
class Cost:
    cpu: float = 0  # Seconds, in all of the server's processes.
    mib: float = 0  # How far their resident memory rose.
    pause: float = 0  # The longest wait for /health, in seconds.


class Server:
    def __init__(self, port, pid):
        self.port, self._process = port, psutil.Process(pid)

    def send(self, path, body=None):
        """A connection on which the request is under way. With no body, it is a GET."""
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection = HTTPConnection("127.0.0.1", self.port, timeout=300)
        with suppress(BrokenPipeError, ConnectionResetError):  # A refusal may come first.
            method = "GET" if body is None else "POST"
            connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection

    def ask(self, path, body=None):
        connection = self.send(path, body)
        try:
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        finally:
            connection.close()

    def processes(self):
        return [self._process, *self._process.children(recursive=True)]

    @contextmanager
    def measure(self, watch=True):
        cost, done = Cost(), threading.Event()

        def poll():
            while watch and not done.wait(0.05):
                start = time.monotonic()
                self.ask("/health")
                cost.pause = max(cost.pause, time.monotonic() - start)

        for process in (measured := self.processes()):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Forgets the peak.
        cpu, mib = self._cpu(), sum(map(peak_mib, measured))
        (poller := threading.Thread(target=poll)).start()
        try:
            yield cost
        finally:
            done.set()
            poller.join()
        cost.cpu, cost.mib = self._cpu() - cpu, max(sum(map(peak_mib, measured)) - mib, 0)

    def _cpu(self):
        return sum(sum(process.cpu_times()[:4]) for process in self.processes())


def peak_mib(process):
    with suppress(OSError, TypeError):  # It has ended.
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1024
    return 0


def cap(pid):
    resource.prlimit(pid, resource.RLIMIT_DATA, (CAP, CAP))


def capped_batch(model, source):
    """The cost of `vllm run-batch`, with the peak of its larger process, and each line's status."""
    target = source.with_suffix(".out")
    command = [*VLLM, "run-batch", "-i", source, "-o", target, "--model", model, *ENGINE]
    quiet = {"VLLM_LOGGING_LEVEL": "WARNING"}
    process = subprocess.Popen(command, env=os.environ | ENVIRONMENT | quiet)
    cap(process.pid)
    _, process.returncode, usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(f"The batch {source.name} failed.")
    with target.open() as results:
        statuses = [json.loads(line)["response"]["status_code"] for line in results]
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024), statuses


@contextmanager
def capped_server(model, *flags, **variables):
    with tempfile.TemporaryFile("w+") as log:
        flags = [model, *ENGINE, "--disable-log-stats", *map(str, flags)]
        try:
            with local_server(flags, os.environ | ENVIRONMENT | variables, log) as (port, pid):
                server = Server(port, pid)
                for process in server.processes():
                    cap(process.pid)
                yield server
        except BaseException:
            log.seek(0)
            print(log.read()[-5000:], file=sys.stderr)
            raise
