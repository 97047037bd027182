"""verl's and OpenRLHF's own code for updating weights. docs/training.md says how to run this."""

import asyncio
import importlib
import os
from unittest import mock

import pytest
import torch

from support.checkpoints import checkpoint
from support.engines import greedy
from support.oracle import oracle
from support.reloading import PROMPT, disturbed, tensors_of
from vllm import AsyncEngineArgs, AsyncLLMEngine, SamplingParams
from vllm.utils.network_utils import get_open_port

pytestmark = pytest.mark.slow

SMALL = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**24}


@pytest.fixture(autouse=True)
def _installed():
    pytest.importorskip("verl")
    pytest.importorskip("openrlhf")
    with mock.patch.dict(os.environ, VERL_RAY_JOB_ID=str(get_open_port()), RAY_ADDRESS="unused"):
        yield


async def last(outputs):
    return [output async for output in outputs][-1]


def test_verls_rollout_modules_import():
    for name in "vllm_rollout", "vllm_async_server", "utils":
        importlib.import_module(f"verl.workers.rollout.vllm_rollout.{name}")


def test_verl_updates_two_ranks_after_a_sleep():
    from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightSender

    import support.cpu_trainers  # noqa: F401

    def send(address):
        sender = BucketedWeightSender(address, bucket_size_mb=1, use_shm=True)
        asyncio.run(sender.async_send_weights(tensors_of(checkpoint()).items()))

    async def roll_out(engine):
        addresses = await engine.collective_rpc(lambda self: self._get_zmq_handle())
        await engine.sleep(level=2)
        await engine.wake_up(tags=["weights"])
        await asyncio.gather(
            engine.collective_rpc("update_weights_from_ipc", kwargs={"use_shm": True}),
            *(asyncio.to_thread(send, address) for address in addresses),
        )
        await engine.wake_up(tags=["kv_cache"])
        await engine.reset_prefix_cache(reset_connector=True)
        oracle(checkpoint()).check(await last(engine.generate(PROMPT, greedy(logprobs=2), "a")))
        await engine.collective_rpc("monkey_patch_model", kwargs={"vocab_size": 20})
        output = await last(engine.generate(PROMPT, SamplingParams(ignore_eos=True), "b"))
        assert max(output.outputs[0].token_ids) < 20

    settings = {"worker_extension_cls": "support.cpu_trainers.VerlExtension", **SMALL}
    args = AsyncEngineArgs(checkpoint(), load_format="dummy", tensor_parallel_size=2, **settings)
    with AsyncLLMEngine.from_engine_args(args) as engine:
        asyncio.run(roll_out(engine))


def test_openrlhfs_actor_takes_a_broadcast(tmp_path):
    """The actor's class, called directly, with no Ray cluster."""
    from openrlhf.trainer.ray.vllm_engine import RolloutRayActor
    from openrlhf.utils.distributed_util import stateless_init_process_group

    async def roll_out():
        kind = RolloutRayActor.__ray_metadata__.modified_class.__ray_actor_class__
        actor, port = kind.__new__(kind), get_open_port()
        await actor.__init__(
            model=str(disturbed(tmp_path, "llama")),
            worker_extension_cls="support.cpu_trainers.OpenRlhfExtension",
            distributed_executor_backend="uni",
            num_gpus=0,
            enable_sleep_mode=True,
            logprobs_mode="processed_logprobs",
            **SMALL,
        )
        with actor.llm:
            await actor.sleep()
            group, _ = await asyncio.gather(
                asyncio.to_thread(stateless_init_process_group, "127.0.0.1", port, 0, 2, "cpu"),
                actor.init_process_group("127.0.0.1", port, 1, 2, "openrlhf", "nccl", False),
            )
            await actor.wake_up()
            await actor.pause_generation()
            for name, tensor in tensors_of(checkpoint()).items():
                await asyncio.gather(
                    actor.update_weight(name, dtype=torch.float32, shape=tensor.shape),
                    asyncio.to_thread(group.broadcast, tensor, src=0, stream=None),
                )
            await actor.resume_generation()
            output = await actor.generate(PROMPT["prompt_token_ids"], greedy(logprobs=1))
            assert actor.get_num_unfinished_requests() == 0
        oracle(checkpoint()).check(output)

    asyncio.run(roll_out())
