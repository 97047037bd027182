"""Who can reach a server. No slip in its settings opens it."""

import socket

import pytest

from support.servers import wait_for
from vllm.utils import FlexibleArgumentParser
from vllm_serve.commands import serve

LISTS = "allowed-origins", "allowed-methods", "allowed-headers"
TEXTS = "api-key", "host", "uds", "middleware", "ssl-certfile", "ssl-keyfile", "ssl-ca-certs"
TEXTS += "allowed-media-domains", "allowed-local-media-path"


@pytest.fixture
def refusal(vllm, tmp_path):
    """Why a server doesn't start. Its port is taken, so that it gets no further than binding."""

    def run(*words, config=None, model=("/absent",)):
        if config is not None:
            (tmp_path / "c.yaml").write_text(config)
            words = "--config", tmp_path / "c.yaml", *words
        with socket.create_server(("127.0.0.1", 0)) as taken:
            status, _, errors = vllm("serve", *model, "--port", taken.getsockname()[1], *words)
        assert status
        return errors.splitlines()[-1]

    return run


def test_with_no_key_only_this_machine_can_connect(server):
    assert server.url.startswith("http://127.0.0.1:")
    wait_for(lambda: "Only this machine can connect" in server.log, 10)
    assert "--api-key, or --host 0.0.0.0" in server.log


@pytest.mark.parametrize(
    ("flags", "variables", "host"),
    [
        ("", {}, "127.0.0.1"),
        ("", {"VLLM_DEFAULT_HOST": ""}, "127.0.0.1"),
        ("--api-key k", {}, "0.0.0.0"),
        ("", {"VLLM_API_KEY": "k"}, "0.0.0.0"),
        ("", {"VLLM_DEFAULT_HOST": "0.0.0.0"}, "0.0.0.0"),
        ("--api-key k --host 127.0.0.1", {"VLLM_DEFAULT_HOST": "0.0.0.0"}, "127.0.0.1"),
    ],
)
def test_the_address(refusal, monkeypatch, flags, variables, host):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert f"Can't listen on {host}:" in refusal(*flags.split())


@pytest.mark.parametrize("name", [*TEXTS, *LISTS])
def test_an_empty_guard_is_refused(refusal, name):
    for value in "", "null", "''", "[]", "[a, ' ']", "#Xy9", "# later":
        assert f"line 2: {name} is empty" in refusal(config=f"seed: 1\n{name}: {value}\n")
    for value in ("[]", "null", '[""]') if name in LISTS else ("", " "):
        assert f"--{name} is empty" in refusal(f"--{name}", value)


@pytest.mark.parametrize(
    ("key", "phrase"),
    [
        ("", "is empty"),
        (" \n", "is empty"),
        ("Xy9\nXy8", "has a line break"),
        ("\ufeffXy9", "has a line break or an invisible character"),
        *((text, "is a placeholder") for text in ("${Xy9}", "$(Xy9)", "{{ .Values.Xy9 }}")),
    ],
)
def test_what_is_no_key(refusal, monkeypatch, key, phrase):
    assert f"--api-key {phrase}" in refusal("--api-key", key)
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert f"VLLM_API_KEY {phrase}" in (message := refusal()) and "Xy9" not in message


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ("api-key: #Xy9", "Put its value in quotes"),
        ("hf-token: #Xy9", "Put its value in quotes"),
        ("api-key: &Xy9", "api-key is empty"),
        ("api-key:\n  - #Xy9", "api-key is empty"),
        ("api-key: {Xy9}", "must be text"),
        ("api-key: @Xy9", "line 1"),
        ("hf-overrides:\n  a: 1\n  api_key: Xy9", "has api_key within its value"),
        ("hf-overrides:\n  api-key: Xy9", "has api-key within its value"),
        ("chat-template: |\r\n  {{ a }}\r\n  ssl-certfile: Xy9", "has ssl-certfile within"),
        ("served-model-name: a\n api-key:Xy9", "has api-key within its value"),
    ],
)
def test_a_key_that_yaml_would_lose(refusal, config, phrase):
    assert phrase in (message := refusal(config=config)) and "Xy9" not in message


def test_a_key_that_the_command_line_would_lose(refusal, tmp_path):
    assert "--config is empty" in refusal("--config", "")
    assert "must hold lines" in refusal(config="")
    (tmp_path / "other.yaml").write_text("seed: 1")
    assert "given twice" in refusal(f"--config={tmp_path / 'other.yaml'}", config="api-key: k")
    assert "Put MODEL before it" in refusal("--api-key", "k", "org/model", model=())


def test_an_authority_for_clients_is_not_left_unused(refusal):
    assert "--ssl-cert-reqs" in refusal("--ssl-certfile", "s.pem", "--ssl-ca-certs", "ca.pem")


def test_a_key_may_look_like_a_flag(tmp_path):
    (tmp_path / "c.yaml").write_text("api-key: [a, -Oz, --host=0.0.0.0, '#b']")
    serve.add_arguments(parser := FlexibleArgumentParser())
    args = parser.parse_args(["--config", str(tmp_path / "c.yaml")])
    assert (args.api_key, args.host) == (["a", "-Oz", "--host=0.0.0.0", "#b"], None)


def test_a_key_may_be_any_text(guarded):
    for key, status in ("-“voilà", 200), ("-“voil", 401):
        headers = {"Authorization": f"Bearer {key}".encode()}
        assert guarded.get("/v1/models", headers=headers).status_code == status
