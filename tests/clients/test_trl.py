"""TRL, unmodified, with the engine in its process and in a server."""

import os
from unittest import mock

import pytest
import torch

from support.checkpoints import checkpoint
from support.engines import SMOL, greedy
from support.oracle import oracle
from support.reloading import disturbed, tensors_of
from support.servers import Server

pytestmark = pytest.mark.clients

IDS = list(range(5, 25))


@pytest.fixture(autouse=True)
def _environment():
    """TRL sets a launcher's variables."""
    with mock.patch.dict(os.environ):
        yield


def test_grpo_trains_with_the_engine_in_its_process(tmp_path):
    from support.grpo import grpo_trainer, logged, logprob_gaps, logprobs_of

    settings = {"vllm_enable_sleep_mode": True, "optim": "sgd", "learning_rate": 0.07}
    trainer = grpo_trainer(SMOL, tmp_path, **settings)
    ids = trainer.processing_class.encode("Once upon a time, the capital of France was a village.")
    before = logprobs_of(trainer.model, ids)
    trainer.train()
    gaps = logprob_gaps(trainer)
    assert len(gaps) == 3 and max(gaps) < 0.5 and all(logged(trainer, "grad_norm"))

    trainer.vllm_generation.sync_weights()
    with trainer.vllm_generation.llm as llm:
        (output,) = llm.generate([ids], greedy(1, prompt_logprobs=0), use_tqdm=False)
    pairs = zip(output.prompt_logprobs[1:], ids[1:], strict=True)
    engine = torch.tensor([scores[token].logprob for scores, token in pairs])
    gap, moved = ((engine - x).abs().mean() for x in (logprobs_of(trainer.model, ids), before))
    print(
        f"Largest gaps by step: {gaps}. Now {gap:.3f} from the trainer, {moved:.3f} from the start."
    )
    assert gap < 0.12 and moved > 3 * gap  # The engine computes in bfloat16.


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return disturbed(tmp_path_factory.mktemp("old"), "llama")


@pytest.fixture(scope="module")
def rollouts(old):
    flags = ["--enable-lora", "--max-loras", "2", "--logprobs-mode", "processed_logprobs"]
    flags += ["--weight-transfer-config", '{"backend": "nccl"}']
    env = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    with Server(old, *flags, env=env) as server:
        yield server.ready()
        assert "Traceback" not in server.log


def test_grpo_trains_an_adapter_with_a_server(rollouts, old, tmp_path):
    """TRL itself refuses to broadcast whole weights from a CPU in this mode."""
    from peft import LoraConfig

    from support.grpo import grpo_trainer, logged, logprob_gaps

    settings = {"vllm_mode": "server", "vllm_server_base_url": rollouts.url, "learning_rate": 0.05}
    trainer = grpo_trainer(str(old), tmp_path, LoraConfig(r=4), **settings)
    trainer.train()
    gaps = logprob_gaps(trainer)
    assert len(gaps) == 3 and max(gaps) < 1e-3 and all(logged(trainer, "grad_norm"))


def test_the_async_trainers_client_sends_weights(rollouts):
    from accelerate import PartialState
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.generation.vllm_client import VLLMClient
    from trl.generation.weight_transfer import WeightTransferClient

    PartialState(cpu=True)  # For its log.
    new = tensors_of(checkpoint())
    info = {
        "names": list(new),
        "dtype_names": ["float32"] * len(new),
        "shapes": [list(tensor.shape) for tensor in new.values()],
    }
    client = WeightTransferClient(AsyncVLLMClient(rollouts.url), info)
    client.init_weight_transfer()
    for _ in range(2):
        client.pause()
        client.send_weights(iter(new.items()))
        client.resume()
    client.destroy()

    reply = VLLMClient(rollouts.url).generate([IDS], temperature=0.5, max_tokens=4)
    (tokens,), (scores,) = reply["completion_ids"], reply["logprobs"]
    rows = (oracle(checkpoint()).logits(IDS + tokens)[len(IDS) - 1 :] / 0.5).log_softmax(-1)
    expected = [float(row[token]) for row, token in zip(rows, tokens, strict=False)]
    assert [score for (score,) in scores] == pytest.approx(expected, abs=1e-3)
