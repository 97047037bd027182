"""Offloading on a GPU: pinned memory, side streams and graphs, for each kind of cache."""

from itertools import chain

import pytest
import torch

from support.checkpoints import checkpoint, random_prompts
from support.gpu import DEVICE, REAL
from support.oracle import oracle
from vllm import LLM
from vllm.testing.case import greedy
from vllm.testing.connectors import evict, settle
from vllm_distributed.connectors import copier, host

pytestmark = [] if REAL else [pytest.mark.slow]

SMALL = {
    "dtype": "bfloat16",
    "block_size": 64,
    "max_model_len": 384,
    "num_gpu_blocks_override": 6,
    "max_num_seqs": 2,
    "max_cudagraph_capture_size": 4,
    "kv_offloading_size": 2**-5,
}


def test_blocks_come_back_to_the_bit_after_the_work_before_them(monkeypatch):
    """Through several segments and chunks, while the device is still busy writing them."""
    monkeypatch.setattr(host, "_SEGMENT_BYTES", 2**16)
    monkeypatch.setattr(copier, "_STAGING_BYTES", 2**16)
    device, count = torch.device(DEVICE, 0) if REAL else torch.device("cpu"), 50
    widths = [[4096, 4096, 2048], [1002, 6000]]
    sizes = list(map(sum, widths))
    groups = [[torch.zeros(count, x, dtype=torch.uint8, device=device) for x in w] for w in widths]
    wanted = [[torch.randint_like(layer, 256) for layer in layers] for layers in groups]
    memory = host.HostCache(3 * 2**19, host.page_bytes(sizes), device)
    out, back = (copier.Copier(device, 2**14, lanes) for lanes in (1, 2))
    keys = [(group, bytes([block])) for group in range(2) for block in range(count)]
    entries = [memory.reserve(key, sizes[key[0]], 0) for key in keys]
    layers = list(zip(chain(*groups), chain(*wanted), strict=True))

    def copy(way, blocks):
        pairs = list(zip(entries, blocks * 2, strict=True))
        way.copy(groups, memory, pairs, after=copier.steps_so_far(device), to_device=way is back)

    busy = torch.ones(8192 if REAL else 8, 8192 if REAL else 8, device=device)
    for _ in range(3):
        busy = busy @ busy
    for layer, values in layers:
        layer.copy_(values)
    copy(out, list(range(count)))
    copy(back, list(reversed(range(count))))
    assert all(torch.equal(layer, values.flip(0)) for layer, values in layers)
    memory.close()


@pytest.mark.parametrize(
    ("family", "arguments"),
    [("llama", {"kv_cache_dtype": "fp8"}), ("gemma2", {}), ("deepseek-v3", {}), ("jamba", {})],
)
def test_a_prompt_from_the_host_gives_the_answer_of_one_from_the_device(family, arguments):
    def answer():
        (output,) = llm.generate([prompt], greedy(8, logprobs=1), use_tqdm=False)
        return output.num_cached_tokens, output.outputs[0].cumulative_logprob

    (prompt,) = random_prompts(300)
    with LLM(checkpoint(family), **SMALL | arguments) as llm:
        answer()
        from_device = answer()
        evict(llm)
        assert answer() == (256, pytest.approx(from_device[1], abs=0.02))
        assert llm.llm_engine.stats().external_hits > 0


def test_conversations_that_overlap_with_transfers_and_a_restart(tmp_path):
    prompts = random_prompts(130, 150, 170, 140, 200, 90)
    for restarted in False, True:
        with LLM(checkpoint(), **SMALL, kv_offloading_disk_path=tmp_path) as llm:
            for turn in range(2):
                outputs = llm.generate(prompts, greedy(20, logprobs=1), use_tqdm=False)
                for output in outputs:
                    oracle(checkpoint()).check(output, tolerance=0.25)
                    assert bool(output.num_cached_tokens) == bool(turn or restarted)
                prompts = [[*x.prompt_token_ids, *x.outputs[0].token_ids] for x in outputs]
                settle(llm)
            assert llm.llm_engine.stats().cache_usage == 0
