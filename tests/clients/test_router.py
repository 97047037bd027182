"""The real `vllm-router`, in front of two replicas, and of a prefill and a decode server."""

import json
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import count

import pytest
import requests

from support.checkpoints import checkpoint, random_prompts
from support.engines import start
from support.servers import CHAT, COMPLETIONS, Server, events, join, wait_for
from vllm import SamplingParams

pytestmark = pytest.mark.clients

FLAGS = [
    *["--served-model-name", "tiny", "--block-size", "16", "--kv-offloading-size", "0.01"],
    *["--kv-transfer-peers", "127.0.0.0/8", "--kv-transfer-config"],
    '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}',
]
NUMBERS = count()


@pytest.fixture(scope="module")
def servers():
    with ExitStack() as stack:
        environment = {"VLLM_NIXL_SIDE_CHANNEL_PORT": "0"}
        both = []
        for port in free_port(), free_port():
            config = json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}"})
            server = Server(checkpoint(), *FLAGS, "--kv-events-config", config, env=environment)
            both.append(stack.enter_context(server))
            server.events = f"tcp://127.0.0.1:{port}"
        yield [server.ready() for server in both]
        assert all("Traceback" not in server.log for server in both)


@pytest.fixture(scope="module")
def alone():
    with start() as llm:
        yield llm


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def router(*flags):
    url = f"http://127.0.0.1:{(port := free_port())}"
    own = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --policy round_robin"
    own += f" --prometheus-port {free_port()} --worker-startup-check-interval 1 --log-level warning"
    command = [sys.executable, "-m", "vllm_router.launch_router", *own.split(), *flags]

    def is_up():
        assert process.poll() is None
        with suppress(requests.ConnectionError):
            return requests.get(f"{url}/health", timeout=30).ok

    with subprocess.Popen(command) as process:
        try:
            wait_for(is_up)
            yield url
        finally:
            process.kill()


def check_answers(url, alone):
    """Of new prompts: whole, streamed, and as a chat."""
    greedy, params = (
        {"model": "tiny", "temperature": 0, "max_tokens": 12},
        SamplingParams(temperature=0, max_tokens=12),
    )
    whole, streamed, asked = (f"{next(NUMBERS)} is a number. " * 12 for _ in range(3))

    def post(path, **body):
        response = requests.post(url + path, json=greedy | body, timeout=120)
        assert response.status_code == 200, response.text
        return response

    messages = [{"role": "user", "content": asked}]
    expected = [*alone.generate([whole, streamed], params), *alone.chat(messages, params)]
    assert [output.outputs[0].text for output in expected] == [
        post(COMPLETIONS, prompt=whole).json()["choices"][0]["text"],
        join(events(post(COMPLETIONS, prompt=streamed, stream=True).content))[0]["text"],
        post(CHAT, messages=messages).json()["choices"][0]["message"]["content"],
    ]
    return [len(output.prompt_token_ids) for output in expected]


def test_cache_events_lead_a_prompt_to_the_replica_that_has_it(servers):
    flags = ["--policy", "kv_aware", "--kv-event-model", "tiny", "--worker-urls"]
    flags += [server.url for server in servers]
    flags += [f"--kv-event-source={server.url}={server.events}" for server in servers]
    streak = 0

    def follows():
        """It knows nothing of what came before it subscribed, or is still on its way."""
        nonlocal streak
        holder = servers[(number := next(NUMBERS)) // 2 % 2]
        (prompt,) = random_prompts(200, seed=number)
        holder.complete(prompt, max_tokens=1)
        time.sleep(0.1)
        before = holder.metric("prefix_cache_hits_total")
        body = {"model": "tiny", "prompt": prompt, "max_tokens": 1}
        assert requests.post(url + COMPLETIONS, json=body, timeout=120).ok
        streak = streak + 1 if holder.metric("prefix_cache_hits_total") > before else 0
        assert number < 100
        return streak == 12

    with router(*flags) as url:
        wait_for(follows)


def test_split_prefill_and_decode_and_then_replicas_of_which_one_is_killed(servers, alone):
    first, second = servers
    generated = first.metric("generation_tokens_total")
    with router("--vllm-pd-disaggregation", "--prefill", first.url, "--decode", second.url) as url:
        lengths = check_answers(url, alone)
    # Chats share the start of their template, which no earlier request had.
    hits = sum((length - 1) // 16 * 16 for length in lengths)
    assert second.metric("external_prefix_cache_hits_total") == hits > 0
    assert first.metric("generation_tokens_total") == generated + len(lengths)
    wait_for(lambda: first.is_idle() and second.is_idle())

    with router("--worker-urls", first.url, second.url) as url:
        before = [server.metric("prompt_tokens_total") for server in servers]
        check_answers(url, alone)
        assert all(
            x.metric("prompt_tokens_total") > n for x, n in zip(servers, before, strict=True)
        )

        prompt = "This one's prefill server dies before it is decoded. " * 3
        asked = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        source = first.complete(prompt, **asked)["kv_transfer_params"]
        for process in *first.children(), first.process:
            process.kill()
        first.process.wait()
        check_answers(url, alone)

    expected = alone.generate(prompt, SamplingParams(temperature=0))[0].outputs[0].text
    assert second.complete(prompt, kv_transfer_params=source)["choices"][0]["text"] == expected
    assert second.metric("nixl_num_failed_transfers_total") == 1
    wait_for(second.is_idle)
