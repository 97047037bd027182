"""A trainer's calls to a server."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from support.manual import blocks
from support.oracle import oracle
from support.reloading import disturb, tensors_of
from support.servers import COMPLETIONS, Server, wait_for
from support.training import NORM, sender
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient
from vllm.utils.network_utils import get_open_port
from vllm_serve import training_routes

pytestmark = pytest.mark.thorough

PROMPT = list(range(5, 45))
KEY = "sesame"


@pytest.fixture(scope="module")
def trained(model):
    """It starts on random weights."""
    flags = ["--load-format", "dummy", "--api-key", KEY, "--hf-token", "hidden-token"]
    flags += ["--weight-transfer-config", '{"backend": "nccl"}', "--enable-prompt-tokens-details"]
    flags += ["--worker-extension-cls", "support.training.Extension"]
    env = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": str(Path(__file__).parents[1])}
    with Server(model, *flags, env=env) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server.ready()


@pytest.fixture
def trainer(trained, model):
    trainer = sender(HTTPVLLMWeightSyncClient(trained.url, api_key=KEY), tensors_of(model))
    trainer.send_weights()
    yield trainer
    trained.json("/abort_requests")
    trained.json("/resume")


def check(server, model):
    """That it answers as Transformers does with the model's files."""
    reply = server.complete(
        PROMPT, max_tokens=4, logprobs=0, return_token_ids=True, ignore_eos=True
    )
    tokens = reply["choices"][0]["token_ids"]
    rows = oracle(model).logprobs(PROMPT + tokens)[len(PROMPT) - 1 :]
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=False)]
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def in_flight(server, pool, tokens):
    started = pool.submit(
        server.post, COMPLETIONS, {"prompt": PROMPT, "max_tokens": tokens, "ignore_eos": True}
    )
    wait_for(lambda: server.metric("num_requests_running") == 1 or started.done())
    return started


def test_the_routes_need_the_switch_and_the_key(trained, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    routes = training_routes.routes(mock.Mock()).routes
    assert {"/pause", "/update_weights", "/server_info"} < {route.path for route in routes}
    for route in routes:
        (method,), url = route.methods, trained.url + route.path
        assert trained.http.request(method, url, headers={"Authorization": None}).status_code == 401
    monkeypatch.delenv("VLLM_SERVER_DEV_MODE")
    assert not training_routes.routes(mock.Mock()).routes


def test_what_a_trainer_asks_first(trained):
    assert trained.get("/get_world_size").json() == {"world_size": 1}
    config = trained.get("/server_info?config_format=json").json()["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "nccl"} and config["lora_config"] is None
    assert config["model_config"]["dtype"] == "torch.float32"
    shown = trained.get("/server_info").text
    assert "float32" in shown and "hidden-token" not in shown and KEY not in shown


def test_calls_into_workers(trained):
    results = trained.json("/collective_rpc", method="whoami", kwargs={"greeting": "I am"})
    assert results == {"results": ["I am 0 of 1"]}
    assert refusal(trained.post("/collective_rpc", {"method": "fail"})) == (
        424,
        "KeyError: 'planted'",
    )
    for body in {"method": "__class__"}, {"method": "whoami", "args": [1, 2]}, {"method": 3}, []:
        assert trained.post("/collective_rpc", body).status_code == 400


def test_bad_updates_change_nothing(trained, trainer, model):
    assert check(trained, model) == 0
    good = {"names": [NORM], "dtype_names": ["float32"], "shapes": [[64]]}
    for bad, cause in (
        ({"ipc_handles_pickled": "gAQu"}, "ipc_handles_pickled"),
        ({"dtype_names": ["load"]}, "dtype_names"),
        ({"shapes": [[2**40, 2**20]]}, "has the shape"),
    ):
        trained.json("/start_weight_update")
        status, message = refusal(trained.post("/update_weights", {"update_info": good | bad}))
        assert status == 400 and cause in message
    assert trained.post("/init_weight_transfer_engine", {"init_info": {}}).status_code == 400
    assert check(trained, model) > 0
    trainer.send_weights()
    assert check(trained, model) == 0


def test_a_transfer_that_breaks_off_stops_generation(trained, trainer, model):
    with ThreadPoolExecutor() as pool:
        running = in_flight(trained, pool, 100_000)

        def vanish():
            yield from list(trainer.source.tensors.items())[:2]
            trainer.shutdown()
            raise KeyboardInterrupt

        trainer.source.iter_full = vanish
        with pytest.raises(KeyboardInterrupt):
            trainer.send_weights()
        for response in running.result(), trained.post(COMPLETIONS, {"prompt": "a"}):
            status, message = refusal(response)
            assert status == 503 and "broke off" in message
    assert trained.post("/finish_weight_update").status_code == 409
    assert trained.get("/health").status_code == 200
    sender(trainer.client, tensors_of(model)).send_weights()
    check(trained, model)


@pytest.mark.parametrize("clear_cache", [False, True])
def test_a_kept_request_outlasts_an_update(trained, trainer, model, clear_cache):
    disturb(trainer.source.tensors)
    trainer.send_weights()
    with ThreadPoolExecutor() as pool:
        running = in_flight(trained, pool, 100_000)
        trained.json(f"/pause?mode=keep&clear_cache={clear_cache}")
        assert trained.get("/is_paused").json() == {"is_paused": True}
        queued = pool.submit(check, trained, model)
        trainer.source.tensors = tensors_of(model)
        trainer.send_weights()
        wait_for(lambda: trained.metric("num_requests_waiting") == 1 + clear_cache)
        assert not queued.done() and trained.metric("num_requests_running") == 1 - clear_cache
        trained.json("/resume")
        assert bool(queued.result()) == clear_cache  # It may share only KV of the new weights.
        assert trained.json("/abort_requests")["aborted"] == 1
        assert running.result().json()["choices"][0]["finish_reason"] == "abort"


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_pausing_ends_requests_or_waits_for_them(trained, trainer, mode, reason):
    assert trained.post("/pause?mode=later").status_code == 400
    with ThreadPoolExecutor() as pool:
        running = in_flight(trained, pool, 100_000 if mode == "abort" else 1000)
        trained.json(f"/pause?mode={mode}")
        assert running.result().json()["choices"][0]["finish_reason"] == reason


def test_a_chat_that_is_aborted_before_its_first_token(trained, trainer):
    trained.json("/pause")
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(trained.chat, logprobs=True)
        wait_for(lambda: trained.metric("num_requests_waiting") == 1)
        trained.json("/abort_requests")
        assert queued.result()["choices"][0]["finish_reason"] == "abort"


def test_dropped_weights_are_named(trained, trainer, model):
    assert trained.post("/sleep?level=2").status_code == 200
    assert trained.post("/start_weight_update").status_code == 409
    assert trained.post("/wake_up").status_code == 200
    status, message = refusal(trained.post(COMPLETIONS, {"prompt": "a"}))
    assert status == 503 and "dropped by sleep(level=2)" in message
    trainer.send_weights()
    check(trained, model)


def test_the_manuals_sender(trained, trainer, model):
    disturb(trainer.source.tensors)
    trainer.send_weights()
    code = blocks("training", "python")[1].replace("51216", str(get_open_port()))
    code = code.replace('"http://127.0.0.1:8000"', f"{trained.url!r}, api_key={KEY!r}")
    exec(code, {"policy": oracle(model).model})
    check(trained, model)
