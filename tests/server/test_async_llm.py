import asyncio
import copy
import pickle
import threading

import httpx2
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import EOS, VOCAB_SIZE, random_prompts
from support.oracle import oracle
from support.replies import tool
from support.servers import ENVIRONMENT, HELLO, essence, has_ended, join
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.api import ChatCompletionRequest, CompletionRequest, Service
from vllm.exceptions import EngineDeadError
from vllm.frontend import Tracker
from vllm.plugins.kinds import EXECUTORS
from vllm.sampling_params import RequestOutputKind
from vllm.types.messages import EngineOutput, FirstOutput, TokenLogprobs
from vllm_serve.engine.generation import Generation
from vllm_serve.http.app import build_app
from vllm_serve.options import ServerOptions, ServiceOptions

ENDLESS = SamplingParams(max_tokens=130_000, ignore_eos=True)


def start(model, **arguments):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        fixed = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**27}
        return AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model, **fixed, **arguments))


@pytest.fixture(scope="module")
def engine(model):
    with start(model, reasoning_parser="qwen3", async_scheduling=True) as engine:
        yield engine


async def collect(outputs):
    return [output async for output in outputs]


async def until_idle(engine):
    while engine.get_num_unfinished_requests() or engine.stats().num_running:
        await asyncio.sleep(0.01)


def test_upstreams_paths_give_one_class():
    from vllm.engine.async_llm_engine import AsyncLLMEngine as Old
    from vllm.entrypoints.openai.protocol import ChatCompletionRequest as Aliased
    from vllm.v1.engine.async_llm import AsyncLLM

    assert Old is AsyncLLM is AsyncLLMEngine and Aliased is ChatCompletionRequest


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_concurrent_requests_match_transformers(engine, model, kind):
    """Each case has an event loop of its own, as scripts often do."""
    prompts = random_prompts(3, 40, 17)
    params = SamplingParams(temperature=0, max_tokens=9, ignore_eos=True, output_kind=kind)

    async def run():
        runs = (engine.generate(ids, params, str(i)) for i, ids in enumerate(prompts))
        return await asyncio.gather(*map(collect, runs))

    for prompt, outputs in zip(prompts, asyncio.run(run()), strict=True):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
        counted = outputs if kind is RequestOutputKind.DELTA else outputs[-1:]
        tokens = [token for output in counted for token in output.outputs[0].token_ids]
        assert tokens == oracle(model).greedy(prompt, 9)


def test_aborting_and_leaving(engine):
    async def run():
        outputs = engine.generate("a", ENDLESS, "same")
        await anext(outputs)
        with pytest.raises(ValueError, match="request_id"):
            await anext(engine.generate("a", ENDLESS, "same"))
        assert not (await anext(outputs)).finished
        await engine.abort("same")
        assert (await collect(outputs))[-1].outputs[0].finish_reason == "abort"
        early = asyncio.ensure_future(collect(engine.generate("a", ENDLESS, "early")))
        await asyncio.sleep(0)  # It is still being tokenized.
        await engine.abort(["early", "unknown"])
        assert (await early)[-1].outputs[0].finish_reason == "abort"
        async for _ in engine.generate("a", ENDLESS, "left"):
            break
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(collect(engine.generate("a", ENDLESS, "cancelled")), 0.2)
        await until_idle(engine)
        assert await engine.reset_prefix_cache()

    asyncio.run(run())


@pytest.mark.parametrize(
    ("prompt", "values", "name"),
    [
        ([VOCAB_SIZE], {}, "prompt"),
        ("a", {"structured_outputs": {"regex": "("}}, "structured_outputs"),
        ("a", {"logits_processors": [lambda ids, logits: logits]}, "logits_processors"),
    ],
)
def test_bad_requests_raise(engine, prompt, values, name):
    with pytest.raises(ValueError, match=name):
        asyncio.run(collect(engine.generate(prompt, SamplingParams(**values), "bad")))
    assert engine.is_running and not engine.get_num_unfinished_requests()


def test_older_spellings(engine):
    async def run():
        await engine.check_health()
        assert await engine.get_tokenizer() is engine.get_tokenizer()
        assert (await engine.get_model_config()).max_model_len == 131072
        return await collect(engine.generate(None, SamplingParams(max_tokens=1), "old", [5, 6]))

    assert asyncio.run(run())[0].prompt_token_ids == [5, 6]
    tokenizer = engine.get_tokenizer()
    for other in copy.deepcopy(tokenizer), pickle.loads(pickle.dumps(tokenizer)):
        assert other.encode("the fox") == tokenizer.encode("the fox")


def test_a_plugin_from_code_reaches_the_child_and_its_failure_reaches_callers(model, monkeypatch):
    monkeypatch.setattr(EXECUTORS, "_claims", dict(EXECUTORS._claims))
    EXECUTORS.register("failing", "support.executors:FailingExecutor")
    before = set(psutil.Process().children())
    engine = start(model, distributed_executor_backend="failing")
    [child] = set(psutil.Process().children()) - before
    with pytest.raises(EngineDeadError) as caught:
        asyncio.run(collect(engine.generate("a", ENDLESS, "0")))
    assert "ZeroDivisionError: planted" in str(caught.value.__cause__)
    assert engine.errored and has_ended(child)
    with pytest.raises(EngineDeadError):
        asyncio.run(engine.check_health())


PIECES = ["<think>", "</think>", "<tool_call>", "</tool_call>", '{"name": "f", "arguments": ', "{}"]
PIECES += ['{"a": 12}', "}", "the quick brown fox", "東京", "🙂😀", " ", "\n", "<", "<|end|>"]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": [1, "東京"]}}\n</tool_call>'
TEXTS = st.lists(st.sampled_from([*PIECES, CALL]), min_size=1, max_size=8).map("".join)


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(
    texts=st.lists(TEXTS, min_size=1, max_size=2),
    chat=st.booleans(),
    fields=st.fixed_dictionaries(
        {},
        optional={
            "stop": st.lists(st.sampled_from(["ick bro", "京🙂", "}}", "</", "fox!"]), max_size=2),
            "include_stop_str_in_output": st.booleans(),
            "skip_special_tokens": st.booleans(),
            "return_token_ids": st.booleans(),
            "echo": st.booleans(),
            "logprobs": st.just(1),
            "tools": st.just([tool("f")]),
        },
    ),
    random=st.randoms(use_true_random=True),
)
def test_a_stream_joins_to_the_whole_reply_however_tokens_are_grouped(
    service, texts, chat, fields, random
):
    """The engine's part is played here, so that steps and reads can fall anywhere."""
    scripts = [service.tokenizer().encode(text, add_special_tokens=False) for text in texts]
    scripts = [
        [*x, EOS] if random.random() < 0.7 else x[: random.randint(1, len(x))] for x in scripts
    ]
    kind = ChatCompletionRequest if chat else CompletionRequest
    body = {"messages": HELLO, "prompt": "the fox", "n": len(scripts), **fields}

    async def play(stream):
        usage = {"stream_options": {"include_usage": True}} if stream else {}
        reply = await service.prepare(kind(**body, **usage, stream=stream))
        [request], tracker = reply.requests, Tracker()
        tracker.add(request)
        generation, chunks = Generation([request]), reply.opening()
        left = {
            each.id: script for each, script in zip(request.engine_requests, scripts, strict=True)
        }
        begun = set()
        while generation.open:
            id = random.choice([id for id, script in left.items() if script])
            count = random.randint(1, 5) if stream else len(left[id])
            tokens, left[id] = left[id][:count], left[id][count:]
            reason = None if left[id] else "stop" if tokens[-1] == EOS else "length"
            output = EngineOutput(id, tokens, reason, list(map(scores, tokens)))
            if id not in begun:
                begun.add(id)
                scored = id == min(left) and request.params.prompt_logprobs is not None
                prompt = list(map(scores, request.prompt_token_ids[1:])) if scored else None
                output.first = FirstOutput(1.0, 0, prompt)
            for news in tracker.process([output])[0]:
                generation.put(0, news)
                if stream and (news.finished or random.random() < 0.6):
                    chunks += reply.chunks(await anext(generation))
        if stream:
            return join(chunks), reply.closing()[0]["usage"]
        whole = reply.whole(await anext(generation))
        return whole["choices"], whole["usage"]

    assert essence(list(asyncio.run(play(True)))) == essence(list(asyncio.run(play(False))))


@pytest.fixture(scope="module")
def service(engine):
    return Service(engine, ServiceOptions(tool_call_parser="hermes"))


def scores(token):
    return TokenLogprobs([token, 7], [-1 - token / 1000, -0.5], [2, 1])


LONG = "a " * 2**19
CUT = {"truncate_prompt_tokens": 8, "max_tokens": 1}
BODIES = {
    "/v1/completions": lambda text: {"prompt": text, **CUT},
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}], **CUT},
    "/tokenize": lambda text: {"prompt": text},
    "/v1/responses/input_tokens": lambda text: {"input": text},
    "/v1/messages/count_tokens": lambda text: {"messages": [{"role": "user", "content": text}]},
}


def test_a_small_request_doesnt_wait_for_large_ones(engine, monkeypatch):
    """Here, tokenizing a long text lasts until every small request has its answer."""
    release, encode = threading.Event(), engine.tokenizer.encode

    def slow(text, **options):
        assert len(text) < len(LONG) or release.wait(60)
        return encode(text[:99], **options)

    monkeypatch.setattr(engine.tokenizer, "encode", slow)
    monkeypatch.setattr(engine.meter, "sinks", [])
    options = ServerOptions()
    transport = httpx2.ASGITransport(build_app(Service(engine, options), options))
    params = SamplingParams(**CUT)

    async def run(client):
        def ask(text, number):
            posts = [client.post(path, json=body(text)) for path, body in BODIES.items()]
            return asyncio.gather(*posts, collect(engine.generate(text, params, f"lane {number}")))

        large = [ask(LONG, number) for number in range(14)]  # More than either usual pool holds.
        try:
            await asyncio.sleep(0.5)
            small = await asyncio.wait_for(ask("hello", 14), 30)
            assert not any(each.done() for each in large)
        finally:
            release.set()
        for *responses, outputs in small, *await asyncio.gather(*large):
            assert {response.status_code for response in responses} == {200}
            assert outputs[-1].finished

    asyncio.run(run(httpx2.AsyncClient(transport=transport, base_url="http://localhost")))
