import socket
from concurrent.futures import ThreadPoolExecutor
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
import requests

from support.checkpoints import copy_checkpoint
from support.servers import COMPLETIONS, ENDLESS, Server, events, has_ended, join, wait_for


def assert_all_gone(server):
    wait_for(lambda: all(map(has_ended, server.children())), 15)
    server.process.wait(15)
    assert "Traceback" not in server.log
    if url := getattr(server, "url", None):
        socket.create_server(("127.0.0.1", int(url.rpartition(":")[2]))).close()


def rest_of(lines):
    return events(b"".join(line + b"\n" for line in lines))


@pytest.mark.parametrize("signal", [SIGKILL, SIGTERM, SIGINT])
def test_a_signal_while_loading(model, signal, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    with Server(model, env={"VLLM_RPC_BASE_PATH": str(folder)}) as server:
        wait_for(lambda: any(child.num_threads() > 1 for child in server.children()))
        server.process.send_signal(signal)
        assert_all_gone(server)
        assert "Serving on" not in server.log and not list(folder.iterdir())


@pytest.mark.parametrize(
    ("signal", "status"),
    [
        (SIGKILL, -SIGKILL),
        pytest.param(SIGTERM, 0, marks=pytest.mark.slow),
        pytest.param(SIGINT, 0, marks=pytest.mark.slow),
    ],
)
def test_a_signal_while_idle(model, signal, status):
    with Server(model) as server:
        server.ready().complete(guided_regex="a")
        assert len(server.children()) == 2  # The engine, and its helper for grammars.
        server.process.send_signal(signal)
        assert_all_gone(server)
        assert server.process.returncode == status


@pytest.mark.thorough
def test_kill_while_busy(model):
    with Server(model) as server, server.ready().open_stream() as lines:
        assert next(lines) and server.children()
        server.process.kill()
        assert_all_gone(server)


@pytest.mark.thorough
def test_term_drains_until_an_interrupt(model):
    with (
        Server(model, "--shutdown-timeout", 500) as server,
        server.ready().open_stream() as endless,
        server.open_stream(max_tokens=1000, return_token_ids=True) as finite,
    ):
        assert server.children()
        server.process.terminate()
        wait_for(lambda: "Waiting for connections" in server.log)
        [choice] = join(rest_of(finite))
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (1000, "length")
        with pytest.raises(requests.ConnectionError):
            server.get("/health")
        assert server.process.poll() is None
        server.process.send_signal(SIGINT)
        assert "shut down" in rest_of(endless)[-1]["error"]["message"]
        assert_all_gone(server)


@pytest.mark.thorough
def test_draining_has_an_end_even_for_a_stuck_client(model):
    with Server(model, "--shutdown-timeout", 0.5) as server, server.ready().open_stream() as lines:
        assert server.children()
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as stuck:
            stuck.sendall(b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")
            server.get("/health")
            server.process.terminate()
            assert "error" in rest_of(lines)[-1]
            assert_all_gone(server)
        assert server.process.returncode == 0


def test_a_dead_engine_fails_health_and_every_request(model):
    with (
        Server(model) as server,
        server.ready().open_stream() as lines,
        ThreadPoolExecutor() as pool,
    ):
        whole = pool.submit(server.post, COMPLETIONS, ENDLESS)
        wait_for(lambda: server.metric("num_requests_running") == 2)
        server.children()[0].kill()
        assert rest_of(lines)[-1]["error"]["code"] == 500
        assert whole.result().json()["error"]["type"] == "InternalServerError"
        assert server.get("/health").status_code == 503
        assert server.post(COMPLETIONS, ENDLESS | {"stream": True}).status_code == 500
        assert server.metric("num_requests_running") == 0
        assert_all_gone(server)  # By itself, so that it is restarted.
        assert server.process.returncode == 1 and "signal 9" in server.log


@pytest.mark.thorough
def test_a_broken_checkpoint_never_reports_healthy(tmp_path):
    folder = copy_checkpoint(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with Server(folder) as server:
        assert server.process.wait(300) == 1
        assert "vllm serve: error:" in server.log and "model.safetensors" in server.log
        assert "Serving on" not in server.log and "Traceback" not in server.log
