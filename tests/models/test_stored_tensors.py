"""A stored tensor is used, or shown to be a copy, or refused."""

import pytest
import torch

from support.checkpoints import copy_checkpoint, edit_json, edit_tensors, random_prompts
from support.engines import greedy, start
from support.oracle import Oracle
from vllm.exceptions import CheckpointError
from vllm.layers.embedding import LMHead

EMBEDDING = "model.embed_tokens.weight"


def store_head(folder, family, embedding, change):
    copy_checkpoint(folder, family)
    with edit_tensors(folder) as tensors:
        tensors["lm_head.weight"] = change(tensors[embedding].clone())


def change_the_last_row(weight):
    weight[-1] *= 40
    return weight


@pytest.mark.parametrize(
    ("family", "embedding", "arguments"),
    [
        ("qwen3", EMBEDDING, {}),
        ("qwen3", EMBEDDING, {"model_impl": "transformers"}),
        ("gemma2", EMBEDDING, {}),
        ("gpt2", "transformer.wte.weight", {}),
        ("mamba", "backbone.embeddings.weight", {}),
        pytest.param("qwen3", EMBEDDING, {"tensor_parallel_size": 2}, marks=pytest.mark.thorough),
        pytest.param("qwen3", EMBEDDING, {"pipeline_parallel_size": 2}, marks=pytest.mark.thorough),
    ],
)
def test_a_head_that_differs_overrules_a_tied_config(tmp_path, family, embedding, arguments):
    store_head(tmp_path, family, embedding, change_the_last_row)
    with start(tmp_path, **arguments) as llm:
        params = greedy(2, logprobs=2, prompt_logprobs=1)
        (output,) = llm.generate(random_prompts(12), params, use_tqdm=False)
    Oracle(tmp_path).check(output, tolerance=1e-3)


@pytest.mark.parametrize(
    ("change", "tied"),
    [(torch.clone, True), (torch.Tensor.double, True), (torch.Tensor.bfloat16, False)],
)
def test_only_an_exact_copy_stays_tied(tmp_path, monkeypatch, change, tied):
    heads, prepare = [], LMHead.prepare
    monkeypatch.setattr(LMHead, "prepare", lambda head: (heads.append(head), prepare(head)))
    store_head(tmp_path, "qwen3", EMBEDDING, change)
    start(tmp_path).close()
    assert [head.tied_to is not None for head in heads] == [tied]


def test_a_classifier_with_more_than_a_weight_is_refused(tmp_path):
    copy_checkpoint(tmp_path, "qwen3")
    edit_json(tmp_path / "config.json", architectures=["Qwen3ForSequenceClassification"])
    with edit_tensors(tmp_path) as tensors:
        tensors |= {"score.weight": torch.ones(2, 64), "score.bias": torch.ones(2)}
    with pytest.raises(CheckpointError, match=r"unexpected score\.bias"):
        start(tmp_path)
