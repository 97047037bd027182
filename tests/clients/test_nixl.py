"""One engine prefills and another decodes, through NIXL itself."""

import socket
from contextlib import contextmanager
from itertools import count

import pytest

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import oracle
from vllm.exceptions import VLLMValidationError
from vllm.testing.connectors import settle

pytestmark = pytest.mark.clients

SEEDS = count()


@pytest.fixture(scope="module", autouse=True)
def _any_port():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "0")
        yield


def engine(family="llama", **arguments):
    usual = {
        "kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"},
        "kv_transfer_peers": ["127.0.0.1"],
        "kv_offloading_size": 0.01,
        "block_size": 16,
    }
    return start(checkpoint(family), **usual | arguments)


@contextmanager
def pair(family="llama", **arguments):
    with engine(family, **arguments) as prefill, engine(family, **arguments) as decode:
        yield prefill, decode
        for llm in prefill, decode:
            settle(llm)
            assert llm.llm_engine.stats().cache_usage == 0


@pytest.fixture(scope="module")
def engines():
    with pair() as both:
        yield both


def prefilled(llm, length=100):
    (prompt,) = random_prompts(length, seed=next(SEEDS))
    params = greedy(1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    return prompt, llm.generate([prompt], params, use_tqdm=False)[0].kv_transfer_params


def fetched(llm, prompt, source, family="llama", tolerance=1e-3):
    params = greedy(8, logprobs=1, extra_args={"kv_transfer_params": source})
    (output,) = llm.generate([prompt], params, use_tqdm=False)
    oracle(checkpoint(family)).check(output, tolerance)
    return output.num_cached_tokens


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("gemma2", {}),
        ("jamba", {}),
        ("deepseek-v3", {"enable_prefix_caching": False}),
    ],
)
def test_the_decoder_computes_only_the_last_block(family, arguments):
    with pair(family, **arguments) as (prefill, decode):
        assert fetched(decode, *prefilled(prefill), family) == 96
        assert fetched(decode, *prefilled(prefill, 96), family) == 80


@pytest.mark.parametrize(
    ("family", "ranks", "hit"),
    [
        ("gemma2", {"tensor_parallel_size": 2}, 96),
        ("jamba", {"pipeline_parallel_size": 2}, 96),
        ("jamba", {"tensor_parallel_size": 2}, 0),
    ],
)
def test_servers_may_differ_in_their_ranks(family, ranks, hit):
    with engine(family) as one, engine(family, **ranks) as several:
        assert fetched(several, *prefilled(one), family) == hit
        assert fetched(one, *prefilled(several), family) == hit


def test_a_prefill_engine_that_has_gone_is_a_miss(engines):
    with engine() as prefill:
        assert fetched(engines[1], *prefilled(prefill)) == 96
        prompt, source = prefilled(prefill)
    assert fetched(engines[1], prompt, source) == 0


def test_a_prefill_engine_that_never_answers_is_a_miss(engines, monkeypatch):
    monkeypatch.setattr("vllm_distributed.connectors.side_channel.ANSWER_SECONDS", 0.2)
    prompt, source = prefilled(engines[0])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert fetched(engines[1], prompt, source | {"remote_port": silent.getsockname()[1]}) == 0


def test_blocks_that_were_not_held_to_the_end_are_a_miss(engines, monkeypatch):
    from vllm_distributed.connectors import side_channel

    def all_but_the_last(connection, message, send=side_channel.send_frame):
        if not message and connection.getsockname()[1] == source["remote_port"]:
            raise ConnectionError
        send(connection, message)

    prompt, source = prefilled(engines[0])
    monkeypatch.setattr(side_channel, "send_frame", all_but_the_last)
    assert fetched(engines[1], prompt, source) == 0


def test_another_prompt_engine_or_cache_type_is_a_miss(engines):
    prefill, decode = engines
    prompt, source = prefilled(prefill)
    assert fetched(decode, prompt[::-1], source) == 0
    assert fetched(decode, prompt, source | {"remote_engine_id": "other"}) == 0
    with engine(kv_cache_dtype="fp8") as other:
        assert fetched(decode, *prefilled(other)) == 0


def test_a_peer_that_the_flag_leaves_out_is_not_dialled(engines):
    prompt, source = prefilled(engines[0])
    before = engines[1].llm_engine.stats().connector["nixl_num_failed_transfers"]
    with socket.create_server(("127.0.0.2", 0)) as bystander:
        host, port = bystander.getsockname()
        assert fetched(engines[1], prompt, source | {"remote_host": host, "remote_port": port}) == 0
        bystander.setblocking(False)
        with pytest.raises(BlockingIOError):
            bystander.accept()
    assert engines[1].llm_engine.stats().connector["nixl_num_failed_transfers"] == before + 1


@pytest.mark.parametrize(
    "change",
    [
        {"remote_port": 2**70},
        {"remote_host": None},
        {"remote_ranks": [[1]]},
        {"do_remote_decode": "x"},
    ],
)
def test_bad_params_are_refused_by_name(engines, change):
    prompt, source = prefilled(engines[0], 20)
    with pytest.raises(VLLMValidationError, match=f"kv_transfer_params.{next(iter(change))}"):
        fetched(engines[1], prompt, source | change)
