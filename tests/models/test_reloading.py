"""Weights that are loaded again, in place, answer as those of a new engine do."""

import gc
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support import quantized
from support.checkpoints import FAMILIES, checkpoint, copy_checkpoint, edit_tensors
from support.engines import greedy, start
from support.oracle import oracle
from support.ranks import in_threads
from vllm.api import CheckpointError, Linear
from vllm.runner.runner import Runner

PROMPT = {"prompt_token_ids": list(range(5, 40))}
Q_PROJ, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"
QUICK = {"llama-tied-biased", "gemma2", "deepseek-v3", "jamba", "gpt-neox"}


@pytest.fixture
def reloadable(monkeypatch):
    """Starts an engine, and gives a function that loads tensors on each of its ranks."""
    models, construct = [], Runner.__init__

    def note(self, *arguments, model, **keywords):
        models.append(model)
        construct(self, *arguments, model=model, **keywords)

    def begin(folder, **arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Runner, "__init__", note)
            llm = start(str(folder), enable_prefix_caching=False, **arguments)

        def load(tensors, more=False):
            for model in models:
                model.reloader.check(tensors, more=more)
            for model in models:
                model.reloader.load(tensors, more=more)

        return llm, load

    return begin


def answer(llm):
    return llm.generate([PROMPT], greedy(6, logprobs=3), use_tqdm=False)[0]


def scores(llm):
    steps = answer(llm).outputs[0].logprobs
    return [{token: each.logprob for token, each in step.items()} for step in steps]


def tensors_of(folder):
    return load_file(Path(folder, "model.safetensors"))


def disturb(tensors):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            tensors[name] = (tensor.float() * 0.8).to(tensor.dtype)
        elif name.endswith(("qweight", "weight_packed")):
            tensors[name] = tensor[torch.randperm(len(tensor), generator=generator)]


def disturbed(folder, family):
    with edit_tensors(copy_checkpoint(folder, family)) as tensors:
        disturb(tensors)
    return folder


def load_singly(load, tensors):
    """In any order, from memory that is reused after each call."""
    for name in random.Random(0).sample(sorted(tensors), len(tensors)):
        tensor = tensors[name].clone()
        load({name: tensor}, more=True)
        tensor.zero_()
    load({})


@pytest.mark.parametrize(
    "family",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.thorough) for x in FAMILIES],
)
def test_each_family(family, reloadable, tmp_path):
    llm, load = reloadable(disturbed(tmp_path, family), enforce_eager=False)
    before = scores(llm)
    load_singly(load, tensors_of(checkpoint(family)))
    assert scores(llm) == scores(start(checkpoint(family), enforce_eager=False)) != before
    oracle(checkpoint(family)).check(answer(llm))


@pytest.mark.parametrize(
    "arguments",
    [
        {"quantization": "fp8", "dtype": "bfloat16"},
        {"tensor_parallel_size": 2, "quantization": "fp8"},
        {"pipeline_parallel_size": 2},
    ],
    ids=["fp8", "tp", "pp"],
)
def test_random_weights_are_replaced_on_each_rank(arguments, reloadable, monkeypatch):
    in_threads(monkeypatch)
    folder = checkpoint("qwen3-moe")
    llm, load = reloadable(folder, load_format="dummy", **arguments)
    load_singly(load, tensors_of(folder))
    assert scores(llm) == scores(start(folder, **arguments))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in quantized.SAVED.glob("*/model.safetensors"))
)
def test_quantized_checkpoints(name, reloadable, tmp_path):
    arguments = {"skip_tokenizer_init": True, "max_model_len": 128, "dtype": "bfloat16"}
    llm, load = reloadable(quantized.copy_saved(name, tmp_path, disturb), **arguments)
    before = scores(llm)
    load_singly(load, tensors_of(quantized.SAVED / name))
    assert scores(llm) == scores(start(str(quantized.SAVED / name), **arguments)) != before


def live_storages():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
    return {(each.data_ptr(), each.nbytes()) for each in storages}


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_no_tensor_moves_and_no_copy_stays(quantization, reloadable):
    _, load = reloadable(checkpoint("qwen3-moe"), quantization=quantization, dtype="bfloat16")
    before = live_storages()
    load_singly(load, tensors_of(checkpoint("qwen3-moe")))
    assert live_storages() <= before


def test_a_bad_update_changes_nothing(reloadable):
    llm, load = reloadable(checkpoint("llama-tied-biased"), quantization="fp8", dtype="bfloat16")
    before, stored = scores(llm), tensors_of(checkpoint("llama-tied-biased"))
    table = stored["model.embed_tokens.weight"]
    bad_updates = {
        "no tensor named model.other": {"model.other": table},
        "q_proj.weight has the shape": {Q_PROJ: stored[Q_PROJ][1:]},
        "lacks .*k_proj.weight": {Q_PROJ: 2 * stored[Q_PROJ]},
        "lm_head.weight differs": {"lm_head.weight": -table, "model.embed_tokens.weight": table},
    }
    for message, tensors in bad_updates.items():
        with pytest.raises(CheckpointError, match=message):
            load({NORM: 2 * stored[NORM], **tensors})
    assert scores(llm) == before


def test_a_layer_that_cannot_refresh_is_named(reloadable, monkeypatch):
    monkeypatch.delattr(Linear, "refresh")
    _, load = reloadable(checkpoint())
    with pytest.raises(CheckpointError, match=r"Linear, at model\.layers\.0\..* no `refresh`"):
        load(tensors_of(checkpoint()))
