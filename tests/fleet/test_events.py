"""Cache events, as a router reads them."""

import random
from contextlib import contextmanager

import msgspec
import pytest
import zmq

from support.checkpoints import random_prompts
from support.engines import greedy, start
from vllm.testing.connectors import settle

pytestmark = pytest.mark.thorough


@contextmanager
def published(folder, **arguments):
    """An engine, and a function that gives the events since its last call."""
    live, replay, seen = f"ipc://{folder}/live", f"ipc://{folder}/replay", []
    config = {"enable_kv_cache_events": True, "endpoint": live, "replay_endpoint": replay}
    small = {"block_size": 16, "max_model_len": 128, "num_gpu_blocks_override": 12}
    with (
        start(kv_events_config=config | {"topic": "kv@pod@tiny"}, **small | arguments) as llm,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
        context.socket(zmq.DEALER) as asker,
    ):
        subscriber.rcvtimeo = asker.rcvtimeo = 30_000
        subscriber.subscribe(b"kv@")
        subscriber.connect(live)
        asker.connect(replay)
        while not subscriber.poll(50):  # Until the subscription has arrived.
            llm.reset_prefix_cache()
        publisher = llm.llm_engine._engine._connections._publisher

        def events():
            publisher.publish([])  # Marks the end.
            found = []
            while True:
                topic, number, payload = subscriber.recv_multipart()
                assert topic == b"kv@pod@tiny"
                assert not seen or int.from_bytes(number) == int.from_bytes(seen[-1][0]) + 1
                seen.append((number, payload))
                _, batch, replica = msgspec.msgpack.decode(payload)
                assert replica == 0
                if not batch:
                    return found
                found += batch

        events()
        yield llm, events
        asker.send_multipart([b"", seen[1][0]])
        again = iter(asker.recv_multipart, [b"", b"", b"\xff" * 8, b""])
        assert [(number, payload) for _, _, number, payload in again] == seen[1:]


def test_the_wire_format(tmp_path):
    (prompt,) = random_prompts(40)
    with published(tmp_path) as (llm, events):
        llm.generate({"prompt_token_ids": prompt, "cache_salt": "team"}, greedy(1))
        (stored,) = events()
        assert all(0 <= each < 2**64 for each in stored.pop("block_hashes"))
        assert stored == {
            "type": "BlockStored",
            "parent_block_hash": None,
            "token_ids": prompt[:32],
            "block_size": 16,
            "lora_id": None,
            "lora_name": None,
            "medium": "GPU",
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
            "extra_keys": [["team"], None],
        }
        llm.reset_prefix_cache()
        assert events() == [{"type": "AllBlocksCleared"}]


@pytest.mark.parametrize("offloading", [None, 1e-4])
def test_a_follower_predicts_every_hit(tmp_path, offloading):
    rng, stems = random.Random(0), random_prompts(*[100] * 5)
    texts, held = {None: ()}, {"GPU": set(), "CPU": set()}
    with published(tmp_path, kv_offloading_size=offloading) as (llm, events):
        for _ in range(25):
            prompt = rng.choice(stems)[: rng.randint(1, 100)]
            known = {texts[each] for each in held["GPU"] | held["CPU"]}
            hit = 0
            while hit + 16 < len(prompt) and tuple(prompt[: hit + 16]) in known:
                hit += 16
            (output,) = llm.generate([prompt], greedy(rng.randint(1, 20)), use_tqdm=False)
            assert output.num_cached_tokens == hit
            settle(llm)
            for event in events():
                hashes, medium = event["block_hashes"], held[event["medium"]]
                if event["type"] == "BlockRemoved":
                    assert medium.issuperset(hashes)
                    medium.difference_update(hashes)
                    continue
                assert medium.isdisjoint(hashes)
                medium.update(hashes)
                for count, each in enumerate(hashes if event["token_ids"] else (), 1):
                    before = texts[event["parent_block_hash"]]
                    texts[each] = (*before, *event["token_ids"][: 16 * count])
        assert bool(llm.llm_engine.stats().external_hits) == bool(offloading)
