"""The scheduler, driving a pretend device whose cache remembers what each slot was made from."""

import random
from collections import Counter
from itertools import accumulate
from types import SimpleNamespace

import pytest

from vllm.cache.spec import NULL_BLOCK, CacheGroup, CacheLayout, Retention, StateMove
from vllm.cache.transfer import TransferReport
from vllm.config import SchedulerConfig, SpeculativeConfig
from vllm.scheduler.plan import StepResult
from vllm.scheduler.scheduler import Scheduler
from vllm.speculation.ngram import NgramProposer
from vllm.speculation.planner import Speculator
from vllm.types.messages import EngineRequest, Sampling

CONTEXT, STOP = 40, 6


def next_token(tokens):
    return hash(tuple(tokens)) % 13


def expected_output(request):
    tokens = list(request.prompt)
    for _ in range(min(request.max_tokens, max(1, CONTEXT - len(tokens)))):
        tokens.append(next_token(tokens))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[len(request.prompt) :]


def propose(self, tokens, max_tokens):
    """Mostly right."""
    text = list(tokens)
    for _ in range(max_tokens):
        text.append(next_token(text) + (hash((len(tokens), *text)) % 5 == 0))
    return text[len(tokens) :]


class Device:
    def __init__(self, config, layout, salts):
        self.config, self.layout, self.salts = config, layout, salts
        self.tokens, self.tables, self.slots = {}, {}, {}
        self.state_slots, self.states = {}, {}
        self.admitted, self.latest = {}, {}  # By row: how many tokens it came with; its sample.

    def place(self, group, row, position):
        column, offset = divmod(position, self.layout.block_size)
        return group, self.tables[group, row, column], offset

    def move_states(self, spans, moves):
        """Requests run at once, so none may write a slot that another reads or writes."""
        moves, reads, writes = {move.row: move for move in moves}, [], {}
        for request_id, row, start, count in spans:
            kept = self.state_slots.get(row)
            _, slot, source, snapshot, mark = moves.pop(row, StateMove(row, kept, kept))
            salt, tokens = self.salts[request_id], self.tokens[row]
            assert (source == NULL_BLOCK) == (start == 0)
            assert not start or self.states[source] == (salt, tokens[:start])
            assert 0 <= mark < count
            reads += [source] * (source != slot)
            for target, end in [(slot, count), (snapshot, mark)][: 1 + (snapshot != NULL_BLOCK)]:
                assert NULL_BLOCK < target <= self.layout.state_slots
                assert target not in writes
                writes[target] = salt, tokens[: start + end]
            self.state_slots[row] = slot
        assert not moves
        assert writes.keys().isdisjoint(reads)
        self.states |= writes

    def run(self, plan):
        assert sum(plan.counts) <= self.config.step_tokens(self.layout.max_model_len)
        assert len(set(plan.rows)) == len(plan.rows)
        assert max(plan.rows) < self.config.max_num_seqs
        for admission in plan.admissions:
            self.tokens[admission.row] = list(admission.tokens)
            self.admitted[admission.row] = len(admission.tokens)
        for group, entries in enumerate(plan.new_blocks):
            for row, column, block in entries:
                assert NULL_BLOCK < block <= self.layout.groups[group].num_blocks
                self.tables[group, row, column] = block
        spans = list(zip(plan.ids, plan.rows, plan.starts, plan.counts, strict=True))
        for index, (_, row, start, count) in enumerate(spans):
            if start + count > self.admitted[row]:
                ids = plan.input_ids.get(index, [-1])
                assert len(ids) == count
                self.tokens[row][start:] = [self.latest[row] if x < 0 else x for x in ids]
        for reading in False, True:  # As in a layer, all writes come before any read.
            for request_id, row, start, count in spans:
                assert 0 < count <= len(self.tokens[row]) - start
                for group, each in enumerate(self.layout.groups):
                    first = each.retention.first_needed(start) if reading else start
                    for position in range(first, start + count):
                        origin = self.salts[request_id], self.tokens[row][: position + 1]
                        if reading:
                            assert self.slots[self.place(group, row, position)] == origin
                        else:
                            self.slots[self.place(group, row, position)] = origin
        if self.layout.state_slots:
            self.move_states(spans, plan.state_moves)
        drawn = []
        for (_, row, start, count), samples in zip(spans, plan.num_samples(), strict=True):
            assert plan.drafts or bool(samples) == (start + count == len(self.tokens[row]))
            if samples:
                ends = range(start + count - samples + 1, start + count + 1)
                drawn += [next_token(self.tokens[row][:end]) for end in ends]
                self.latest[row] = drawn[-samples]
        return StepResult(drawn)


class Connector:
    """It copies at any time until a transfer ends, and loses blocks without a word."""

    def __init__(self, device, transfers, rng):
        self.device, self.transfers, self.rng = device, transfers, rng
        self.kept, self.started = {}, []

    def read(self, group, block):
        if group == len(self.device.layout.groups):
            return self.device.states[block]
        return [self.device.slots[group, block, at] for at in range(self.device.layout.block_size)]

    def write(self, group, block, contents):
        if group == len(self.device.layout.groups):
            self.device.states[block] = contents
        for at in range(self.device.layout.block_size * (group < len(self.device.layout.groups))):
            self.device.slots[group, block, at] = contents and contents[at]

    def exchange(self):
        for number, method, (keys, blocks, *_) in self.transfers.plan():
            self.started.append((number, method, list(zip(keys, blocks, strict=True))))
            for key, block in self.started[-1][2]:
                if method == "load":
                    self.write(key[0], block, None)
                else:
                    contents = self.read(key[0], block)
                    assert self.kept.setdefault(key, contents) == contents
        for number, method, pairs in [x for x in self.started if self.rng.random() < 0.4]:
            self.started.remove((number, method, pairs))
            pairs = [pair for pair in pairs if self.rng.random() < 0.97]
            for key, block in pairs:
                if method == "load":
                    self.write(key[0], block, self.kept[key])
                assert self.read(key[0], block) == self.kept[key]
            self.transfers.commit(TransferReport(0, {number: [x for x, _ in pairs]}, [], None, {}))


def random_setup(rng, recurrent):
    config = SchedulerConfig(
        max_num_seqs=rng.choice([1, 3, 8]),
        max_num_batched_tokens=rng.choice([1, 5, 16, 64]),
        enable_chunked_prefill=rng.random() < 0.8,
        policy=rng.choice(["fcfs", "priority"]),
        streaming_step_tokens=rng.choice([0, 1, 6]),
    )
    size, groups = rng.choice([1, 4, 16]), []
    for window in rng.choice([[None], [7], [None, 5], [3, 12]] + [[]] * recurrent):
        least = Retention(window).max_blocks(CONTEXT, config.step_tokens(CONTEXT), size)
        groups.append(CacheGroup(Retention(window), least + rng.choice([0, 2, 50])))
    return config, CacheLayout(tuple(groups), size, CONTEXT, recurrent and rng.choice([2, 5, 30]))


def random_requests(rng):
    stems = [[rng.randrange(13) for _ in range(CONTEXT)] for _ in range(2)]
    return [
        EngineRequest(
            id=number,
            prompt=rng.choice(stems)[:length],
            max_tokens=rng.randint(1, 30),
            sampling=Sampling(stop_token_ids=frozenset([STOP] * rng.randrange(2))),
            priority=rng.randrange(3),
            cache_salt=rng.choice([None, None, "salt"]),
            streamed=rng.random() < 0.5,
            message_ends=tuple(sorted(rng.sample(range(length), min(length, rng.randrange(4))))),
        )
        for number, length in enumerate(rng.randint(1, CONTEXT) for _ in range(10))
    ]


def speculator(config, layout, tokens):
    speculation = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=tokens,
        adaptive=False,
        disable_by_batch_size=7,
        options=NgramProposer.check_options({}),
    )
    return Speculator(
        SimpleNamespace(scheduler_config=config, speculative_config=speculation), layout
    )


@pytest.fixture
def good_drafts(monkeypatch):
    monkeypatch.setattr(NgramProposer, "propose", propose)
    monkeypatch.setattr("vllm.cache.state._DRAFT_STRIDE", 8)


def simulate(seed, recurrent, drafts=False, connected=False):
    rng = random.Random(seed)
    (config, layout), requests = random_setup(rng, recurrent), random_requests(rng)
    drafts = speculator(config, layout, rng.choice([1, 3, 6])) if drafts else None
    stages = rng.choice([1, 1, 2]) if drafts else 1
    scheduler = Scheduler(config, layout, rng.random() < 0.8, stages=stages, drafts=drafts)
    depth = rng.choice([stages, 2])
    device = Device(config, layout, [request.cache_salt for request in requests])
    connector = Connector(device, scheduler.connect(1), rng) if connected else None
    outputs, arriving = [[] for _ in requests], requests[::-1]
    finished, aborted, held, in_flight = set(), set(), set(), []
    lateness, drops, rollbacks = rng.choice([0, 0.1]), 0, 0

    def commit():
        for output in scheduler.commit(*in_flight.pop(0)):
            assert output.id not in finished | aborted
            outputs[output.id] += output.token_ids
            if output.finish_reason:
                finished.add(output.id)

    for _ in range(5000):
        while arriving and rng.random() < 0.5:
            scheduler.add(arriving.pop())
        if rng.random() < 0.02 and (victim := rng.randrange(10)) < 10 - len(arriving):
            scheduler.abort(victim)
            aborted |= {victim} - finished
        held -= finished | aborted
        for number in sorted(held.difference(*(plan.ids for plan, *_ in in_flight))):
            if rng.random() < 0.3:
                scheduler.release(number)
                held.remove(number)
        if stages == 1 and in_flight and in_flight[0][0].drafts:
            commit()
        if plan := scheduler.schedule():
            rollbacks += sum(plan.counts[i] > 1 + x.count for i, x in plan.drafts.items())
            assert held.isdisjoint(plan.ids)
            in_flight.append((plan, device.run(plan), dropped := set()))
        busy = connected and scheduler.transfers.is_busy()
        assert in_flight or held or busy or not scheduler.has_requests(), "the queue is stuck"
        if in_flight and (plan is None or len(in_flight) == 2):
            commit()
        for number in dict.fromkeys(plan.sampled_ids() if plan else ()):
            if number not in finished and rng.random() < lateness:
                scheduler.hold(number)
                held.add(number)
                dropped |= {number} if rng.random() < 0.7 else set()
                drops += number in dropped
        if in_flight and depth == 1:
            commit()
        if connected:
            connector.exchange()
            busy = scheduler.transfers.is_busy()
        if not (arriving or in_flight or busy or scheduler.has_requests()):
            break
    assert len(finished | aborted) == len(requests)
    for request, output in zip(requests, outputs, strict=True):
        assert output == expected_output(request)[: len(output) if request.id in aborted else None]
    stats = scheduler.stats()
    assert (stats.num_running, stats.num_waiting, stats.cache_usage) == (0, 0, 0)
    return Counter(
        preemptions=stats.preemptions,
        hits=stats.prefix_hits,
        aborts=len(aborted),
        drops=drops,
        accepted=sum(stats.drafts.num_accepted) if drafts else 0,
        rollbacks=rollbacks,
        loaded=stats.external_hits,
    )


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("first_seed", range(0, 600, 150))
def test_each_request_reads_its_own_keys_and_every_block_comes_back(first_seed, recurrent):
    seeds = range(first_seed, first_seed + 150)
    seen = sum((simulate(seed, recurrent) for seed in seeds), Counter())
    assert min(seen["preemptions"], seen["hits"], seen["aborts"], seen["drops"]) > 20


@pytest.mark.parametrize("recurrent", [False, True])
def test_likewise_with_draft_tokens(recurrent, good_drafts):
    seen = sum((simulate(seed, recurrent, drafts=True) for seed in range(200)), Counter())
    assert min(seen["preemptions"], seen["hits"], seen["aborts"], seen["drops"]) > 20
    assert seen["accepted"] > 1000 and (seen["rollbacks"] > 200 if recurrent else True)


@pytest.mark.thorough
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("recurrent", [False, True])
def test_likewise_with_a_connector(recurrent, drafts, good_drafts):
    seen = sum((simulate(seed, recurrent, drafts, connected=True) for seed in range(40)), Counter())
    assert seen["loaded"] > 100 and min(seen["preemptions"], seen["aborts"]) > 5


@pytest.mark.parametrize("seed", range(24))
def test_agents_hit_their_system_prompt_and_each_turn(seed, good_drafts):
    """In a cache so small that each prompt's other windows and states push out earlier ones."""
    rng, size, context = random.Random(seed), 4, 1000
    config = SchedulerConfig(max_num_seqs=2, max_num_batched_tokens=rng.choice([7, 32, 256]))
    windows, slots = [([None], 28), ([None, 9], 0), ([9], 28), ([], 28)][seed % 4]
    tight = Retention(9).max_blocks(context, config.max_num_batched_tokens, size) + 90
    groups = tuple(CacheGroup(Retention(each), tight if each else 999) for each in windows)
    layout = CacheLayout(groups, size, context, slots)
    drafts = speculator(config, layout, 3) if seed % 8 >= 4 else None
    scheduler = Scheduler(config, layout, True, drafts=drafts)
    device = Device(config, layout, [None] * 99)
    numbers, opening, thinking = iter(range(99)), [20, 21], [22]

    def text(least, most):
        return [rng.randrange(100, 999) for _ in range(rng.randint(least, most))]

    def ask(messages):
        prompt = [token for message in messages for token in message] + opening + thinking
        ends = tuple(accumulate(map(len, messages)))
        request = EngineRequest(
            id=next(numbers), prompt=prompt, max_tokens=30, sampling=Sampling(), message_ends=ends
        )
        scheduler.add(request)
        outputs = []
        while plan := scheduler.schedule():
            outputs += scheduler.commit(plan, device.run(plan))
        return outputs[0].first.num_cached_tokens, [output.token_ids[0] for output in outputs]

    system = text(50, 200)
    chats = [([system], 0), ([system], len(system)), ([system], len(system))]
    for _ in range(4):
        for index, (messages, shared) in enumerate(chats):
            messages = [*messages, text(5, 120)]
            cached, reply = ask(messages)
            assert cached >= shared // size * size
            shared = sum(map(len, messages))
            if rng.random() < 0.5:  # The template keeps the reply as it was written.
                messages.append(opening + thinking + reply)
                stride = 8 if drafts else size
                shared = (shared + len(messages[-1]) - 2) // stride * stride
            else:
                messages.append(opening + reply[20:])
            chats[index] = messages, shared
    assert ask([system, text(5, 9)])[0] == len(system) // size * size


@pytest.mark.parametrize(("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [2, 1, 3, 0])])
def test_queue_order(policy, order):
    config = SchedulerConfig(max_num_seqs=4, max_num_batched_tokens=64, policy=policy)
    scheduler = Scheduler(config, CacheLayout((CacheGroup(Retention(), 20),), 4, CONTEXT), True)
    for number, priority in enumerate([5, 0, -1, 0]):
        scheduler.add(
            EngineRequest(
                id=number, prompt=[1], max_tokens=1, sampling=Sampling(), priority=priority
            )
        )
    assert scheduler.schedule().ids == order


def steps_after(prompts, streams=2, streamed=True, **settings):
    """The tokens in each step that works on `prompts`, which come while `streams` decode."""
    settings = {"max_num_batched_tokens": 8192, "streaming_step_tokens": 448} | settings
    config = SchedulerConfig(max_num_seqs=1024, policy="priority", **settings)
    scheduler = Scheduler(config, CacheLayout((CacheGroup(Retention(), 9999),), 64, 40_000), True)

    def add(number, prompt, **values):
        scheduler.add(EngineRequest(id=number, prompt=prompt, sampling=Sampling(), **values))

    def step():
        plan = scheduler.schedule()
        scheduler.commit(plan, StepResult([0] * sum(plan.samples)))
        return plan

    add(-1, [-1] * 30_000, max_tokens=1)  # A prefix to find in the cache.
    while scheduler.has_requests():
        step()
    for number in range(streams):
        add(number, [number], max_tokens=999, streamed=streamed)
    step()
    for number, prompt in enumerate(prompts, streams):
        tokens = prompt if isinstance(prompt, list) else [number] * prompt
        add(number, tokens, max_tokens=1, streamed=True, priority=-1)
    sizes = []
    while len((plan := step()).ids) > streams:
        assert set(range(streams)) <= set(plan.ids)
        sizes.append(sum(plan.counts))
    return sizes


def test_a_prompt_comes_in_short_steps_while_a_stream_decodes():
    assert steps_after([1000]) == [448, 448, 1000 - 2 * 446 + 2]
    assert steps_after([300, 300]) == [448, 600 - 446 + 2]


@pytest.mark.parametrize(
    "case", [{"streamed": False}, {"streaming_step_tokens": 0}, {"enable_chunked_prefill": False}]
)
def test_a_prompt_comes_whole_otherwise(case):
    assert steps_after([1000], **case) == [1002]


def test_a_backlog_lengthens_steps_by_whole_tiles():
    sizes = steps_after([1000] * 16)
    assert sizes[0] == 2048 and sizes == sorted(sizes, reverse=True) and sizes[-2] == 448
    assert all(size == 448 or size % 128 == 0 for size in sizes[:-1])


def test_a_cached_prefix_is_no_backlog():
    assert steps_after([[-1] * 30_000 + [5] * 1000])[0] == 448


def test_many_streams_leave_room_for_prompts():
    assert steps_after([1000], streams=500)[0] == 768
