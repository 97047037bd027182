"""Weights that are loaded again, in place, answer as those of a new engine do."""

import gc

import pytest
import torch

from support import quantized
from support.checkpoints import FAMILIES, checkpoint
from support.engines import start
from support.oracle import oracle
from support.ranks import in_threads
from support.reloading import (
    answer,
    disturb,
    disturbed,
    load_singly,
    reloadable,
    scores,
    tensors_of,
)
from vllm.api import CheckpointError, Linear

Q_PROJ, NORM = "model.layers.0.self_attn.q_proj.weight", "model.norm.weight"
QUICK = {"llama-tied-biased", "gemma2", "deepseek-v3", "jamba", "gpt-neox"}


@pytest.mark.parametrize(
    "family",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.thorough) for x in FAMILIES],
)
def test_each_family(family, tmp_path):
    llm, load = reloadable(disturbed(tmp_path, family), enforce_eager=False)
    before = scores(llm)
    load_singly(load, tensors_of(checkpoint(family)))
    assert scores(llm) == scores(start(checkpoint(family), enforce_eager=False)) != before
    oracle(checkpoint(family)).check(answer(llm))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_tensor_may_be_an_update_of_its_own(dtype, tmp_path):
    llm, load = reloadable(disturbed(tmp_path, "qwen2-moe"), dtype=dtype)
    for name, tensor in tensors_of(checkpoint("qwen2-moe")).items():
        load({name: tensor})
    assert scores(llm) == scores(start(checkpoint("qwen2-moe"), dtype=dtype))


@pytest.mark.parametrize(
    "arguments",
    [
        {"quantization": "fp8", "dtype": "bfloat16"},
        {"tensor_parallel_size": 2, "quantization": "fp8"},
        {"pipeline_parallel_size": 2},
    ],
    ids=["fp8", "tp", "pp"],
)
def test_random_weights_are_replaced_on_each_rank(arguments, monkeypatch):
    in_threads(monkeypatch)
    folder = checkpoint("qwen3-moe")
    llm, load = reloadable(folder, load_format="dummy", **arguments)
    load_singly(load, tensors_of(folder))
    assert scores(llm) == scores(start(folder, **arguments))


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", sorted(path.parent.name for path in quantized.SAVED.glob("*/model.safetensors"))
)
def test_quantized_checkpoints(name, tmp_path):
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
def test_no_tensor_moves_and_no_copy_stays(quantization):
    _, load = reloadable(checkpoint("qwen3-moe"), quantization=quantization, dtype="bfloat16")
    before = live_storages()
    load_singly(load, tensors_of(checkpoint("qwen3-moe")))
    assert live_storages() <= before


def test_a_bad_update_changes_nothing():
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


def test_a_layer_that_cannot_refresh_is_named(monkeypatch):
    monkeypatch.delattr(Linear, "refresh")
    _, load = reloadable(checkpoint())
    with pytest.raises(CheckpointError, match=r"Linear, at model\.layers\.0\..* no `refresh`"):
        load(tensors_of(checkpoint()))
