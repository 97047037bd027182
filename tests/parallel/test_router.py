"""Which replica a prompt goes to."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import random_prompts
from vllm.engine.stats import combined
from vllm.types.messages import (
    AdapterSource,
    DraftStats,
    EngineOutput,
    EngineRequest,
    EngineStats,
    FirstOutput,
    Sampling,
)
from vllm_serve.engine.router import ReplicaRouter

LONG, OTHER = random_prompts(1024, 1024)


def request(number, prompt, **values):
    return EngineRequest(id=number, prompt=prompt, max_tokens=1, sampling=Sampling(), **values)


def started(number):
    return EngineOutput(number, [1], first=FirstOutput(0, 0, None))


def visit(router, prompt, **values):
    replica = router.route(request(0, prompt, **values))
    router.release(0)
    return replica


def test_a_prefix_draws_prompts_until_its_replica_is_busy():
    router, chosen = ReplicaRouter(2, 16, 1000), []
    for number in range(40):
        chosen.append(router.route(request(number, [*LONG, number])))
        router.see([started(number)])
    assert chosen[:4] == [0] * 4 and Counter(chosen) == {0: 20, 1: 20}


def test_only_the_same_salt_and_adapter_share_a_prefix():
    router = ReplicaRouter(3, 16, 1000)
    kinds = [{}, {"cache_salt": "a"}, {"adapter": AdapterSource("a", 1, "a")}]
    assert [visit(router, LONG, **kind) for kind in kinds + kinds[::-1]] == [0, 1, 2, 2, 1, 0]


def test_a_prefix_is_forgotten_when_a_cache_would_have_dropped_it():
    router = ReplicaRouter(2, 16, len(LONG) // 16)
    prompts = [LONG, LONG, OTHER, OTHER[::-1], LONG]
    assert [visit(router, prompt) for prompt in prompts] == [0, 0, 1, 0, 1]


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(1, 900), st.sampled_from(["ends", "fails", "aborted"]))))
def test_however_sequences_end_they_leave_no_load(fates):
    router = ReplicaRouter(3, 16, 50)
    for number, (length, _) in enumerate(fates):
        router.route(request(number, LONG[:length]), [-1 - number])
    for number, (_, fate) in enumerate(fates):
        for sequence in number, -1 - number:
            if fate != "fails":
                router.see([started(sequence)])
            if fate == "aborted":
                assert router.release(sequence) is not None
            router.see([EngineOutput(sequence, [], "stop")])
    assert {visit(router, [1]) for _ in range(3)} == {0, 1, 2}


def test_replicas_statistics_add_up():
    one = EngineStats(1, 2, 0.5, 3, 4, 5, 6, 7, (["a"], []), DraftStats(1, 2, [1, 0]))
    other = EngineStats(1, 1, 0.0, 1, 1, 1, 1, 1, (["b", "a"], ["c"]), DraftStats(2, 4, [2, 1]))
    sums = 2, 3, 0.25, 4, 5, 6, 7, 8, (["a", "b"], ["c"]), DraftStats(3, 6, [3, 1])
    assert combined([one, other]) == EngineStats(*sums)
