"""Ranks and replicas as real processes. Each test ends its engine with another kind of death."""

import asyncio
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.adapters import adapter
from support.checkpoints import checkpoint, random_prompts
from support.doomed import FATAL_LENGTH
from support.engines import greedy, start
from support.oracle import oracle
from support.ranks import rank_processes
from support.servers import COMPLETIONS, Server, has_ended, wait_for
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.exceptions import EngineDeadError, VLLMValidationError
from vllm.plugins.kinds import MODELS
from vllm_distributed.processes import Processes

PROMPTS = random_prompts(70, 17, 1, 33)
SECONDS = 20  # Generous, for a busy machine.
IDS = {"max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
UNENDING = {"prompt": "hello", "max_tokens": 500, "n": 64, "ignore_eos": True, "temperature": 1}


def results(llm):
    seeded = SamplingParams(seed=1, max_tokens=8, top_p=0.9, repetition_penalty=1.3, logprobs=1)
    params = [greedy(logprobs=2, prompt_logprobs=1), greedy(), greedy(), seeded]
    return llm.generate(PROMPTS, params, use_tqdm=False)


def check_like_one_rank(llm, family):
    with start(checkpoint(family)) as alone:
        for ours, theirs in zip(results(llm), results(alone), strict=True):
            assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
            oracle(checkpoint(family)).check(ours, greedy=False)


def test_tensor_parallelism_and_a_rank_that_raises(monkeypatch, tmp_path):
    checkpoint()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setitem(MODELS._claims, "LlamaForCausalLM", [])
    MODELS.register("LlamaForCausalLM", "support.doomed:DoomedLlama")
    with start(tensor_parallel_size=2, async_scheduling=True) as llm:
        ranks = rank_processes()
        assert len(ranks) == 2
        listening = [x for rank in ranks for x in rank.net_connections() if x.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
        check_like_one_rank(llm, "llama")
        with pytest.raises(VLLMValidationError, match="logits_processors"):
            llm.generate("a", SamplingParams(logits_processors=[lambda _, logits: logits]))

        with pytest.raises(EngineDeadError, match=r"(?s)Rank 1 failed.*doomed\.py.*planted"):
            llm.generate(random_prompts(FATAL_LENGTH, seed=5), greedy(), use_tqdm=False)
        assert all(map(has_ended, ranks)) and not list(tmp_path.glob("vllm-*"))
        with pytest.raises(EngineDeadError):
            llm.generate("a", greedy(), use_tqdm=False)


@pytest.mark.thorough
def test_expert_parallelism_and_a_rank_that_crashes(monkeypatch):
    kill, noticed = Processes.kill, threading.Event()

    def slow_kill(self):  # The error must wait until the other ranks have ended.
        if not noticed.is_set():
            noticed.set()
            time.sleep(1)
        kill(self)

    monkeypatch.setattr(Processes, "kill", slow_kill)
    with start(checkpoint("mixtral"), tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        check_like_one_rank(llm, "mixtral")
        engine, ranks = llm.llm_engine, rank_processes()
        engine.add_request("open", "a", greedy(400))
        engine.step()
        ranks[1].send_signal(signal.SIGSEGV)
        assert noticed.wait(SECONDS)
        with pytest.raises(EngineDeadError, match=r"(?s)Rank 1 .* signal 11.*rank\.py.* in main"):
            while engine.has_unfinished_requests():
                engine.step()
        assert all(map(has_ended, ranks))


def check_served(server, prompts):
    replies = ThreadPoolExecutor().map(lambda x: server.complete(x, **IDS), prompts)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["choices"][0]["token_ids"] == oracle(checkpoint()).greedy(prompt, 4)


def check_death(server, victim, cause):
    """With two streams open."""
    children = server.children()
    with server.open_stream(**UNENDING) as one, server.open_stream(**UNENDING) as other:
        victim.kill()
        killed = time.monotonic()
        for lines in one, other:
            assert b'"error"' in b"".join(lines)[-400:]
    assert time.monotonic() - killed < SECONDS
    assert server.get("/health").status_code == 503
    assert server.post(COMPLETIONS, UNENDING).status_code == 500
    wait_for(lambda: all(map(has_ended, children)), SECONDS)
    assert cause in server.log


@pytest.mark.thorough
def test_a_served_pipeline_and_a_rank_that_is_killed():
    with Server(checkpoint(), "-pp", 2) as server:
        check_served(server.ready(), PROMPTS)
        victim = rank_processes(server.process.pid)[0]
        check_death(server, victim, f"Rank 0 (process {victim.pid}) was ended by signal 9")


@pytest.mark.thorough
def test_replicas_and_one_that_is_killed():
    def each(metric):
        return [server.metric(metric, engine=str(replica)) for replica in range(2)]

    with Server(checkpoint(), "-dp", 2) as server:
        server.ready()
        # Strangers take turns, and a prompt that comes again finds its cache.
        first, second = random_prompts(65, 49, seed=1)
        for prompt in first, second, second, first, first:
            check_served(server, [prompt])
        assert each("prefix_cache_hits_total") == [2 * 64, 48]
        assert each("generation_tokens_total") == [3 * 4, 2 * 4]
        # Unless its replica is busy.
        with server.open_stream(**UNENDING | {"prompt": first}):
            check_served(server, [first])
            assert each("prompt_tokens_total")[1] == 2 * 49 + 65
        wait_for(lambda: each("num_requests_running") == [0, 0])
        check_served(server, PROMPTS)
        reply = server.complete(PROMPTS, **IDS)  # One request, for both.
        assert [choice["token_ids"] for choice in reply["choices"]] == [
            oracle(checkpoint()).greedy(prompt, 4) for prompt in PROMPTS
        ]
        check_death(server, server.children()[1], "ended by signal 9")


@pytest.mark.slow
def test_replicas_of_two_ranks_and_a_death_while_idle():
    with Server(checkpoint(), "-dp", 2, "-tp", 2) as server:
        check_served(server.ready(), PROMPTS)
        children, ranks = server.children(), rank_processes(server.process.pid)
        assert len(ranks) == 4
        ranks[-1].kill()
        assert server.process.wait(SECONDS) == 1
        assert all(map(has_ended, children)) and "was ended by signal 9" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("loading", [False, True])
def test_ranks_end_with_their_server(loading):
    with Server(checkpoint(), "-tp", 2, "-pp", 2) as server:
        wait_for(lambda: len(rank_processes(server.process.pid)) == 4, 300)
        if not loading:
            check_served(server.ready(), PROMPTS)
        children = server.children()
        server.process.kill()
        wait_for(lambda: all(map(has_ended, children)), SECONDS)


@pytest.mark.slow
def test_every_replica_takes_an_adapter_and_drops_it():
    request, reference = adapter()
    settings = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**24}
    args = AsyncEngineArgs(checkpoint(), data_parallel_size=2, enable_lora=True, **settings)

    async def last(engine, number):
        outputs = engine.generate(PROMPTS[number], greedy(logprobs=1), str(number), request)
        return [output async for output in outputs][-1]

    async def use(engine):
        await engine.add_lora(request)
        for output in await asyncio.gather(*(last(engine, i) for i in range(len(PROMPTS)))):
            reference.check(output)
        assert engine.stats().prefix_queries == sum(map(len, PROMPTS))
        assert await engine.list_loras() == {request.lora_int_id}
        assert await engine.remove_lora(request.lora_int_id) and not await engine.list_loras()
        assert await engine.reset_prefix_cache()
        assert not (await last(engine, 0)).num_cached_tokens

    with AsyncLLMEngine.from_engine_args(args) as engine:
        asyncio.run(use(engine))


@pytest.mark.slow
def test_a_rank_that_stalls(monkeypatch):
    monkeypatch.setenv("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "2")
    with start(tensor_parallel_size=2) as llm:
        (ranks := rank_processes())[1].suspend()
        with pytest.raises(EngineDeadError, match="VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS"):
            llm.generate("a", greedy(), use_tqdm=False)
        assert all(map(has_ended, ranks))
