"""A trainer's new weights, held to Transformers with the same weights."""

import gc
import subprocess
import sys
import weakref

import pytest
import torch
import torch.distributed as dist

from support.checkpoints import checkpoint
from support.engines import drain, greedy, start
from support.oracle import oracle
from support.ranks import in_threads
from support.reloading import PROMPT, disturbed, scores, tensors_of
from support.training import NORM, Q_PROJ, LibraryClient, generate, sender
from vllm import SamplingParams
from vllm.exceptions import CheckpointError, VLLMValidationError, WeightsUnavailableError

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Engines start from this, and are updated to `checkpoint()`."""
    return disturbed(tmp_path_factory.mktemp("old"), "llama")


@pytest.fixture
def new():
    return tensors_of(checkpoint())


@pytest.fixture(params=[None, "tensor_parallel_size", "pipeline_parallel_size"])
def llm(request, old, monkeypatch):
    in_threads(monkeypatch)
    with start(old, **{request.param: 2} if request.param else {}) as llm:
        yield llm


def is_new(llm):
    oracle(checkpoint()).check(output := generate(llm))
    return output


def reusing(tensors):
    for name, tensor in tensors.items():
        yield name, (room := tensor.clone())
        room.zero_()


def test_an_update_drops_cached_prefixes(llm, new):
    generate(llm)
    assert generate(llm).num_cached_tokens > 0
    assert llm.load_weights(reusing(new)) == set(new)
    assert is_new(llm).num_cached_tokens == 0
    assert is_new(llm).num_cached_tokens > 0


def test_a_bad_update_writes_nothing(llm, new):
    before = scores(llm)
    last = "model.layers.1.mlp.down_proj.weight"
    for bad, cause in (
        ({"model.other": new[NORM]}, "no tensor named model.other"),
        ({last: new[last].T}, "has the shape"),
        ({last: None}, "must be a tensor"),
        ({last: new[last].to("meta")}, "must be a tensor"),
    ):
        for form in dict, lambda tensors: list(tensors.items()):
            with pytest.raises(ValueError, match=cause):
                llm.load_weights(form(new | bad))
    with pytest.raises(VLLMValidationError, match="weights"):
        llm.load_weights("model.safetensors")
    assert generate(llm).num_cached_tokens > 0
    assert [list(step) for step in scores(llm)] == [list(step) for step in before]


def test_mixed_weights_are_never_served(llm, new, old):
    with pytest.raises(CheckpointError, match=r"model\.other"):
        llm.load_weights(iter([(Q_PROJ, new[Q_PROJ]), ("model.other", new[NORM])]))
    for _ in range(2):
        with pytest.raises(WeightsUnavailableError, match=r"broke off.*model\.other.*q_proj"):
            generate(llm)
        llm.load_weights({NORM: new[NORM]})
    llm.collective_rpc("reload_weights")
    oracle(str(old)).check(generate(llm))

    llm.start_weight_update()
    llm.load_weights({Q_PROJ: new[Q_PROJ]})
    with pytest.raises(WeightsUnavailableError, match="not been finished"):
        generate(llm)
    llm.start_weight_update()
    with pytest.raises(WeightsUnavailableError, match="another began"):
        llm.finish_weight_update()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint()})
    is_new(llm)


def test_a_broadcast_reaches_each_rank(llm, new):
    ranks = llm.llm_engine.vllm_config.parallel_config.world_size
    trainer = sender(LibraryClient(llm), new | {"model.other": new[NORM]}, ranks)
    with pytest.raises(ValueError, match=r"refused.*model\.other"):
        trainer.send_weights()
    generate(llm)
    trainer.source.tensors = new
    trainer.send_weights()
    is_new(llm)

    trainer.source.count = 3
    with pytest.raises(MemoryError):
        trainer.send_weights()
    with pytest.raises(WeightsUnavailableError, match="trainer stopped before"):
        generate(llm)
    sender(LibraryClient(llm), new, ranks).send_weights()
    is_new(llm)


def test_a_quantized_layer_waits_for_all_its_parts(old, new):
    settings = {"quantization": "fp8", "dtype": "bfloat16", "enable_prefix_caching": False}
    with start(old, **settings) as llm, start(**settings) as fresh:
        llm.load_weights({Q_PROJ: new.pop(Q_PROJ)})
        with pytest.raises(WeightsUnavailableError, match=r"lacks .*k_proj"):
            generate(llm)
        for pair in new.items():
            llm.load_weights([pair])
        assert scores(llm) == scores(fresh)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_running_request_goes_on_with_the_new_weights(old, new, overlap):
    with start(old, async_scheduling=overlap) as llm:
        engine = llm.llm_engine
        engine.add_request("open", PROMPT, greedy(12, logprobs=0))
        for _ in range(3):
            engine.step()
        llm.load_weights(new)
        (completion,) = drain(engine)[-1].outputs
    prompt, tokens = PROMPT["prompt_token_ids"], completion.token_ids
    rows = oracle(checkpoint()).logprobs(prompt + tokens)[len(prompt) - 1 :]
    errors = [
        abs(x[token].logprob - row[token])
        for x, token, row in zip(completion.logprobs, tokens, rows, strict=False)
    ]
    assert len(tokens) == 12 and max(errors[3:]) < 1e-3 < min(errors[:3])


def test_upstreams_way_to_the_model(old, new):
    llm = start(old)
    generate(llm)
    runner = llm.llm_engine.model_executor.driver_worker.model_runner
    generate(llm)
    runner.model.load_weights(new.items())
    assert is_new(llm).num_cached_tokens == 0
    runner.reload_weights(weights_iterator=reusing(tensors_of(old)), is_checkpoint_format=True)
    oracle(str(old)).check(generate(llm))
    plain = runner.model.compute_logits
    runner.model.compute_logits = lambda x: plain(x).index_fill(1, torch.arange(9, 384), -torch.inf)
    assert max(generate(llm).outputs[0].token_ids) < 9
    model = weakref.ref(runner.model)
    llm.close()
    del runner
    gc.collect()
    assert model() is None


def test_calls_reach_each_rank_and_their_errors_harm_none(llm):
    ranks = list(range(llm.llm_engine.vllm_config.parallel_config.world_size))
    assert llm.collective_rpc(lambda self, a, b: self.rank + a - b, None, [3], {"b": 3}) == ranks
    assert llm.apply_model(lambda model: type(model).__name__) == ["Llama"] * len(ranks)
    with pytest.raises(ZeroDivisionError):
        llm.collective_rpc(lambda self: 1 / (self.rank - ranks[-1]))
    for name in "nonesuch", "__init__", "model":
        with pytest.raises(VLLMValidationError, match="method"):
            llm.collective_rpc(name)
    generate(llm)


def test_a_call_that_fails_after_loading_on_one_rank_stops_generation(llm, new):
    last, norm = llm.llm_engine.vllm_config.parallel_config.world_size - 1, new[NORM]

    def load_then_fail(worker):
        if worker.rank == last:
            worker.load_weights({NORM: norm})
        if worker.rank == 0:
            raise ConnectionError("planted")

    with pytest.raises(ConnectionError):
        llm.collective_rpc(load_then_fail)
    with pytest.raises(WeightsUnavailableError, match="planted"):
        generate(llm)


def test_a_worker_extension(old, new):
    with pytest.raises(VLLMValidationError, match="worker_extension_cls"):
        start(worker_extension_cls="support.training.Nonesuch")
    with start(old, worker_extension_cls="support.training.Extension") as llm:
        assert llm.collective_rpc("whoami") == ["rank 0 of 1"]
        dist.destroy_process_group()
        for pair in new.items():
            llm.collective_rpc("take", args=pair)
        is_new(llm)


LAUNCHED = """
import sys, torch.distributed as dist
from safetensors.torch import load_file
from vllm import LLM, SamplingParams

rank, store, old, new = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
settings = dict(device="cpu", kv_cache_memory_bytes=2**24, skip_tokenizer_init=True)
llm = LLM(old, tensor_parallel_size=2, distributed_executor_backend="external_launcher", **settings)
llm.load_weights({})
llm.sleep(2)
llm.wake_up(["weights"])
llm.load_weights(load_file(f"{new}/model.safetensors"))
params = SamplingParams(max_tokens=8, ignore_eos=True)
outputs = llm.generate([[5, 6, 7], [8]], params, use_tqdm=False)
print([each.outputs[0].token_ids for each in outputs], llm.collective_rpc(lambda self: self.rank))
dist.destroy_process_group()
"""


def test_ranks_of_an_external_launcher_sample_alike(old, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    commands = (
        [sys.executable, "-c", LAUNCHED, rank, tmp_path / "store", old, checkpoint()]
        for rank in "01"
    )
    ranks = [subprocess.Popen(each, stdout=subprocess.PIPE, text=True) for each in commands]
    try:
        printed = [rank.communicate(timeout=200)[0].splitlines()[-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    with start() as llm:
        outputs = llm.generate([[5, 6, 7], [8]], SamplingParams(max_tokens=8, ignore_eos=True))
    tokens = [each.outputs[0].token_ids for each in outputs]
    assert printed == [f"{tokens} [0]", f"{tokens} [1]"]


def test_an_external_launcher_needs_enough_processes():
    with pytest.raises(VLLMValidationError, match="tensor_parallel_size must be a divisor of 1"):
        start(distributed_executor_backend="external_launcher", tensor_parallel_size=2)
