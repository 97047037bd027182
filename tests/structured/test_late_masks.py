"""A request whose mask is late sits steps out, and nothing else comes of it."""

import math
import os
import queue
import random
import threading
import time
from collections import defaultdict
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

from support.adapters import adapter
from support.checkpoints import checkpoint, random_prompts
from support.engines import drain, greedy, start
from support.ranks import in_threads
from support.speculation import FEW, counts, speculation, target
from vllm import SamplingParams
from vllm.api import GrammarBackend
from vllm.engine import mask_workers, masks
from vllm.plugins.kinds import GRAMMAR_BACKENDS

TIMEOUT = 20  # Only a failing test waits this long.
MOST_STEPS = 5000


class Gate:
    """Stops the threads of the constraints that ask, until the test lets them go on."""

    def __init__(self):
        self.stopped, self.timeouts, self.open = queue.SimpleQueue(), 0, False

    def stop(self):
        if not self.open:
            self.stopped.put(event := threading.Event())
            self.timeouts += not event.wait(TIMEOUT)
            self.open |= bool(self.timeouts)

    def let_go(self):
        with suppress(queue.Empty):
            while True:
                self.stopped.get_nowait().set()


class Toy:
    """Rules out one of `FEW`, chosen by all its tokens, so a lost or repeated one shows."""

    def __init__(self, kind, gate, tokens=()):
        self.kind, self.gate, self.tokens = kind, gate, list(tokens)

    def fill_mask(self, mask):
        at = len(self.tokens)
        if self.kind == "stuck" or (self.kind != "quick" and at in (0, 3, 4, 9, 15, 16)):
            self.gate.stop()
        if self.kind == "failing" and at == 3:
            raise ValueError("planted")
        allowed = np.zeros(32 * len(mask), bool)
        allowed[FEW] = True
        allowed[FEW[hash(tuple(self.tokens)) % len(FEW)]] = False
        mask[:] = np.packbits(allowed, bitorder="little").view(np.int32)

    def advance(self, token):
        if self.kind == "fitful" and len(self.tokens) == 11:
            self.gate.stop()
        self.tokens.append(token)

    def fork(self):
        return Toy(self.kind, self.gate, self.tokens)


@pytest.fixture
def gate(monkeypatch):
    own = Gate()

    class Backend(GrammarBackend):
        tried_apart = False

        def compile(self, grammar):
            return lambda: Toy(grammar.text, own)

    monkeypatch.setitem(GRAMMAR_BACKENDS._claims, "toy", [])
    GRAMMAR_BACKENDS.register("toy", Backend)
    yield own
    own.open = True
    own.let_go()
    assert not own.timeouts, "the engine waited for a mask"


def toy_engine(model=None, **arguments):
    return start(model, guided_decoding_backend="toy", max_model_len=64, **arguments)


def under(kind, max_tokens=20, **values):
    constraint = {"structured_outputs": {"regex": kind}} if kind else {}
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **constraint, **values)


def run_until_finished(engine, ids):
    """The last output of each request that gave any."""
    latest = {}
    for _ in range(MOST_STEPS):
        latest |= {output.request_id: output for output in engine.step()}
        if all(each in latest and latest[each].finished for each in ids):
            return latest
    raise AssertionError("They never finished.")


@pytest.mark.parametrize("overlap", [False, True])
def test_stuck_grammars_hold_up_neither_plain_requests_nor_quick_grammars(gate, overlap):
    """There are more of them than threads."""
    with toy_engine(async_scheduling=overlap) as llm:
        engine = llm.llm_engine
        engine.add_request("stuck", "a", under("stuck", 3, n=32))
        engine.add_request("plain", "a", greedy(20))
        engine.add_request("quick", "a", under("quick"))
        latest = run_until_finished(engine, ["plain", "quick"])
        assert [len(x.outputs[0].token_ids) for x in latest.values()] == [20, 20]
        gate.open = True
        stuck = []
        while engine.has_unfinished_requests():
            gate.let_go()
            stuck += engine.step()
        assert stuck[-1].finished and {len(x.token_ids) for x in stuck[-1].outputs} == {3}


TIGHT = {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 24}
OVERLAP = {"async_scheduling": True}
thorough = pytest.mark.thorough
WAYS = [
    ("llama", TIGHT),
    ("llama", TIGHT | OVERLAP | {"enable_lora": True, "enable_prefix_caching": False}),
    ("llama", TIGHT | {"pipeline_parallel_size": 2}),
    ("jamba", OVERLAP),
    ("ngram", TIGHT | OVERLAP),
    pytest.param("ngram", TIGHT | {"pipeline_parallel_size": 3}, marks=thorough),
    pytest.param("mamba", {"enable_prefix_caching": False}, marks=thorough),
    pytest.param("llama", OVERLAP | {"tensor_parallel_size": 2}, marks=thorough),
    pytest.param("draft_model", TIGHT | OVERLAP, marks=thorough),
    pytest.param("eagle3", OVERLAP, marks=thorough),
]


@pytest.mark.parametrize(("model", "way"), WAYS)
def test_sitting_out_changes_no_token(gate, monkeypatch, model, way):
    in_threads(monkeypatch)
    if TIGHT.items() <= way.items():  # These also join steps only with their masks in hand.
        monkeypatch.setattr(masks, "BLAMELESS_SECONDS", 0)
    speculating = model in ("ngram", "draft_model", "eagle3")
    drafts = {"speculative_config": speculation(model)} if speculating else {}
    lora = adapter("llama", 64)[0] if way.get("enable_lora") else None
    params = [
        under("fitful", temperature=0, logprobs=1, prompt_logprobs=1),
        under("fitful", seed=1, n=2, frequency_penalty=1.5, repetition_penalty=1.3),
        under("fitful", seed=2, bad_words=["FG"]),
        under("quick", seed=3),
        under(None, seed=4),
    ]
    prompts = [*random_prompts(16, 30, 1), FEW * 4, FEW * 5]
    with toy_engine(target() if speculating else checkpoint(model), **way, **drafts) as llm:
        engine, gate.open = llm.llm_engine, True
        expected = llm.generate(prompts, params, use_tqdm=False, lora_request=lora)
        llm.reset_prefix_cache()
        gate.open, before = False, engine.stats()
        for number, request in enumerate(zip(prompts, params, strict=True)):
            engine.add_request(str(number), *request, lora_request=lora)
        engine.add_request("aborted", "a", under("stuck"))
        latest, rng = defaultdict(dict), random.Random(0)
        for step in range(MOST_STEPS):
            for output in engine.step():
                latest[output.request_id] |= {x.index: x for x in output.outputs}
                latest[output.request_id]["prompt"] = output.prompt_logprobs
            if step == 12:
                engine.abort_request("aborted")
            if rng.random() < 0.3:
                gate.let_go()
            if not engine.has_unfinished_requests():
                break
        for number, output in enumerate(expected):
            for completion in output.outputs:
                assert latest[str(number)][completion.index].token_ids == completion.token_ids
        logprob = expected[0].outputs[0].cumulative_logprob
        assert latest["0"][0].cumulative_logprob == pytest.approx(logprob, abs=1e-3)
        assert len(latest["0"]["prompt"]) == len(prompts[0])
        assert engine.stats().cache_usage == 0
        assert engine.stats().preemptions > before.preemptions or TIGHT.items() - way.items()
        assert not speculating or counts(llm)["accepted_tokens"] > sum(before.drafts.num_accepted)


@pytest.mark.parametrize("to_blame", [False, True])
def test_only_a_request_that_was_to_blame_stays_wary(gate, monkeypatch, to_blame):
    """With overlap, one that waits for its masks can join at most every other step."""
    monkeypatch.setattr(masks, "BLAMELESS_SECONDS", 0 if to_blame else TIMEOUT)
    monkeypatch.setattr(masks, "SLOW_SECONDS", TIMEOUT)
    with toy_engine(**OVERLAP) as llm:
        engine, length = llm.llm_engine, 0
        engine.add_request("fitful", "a", under("fitful", 40))
        while length < 17:
            gate.let_go()
            for output in engine.step() + engine.step() + engine.step():
                length = len(output.outputs[0].token_ids)
        monkeypatch.setattr(masks, "GRACE_SECONDS", TIMEOUT)
        while not engine.step():
            pass
        assert all(engine.step() for _ in range(4)) != to_blame


def test_the_odd_slow_mask_is_waited_for(gate, monkeypatch):
    monkeypatch.setattr(masks, "_MAX_PATIENCE_SECONDS", TIMEOUT)
    with toy_engine() as llm:
        llm.llm_engine.add_request("stuck", "a", under("stuck", 1))
        threading.Timer(0.1, lambda: gate.stopped.get(timeout=TIMEOUT).set()).start()
        assert llm.llm_engine.step()[0].finished


def test_a_step_waits_while_masks_keep_coming(gate, monkeypatch):
    monkeypatch.setattr(masks, "_SECONDS_EACH", TIMEOUT)
    monkeypatch.setattr(masks, "GRACE_SECONDS", TIMEOUT)
    monkeypatch.setattr(masks, "_MAX_PATIENCE_SECONDS", -TIMEOUT)  # So the step is overdue.
    with toy_engine() as llm:
        llm.llm_engine.add_request("stuck", "a", under("stuck", 1, n=2))
        for delay in 0.1, 0.2:
            threading.Timer(delay, lambda: gate.stopped.get(timeout=TIMEOUT).set()).start()
        assert llm.llm_engine.step()[0].finished


def test_a_late_mask_that_fails_ends_its_request_alone(gate):
    with toy_engine(**OVERLAP) as llm:
        engine, outputs = llm.llm_engine, {}
        engine.add_request("failing", "a", under("failing"))
        engine.add_request("quick", "a", under("quick"))
        while engine.has_unfinished_requests():
            gate.let_go()
            outputs |= {output.request_id: output for output in engine.step() + engine.step()}
    assert "planted" in str(outputs["failing"].error)
    assert len(outputs["quick"].outputs[0].token_ids) == 20


def test_a_lone_late_request_leaves_the_loop_asleep(gate, monkeypatch):
    """With no limit on the sleep, a step returns only once the mask is there."""
    monkeypatch.setattr(masks, "IDLE_SECONDS", TIMEOUT)
    with toy_engine() as llm:
        engine = llm.llm_engine
        engine.add_request("stuck", "a", under("stuck", 1))
        assert not engine.step()
        (timer := threading.Timer(0.2, lambda: gate.stopped.get(timeout=TIMEOUT).set())).start()
        outputs = engine.step() + engine.step()
        timer.join()
        assert outputs[0].finished and engine.stats().steps == 2


def test_a_callers_function_sees_each_position_once(gate):
    seen = []

    def watch(output, logits):
        seen.append(len(output))
        return logits

    with toy_engine() as llm:
        llm.llm_engine.add_request("0", "a", under("fitful", 3, logits_processors=[watch]))
        threading.Timer(0.2, lambda: gate.stopped.get(timeout=TIMEOUT).set()).start()
        drain(llm.llm_engine)
    assert seen == [0, 1, 2]


class Call(mask_workers.Task):
    def __init__(self, function):
        self.function = function

    def run(self):
        self.function()
        return 1


def test_tasks_known_to_be_slow_take_few_threads_and_none_from_the_quick(gate):
    workers, slow, quick = mask_workers.MaskWorkers(), [], Call(lambda: None)
    for _ in range(2 * os.cpu_count()):
        slow.append(Call(gate.stop))
        slow[-1].overruns = 2
    workers.submit([*slow, quick])
    workers.wait([quick], TIMEOUT)
    assert not quick.busy and all(task.busy for task in slow)
    assert gate.stopped.qsize() <= max(1, os.cpu_count() // 2)


def test_a_quick_task_waits_for_few_of_many_new_ones(gate, monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: 1.0, thread_time=lambda: 0.0)
    monkeypatch.setattr(mask_workers, "time", clock)
    monkeypatch.setattr(mask_workers, "_MAX_THREADS", 1)
    workers, order = mask_workers.MaskWorkers(), []
    workers.submit([Call(gate.stop)])
    resume = gate.stopped.get(timeout=TIMEOUT)
    new = [Call(lambda: order.append("new")) for _ in range(32)]
    workers.submit(new)
    clock.perf_counter = lambda: 1.1  # The first one's turn has come.
    quick = Call(lambda: order.append("quick"))
    quick.cost = 0
    workers.submit([quick])
    resume.set()
    workers.wait([*new, quick], math.inf)
    assert order.index("quick") == 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_gets_threads_of_its_own(gate):
    workers, quick, stuck = mask_workers.MaskWorkers(), Call(lambda: None), Call(gate.stop)
    workers.submit([quick, stuck])
    workers.wait([quick], TIMEOUT)
    event = gate.stopped.get(timeout=TIMEOUT)
    if not (child := os.fork()):
        try:
            workers.submit([quick])
            workers.wait([quick, stuck], TIMEOUT)
        finally:
            os._exit(quick.busy or stuck.busy or "forked" not in str(stuck.error))
    event.set()
    assert os.waitpid(child, 0)[1] == 0


def test_one_of_a_batch_fails_alone(gate):
    gate.open = True
    params = [under(kind, seed=i) for i, kind in enumerate(["quick"] * 8 + ["failing"])]
    with toy_engine() as llm:
        *others, failed = llm.generate([[5]] * 9, params, use_tqdm=False)
        (alone,) = llm.generate([[5]], params[3], use_tqdm=False)
    assert "planted" in str(failed.error) and len(failed.outputs[0].token_ids) == 3
    assert [len(each.outputs[0].token_ids) for each in others] == [20] * 8
    assert others[3].outputs[0].token_ids == alone.outputs[0].token_ids


def test_a_wait_ends_only_once_each_task_has_run(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    workers, runs, rng = mask_workers.MaskWorkers(), [], random.Random(0)
    tasks = [Call(lambda i=i: (time.sleep(0), runs.append(i))) for i in range(16)]
    for _ in range(200):
        chosen = sorted(rng.sample(range(16), rng.randint(1, 16)))
        workers.submit([tasks[i] for i in chosen], urgent=True)
        workers.wait([tasks[i] for i in chosen], math.inf)
        assert sorted(runs) == chosen and not any(task.busy for task in tasks)
        runs.clear()
