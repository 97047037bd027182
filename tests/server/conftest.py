import resource
import signal
import sys

import pytest
import trustme

from support.checkpoints import save_checkpoint
from support.plugins import site
from support.servers import ENVIRONMENT, Server
from vllm.cli.main import main

DEMO = sys.executable, "-m", "vllm.entrypoints.api_server"  # `vllm serve`, and one more route.

PLUGIN = """
from vllm.api import Answer, CompletionRequest, hookimpl

TOKENS = []

class Sink:
    def record(self, report):
        TOKENS.append(report.generation_tokens)

@hookimpl
def vllm_stats_sinks(engine):
    return [Sink()]

@hookimpl
def vllm_routes(service):
    from fastapi import APIRouter

    router = APIRouter()
    service.public_paths.add("/page")
    router.get("/page")(lambda: "a page")
    router.get("/tokens")(lambda: sum(TOKENS))

    @router.post("/continue")
    def go_on(text: str):
        body = CompletionRequest(prompt=text, max_tokens=3, ignore_eos=True)
        return Answer(service, lambda: service.prepare(body))

    return [router]

async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["x-function"] = "yes"
    return response

class Passing:
    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope.get("path") == "/class":
            scope["path"] = "/version"
        await self.app(scope, receive, send)
"""

# As a Windows editor saves it. The first key would be a number to YAML.
CONFIG = """\ufeff# A deployment
model: {model}
Served_Model_Name: [first, second]
api-key:
  - 0123
  - other-key
  - -“voilà

root-path: /llm/
max-num-seqs: 64
max_num_batched_tokens: 16
max-num-queued-reqs: 8
max-num-queued-tokens: 20k
max-body-bytes: 200k
max-header-bytes: 8K
max-header-seconds: 2
max-body-seconds: 2
middleware: [served_plugin.stamp, served_plugin.Passing]
allowed-origins: ["https://app.example"]
default-chat-template-kwargs:
  mood: calm
reasoning-parser: qwen3
enable-request-id-headers: True
enable-prefix-caching: no
enable-log-requests: true
trust-request-chat-template: yes
sse-keep-alive-interval: 0.05
chat-template: {template}
"""
TEMPLATE = "\ufeff{% for m in messages %}{{ m.content }}\n{% endfor %}{{ mood }}\n\n"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Its context is long, so that a request can outlast a test."""
    return save_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=131072)


@pytest.fixture(scope="package")
def server(model):
    flags = "--tool-call-parser hermes --enable-auto-tool-choice"
    flags += " --enable-prompt-tokens-details --enable-tokenizer-info-endpoint --disable-log-stats"
    env = {"VLLM_SERVER_DEV_MODE": "1"}
    with Server(model, *flags.split(), command=DEMO, env=env, host=None) as server:
        server.ready()
        for process in server.process, *server.children():
            resource.prlimit(process.pid, resource.RLIMIT_DATA, (2**32, 2**32))
        yield server


@pytest.fixture(scope="package")
def guarded(model, tmp_path_factory):
    """Behind TLS, keys and middleware, with a plugin, two rows and a short queue."""
    folder = tmp_path_factory.mktemp("guarded")
    with site(folder) as install:
        install("served_plugin", PLUGIN, {"vllm.plugins.v1.hooks": "served = served_plugin"})
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "s.pem")
    (folder / "t.jinja").write_text(TEMPLATE, newline="\r\n")
    config = CONFIG.format(model=model, template=folder / "t.jinja")
    (folder / "config.yaml").write_text(config, "utf-8", newline="\r\n")
    flags = ["--max_num_seqs", 2, "--config", folder / "config.yaml"]
    flags += ["--ssl-certfile", folder / "s.pem", "--ssl-keyfile", folder / "s.pem"]
    store = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_RESPONSES_STORE_BYTES": "50000"}
    with Server(*flags, env={"PYTHONPATH": str(folder), **store}) as server:
        server.http.verify = str(folder / "ca.pem")
        server.http.headers["Authorization"] = "Bearer 0123"
        yield server.ready()


@pytest.fixture
def vllm(capsys, monkeypatch):
    """Runs a command in this process, and returns its status, output and errors."""
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)

    def run(*words):
        capsys.readouterr()
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            status = main([str(word) for word in words])
        except SystemExit as end:
            status = end.code
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return status, *capsys.readouterr()

    return run
