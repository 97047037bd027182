"""Two ranks, on a GPU each if there are two, and otherwise sharing one."""

import pytest
import torch
import torch.distributed as dist

from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy
from support.oracle import Oracle
from vllm import LLM, EngineArgs
from vllm.plugins.kinds import PLATFORMS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

TENSOR = {"tensor_parallel_size": 2}
CASES = {
    "tensor": ("llama", "bfloat16", 0.25, TENSOR),
    "pipeline": ("llama", "float16", 0.03, {"pipeline_parallel_size": 2}),
    "experts": ("mixtral", "float16", 0.03, TENSOR | {"enable_expert_parallel": True}),
    "plain": ("llama", "bfloat16", 0.25, TENSOR | {"disable_custom_all_reduce": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_transformers(case, monkeypatch, capfd):
    family, dtype, tolerance, settings = CASES[case]
    sharing = torch.cuda.device_count() < 2
    if sharing:
        monkeypatch.setitem(PLATFORMS._claims, "cuda", [])
        PLATFORMS.register("cuda", "support.shared_gpu:SharedGpu")
    room = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 4, "max_num_batched_tokens": 64}
    with LLM(checkpoint(family), device="cuda", dtype=dtype, **room, **settings) as llm:
        outputs = llm.generate(random_prompts(100, 17, 1), greedy(12, logprobs=2), use_tqdm=False)
        lines = [line for line in llm.llm_engine.info.kernels if line.startswith("Collectives")]
    oracle = Oracle(checkpoint(family))
    for output in outputs:
        oracle.check(output, tolerance)
    if case == "plain":
        assert "disable_custom_all_reduce is set" in lines[0]
    elif sharing:
        assert case == "pipeline" or lines[0].startswith("Collectives: symmetric memory")
        assert "Captured" in capfd.readouterr().err


def test_the_calls_to_nccl_work_in_a_graph(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    config = EngineArgs(checkpoint(), disable_custom_all_reduce=True).create_engine_config()
    platform = PLATFORMS.load("cuda").for_rank(0, 1)
    dist.init_process_group(platform.collectives, store=dist.HashStore(), rank=0, world_size=1)
    try:
        group = platform.group(dist.new_group([0]), config)
        x = torch.zeros(3, 8, device=platform.device)
        replay = platform.capture(lambda: group.all_gather(group.all_reduce(x + 1), [8]))
        group.broadcast(x.fill_(2))
        assert replay().eq(3).all()
        del replay  # NCCL waits for the graphs that hold its calls.
    finally:
        dist.destroy_process_group()
