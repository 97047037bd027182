"""Adapters in the library, against PEFT."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.adapters import adapter
from support.checkpoints import CONTEXT, checkpoint, edit_json, random_prompts
from support.engines import drain, greedy, start
from support.gpu import REAL, Interpreted
from support.interpreter import speed_up
from support.oracle import oracle
from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.plugins.kinds import PLATFORMS

SCORED = greedy(6, logprobs=2, prompt_logprobs=1)
[PROMPT] = random_prompts(40)
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture(scope="module")
def adapters():
    patterns = {"rank_pattern": {"v_proj": 12, r"layers\.1\..*up_proj": 2}}
    return [
        adapter(),
        adapter(use_rslora=True, r=16, lora_alpha=4),
        adapter(**patterns, alpha_pattern={"v_proj": 3, "down_proj": 24}),
        adapter(target_modules=["embed_tokens", "lm_head", "k_proj"]),
        (None, oracle(checkpoint())),
    ]


@pytest.fixture(scope="module")
def llm():
    with start(enable_lora=True, max_loras=2) as llm:
        yield llm


@pytest.fixture
def copy(adapters, tmp_path):
    shutil.copytree(adapters[0][0].lora_path, tmp_path, dirs_exist_ok=True)
    return LoRARequest("copy", 1000, str(tmp_path))


def check(llm, pairs, params=SCORED, prompts=None):
    requests, prompts = [request for request, _ in pairs], prompts or [PROMPT] * len(pairs)
    outputs = llm.generate(prompts, params, lora_request=requests, use_tqdm=False)
    for output, (request, reference) in zip(outputs, pairs, strict=True):
        assert output.lora_request is output.outputs[0].lora_request is request
        reference.check(output)
    return outputs


def test_a_mixed_batch_matches_peft(adapters):
    with start(enable_lora=True, max_loras=4) as llm:
        outputs = check(llm, adapters)
        assert llm.llm_engine.stats().steps == 6
    assert len({output.outputs[0].cumulative_logprob for output in outputs}) == len(adapters)


def test_with_few_slots_chunks_preemption_and_overlap(adapters):
    room = {"num_gpu_blocks_override": 7, "max_model_len": 96, "max_num_batched_tokens": 24}
    prompts = random_prompts(*[30, 9, 45] * 5)
    with start(enable_lora=True, max_loras=2, async_scheduling=True, **room) as llm:
        check(llm, adapters * 3, greedy(24, logprobs=1), prompts)
        assert llm.llm_engine.stats().preemptions


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gpt2", ["c_attn", "c_fc", "c_proj", "wte", "lm_head"]),  # Transposed, and tied.
        ("gpt-neox", "all-linear"),  # Rows regrouped as they are loaded.
        ("phi3", "all-linear"),  # Merged in the checkpoint.
        ("gemma", ["embed_tokens", "q_proj", "up_proj"]),  # A scaled embedding.
        ("mixtral", ["q_proj", "o_proj"]),
    ],
)
def test_other_families(family, targets):
    base = None, oracle(checkpoint(family), CONTEXT)
    pairs = [adapter(family, CONTEXT, target_modules=targets), base]
    with start(checkpoint(family), enable_lora=True) as llm:
        check(llm, pairs)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Padding tokens may hold anything.
@pytest.mark.skipif(REAL, reason="tests/gpu does this on the device")
def test_replayed_steps_on_the_triton_kernels(adapters, monkeypatch):
    monkeypatch.setattr(PLATFORMS, "_claims", dict(PLATFORMS._claims))
    PLATFORMS.register("interpreted", Interpreted)
    speed_up(monkeypatch)
    sizes = {"max_num_seqs": 3, "max_num_batched_tokens": 12, "max_cudagraph_capture_size": 32}
    with start(device="interpreted", enable_lora=True, max_loras=2, **sizes) as llm:
        assert "LoraOp: TritonLora" in llm.llm_engine.info.kernels
        check(llm, adapters[2:], greedy(2, logprobs=1), random_prompts(3, 4, 2))


def test_on_a_quantized_base(adapters):
    """Its rounding is small beside the adapter's effect."""
    request, reference = adapters[0]
    with start(enable_lora=True, quantization="int8") as llm:
        [output] = llm.generate([PROMPT], SCORED, lora_request=request, use_tqdm=False)
    reference.check(output, tolerance=0.2)
    with pytest.raises(AssertionError):
        oracle(checkpoint()).check(output, tolerance=1)


def test_a_prefix_is_shared_only_under_the_same_weights(llm, adapters, copy):
    llm.reset_prefix_cache()
    pairs = [adapters[0], adapters[1], adapters[-1], (copy, adapters[0][1]), adapters[1]]
    outputs = [check(llm, [pair], greedy(2, logprobs=1))[0] for pair in pairs]
    assert [output.num_cached_tokens for output in outputs] == [0, 0, 0, 32, 32]


def test_changed_files_are_read_with_load_inplace(llm, adapters, copy):
    params = greedy(2, logprobs=1)
    check(llm, [(copy, adapters[0][1])], params)
    shutil.copytree(adapters[1][0].lora_path, copy.lora_path, dirs_exist_ok=True)
    check(llm, [(copy, adapters[0][1])], params)
    check(llm, [(replace(copy, load_inplace=True), adapters[1][1])], params)
    check(llm, [(copy, adapters[1][1])], params)


def test_beam_search_uses_the_adapter(llm, adapters):
    params = SamplingParams(n=3, use_beam_search=True, max_tokens=5, logprobs=1)
    [output] = llm.generate([PROMPT], params, lora_request=adapters[0][0], use_tqdm=False)
    adapters[0][1].check(output, greedy=False)


def test_adding_and_removing(llm, adapters):
    engine, (first, second, third) = llm.llm_engine, (each for each, _ in adapters[:3])
    assert all(map(engine.add_lora, [first, second, first, third]))
    assert engine.list_loras() == {first.lora_int_id, third.lora_int_id}
    engine.add_request("open", PROMPT, greedy(3, logprobs=1), lora_request=first)
    assert engine.remove_lora(first.lora_int_id) and not engine.remove_lora(first.lora_int_id)
    adapters[0][1].check(drain(engine)[-1])


def test_busy_adapters_starve_nobody(adapters):
    """The base model passes a request that waits for the slot, and later arrivals don't."""
    (busy, _), (other, _) = adapters[:2]
    with start(enable_lora=True) as llm:
        engine, ended = llm.llm_engine, []
        for name, request in ("first", busy), ("other", other), ("early", busy), ("base", None):
            engine.add_request(name, [5], greedy(3), lora_request=request)
        for step in range(9):
            ended += [output.request_id for output in engine.step() if output.finished]
            engine.add_request(f"late {step}", [5], greedy(3), lora_request=busy)
    assert ended[:4] == ["first", "early", "base", "other"]


def rewrite(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()}
    save_file(dict(change(name, each) for name, each in tensors.items()), folder / WEIGHTS)


FAULTS = {
    "no folder": shutil.rmtree,
    "no adapter_config": lambda folder: (folder / CONFIG).unlink(),
    "no adapter_model": lambda folder: (folder / WEIGHTS).unlink(),
    "not JSON": lambda folder: (folder / CONFIG).write_text("{"),
    "cut short": lambda folder: (folder / WEIGHTS).write_bytes(b"1234"),
    "use_dora": lambda folder: edit_json(folder / CONFIG, use_dora=True),
    "modules_to_save": lambda folder: edit_json(folder / CONFIG, modules_to_save=["lm_head"]),
    "pissa": lambda folder: edit_json(folder / CONFIG, init_lora_weights="pissa"),
    "invented_later": lambda folder: edit_json(folder / CONFIG, invented_later=1),
    "peft_type": lambda folder: edit_json(folder / CONFIG, peft_type="IA3"),
    "lora_alpha": lambda folder: edit_json(folder / CONFIG, lora_alpha="8"),
    "rank_pattern": lambda folder: edit_json(folder / CONFIG, rank_pattern={"(": 1}),
    "has the shapes": lambda folder: rewrite(folder, lambda name, x: (name, x[:-1])),
    "model lacks": lambda folder: rewrite(folder, lambda name, x: (name.replace(".1.", ".7."), x)),
    "aren't finite": lambda folder: rewrite(folder, lambda name, x: (name, x / 0)),
}


@pytest.mark.parametrize("phrase", FAULTS)
def test_a_bad_adapter_fails_its_request_alone(llm, adapters, copy, phrase):
    FAULTS[phrase](Path(copy.lora_path))
    engine = llm.llm_engine
    engine.add_request("good", PROMPT, greedy(2, logprobs=1), lora_request=adapters[0][0])
    with pytest.raises(VLLMValidationError, match=f"'copy'.*{phrase}") as caught:
        engine.add_request("bad", PROMPT, greedy(), lora_request=copy)
    assert copy.lora_path not in str(caught.value)
    adapters[0][1].check(drain(engine)[-1])


def test_a_rank_over_the_limit(llm):
    with pytest.raises(VLLMValidationError, match="rank is 17, and max_lora_rank is 16"):
        llm.generate([PROMPT], lora_request=adapter(r=17)[0])


def test_pickled_weights_and_a_config_from_windows(llm, adapters, copy):
    folder = Path(copy.lora_path)
    torch.save(load_file(folder / WEIGHTS), folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=1)
    (folder / CONFIG).write_text(f"\ufeff{text}\n\n", newline="\r\n")
    check(llm, [(replace(copy, lora_path=folder), adapters[0][1])])
