"""Dual-chunk attention's settings, and its sparse prefill. `test_families` has the dense kind."""

import json

import pytest
import torch

from support.checkpoints import checkpoint, copy_checkpoint, random_prompts
from support.engines import greedy, start
from support.oracle import Oracle, oracle
from support.papers import chunk_distances
from vllm_models.dual_chunk.sparse import LineBudgets, Sparsity, choose_pattern

FAMILY, NAME = "qwen2-dual-chunk", "dual_chunk_attention_config"
PROMPT = random_prompts(500)
SIZES = {"chunk_size": 96, "local_size": 32, "original_max_position_embeddings": 96}


def budgets(*pairs):
    heads = {str(head): ["vertical_and_slash", *pair, 1] for head, pair in enumerate(pairs)}
    return [heads, {str(3 - int(head)): entry for head, entry in heads.items()}]


def run(folder, settings, prompts=PROMPT, **arguments):
    with start(folder, hf_overrides={NAME: settings}, **arguments) as llm:
        outputs = llm.generate(prompts, greedy(1, prompt_logprobs=1), use_tqdm=False)
        return outputs[0], " ".join(llm.llm_engine.info.kernels)


def test_the_reference_has_the_distances_of_the_reports_figure_5():
    j = torch.arange(15)
    plain, continuous = (chunk_distances(j[:, None], j, 8, 3, x).tolist() for x in (False, True))
    assert plain[6][:7] == [6, 5, 4, 3, 2, 1, 0]
    assert plain[11][:12] == [7, 6, 5, 4, 3, 6, 5, 4, 3, 2, 1, 0]
    assert plain[14] == [7, 6, 5, 4, 3, 7, 6, 5, 4, 3, 4, 3, 2, 1, 0]
    assert continuous[14] == [11, 10, 9, 8, 7, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0]


def test_chunks_need_not_be_whole_blocks():
    sizes = {"chunk_size": 50, "local_size": 7, "original_max_position_embeddings": 70}
    output, _ = run(checkpoint(FAMILY), sizes, random_prompts(150), max_num_batched_tokens=37)
    Oracle(checkpoint(FAMILY), **{NAME: sizes}).check(output)


def test_a_short_context_gets_ordinary_attention():
    output, kernels = run(checkpoint(FAMILY), {}, random_prompts(95), max_model_len=96)
    assert "dual_chunk:" not in kernels and "_dual_chunk" not in kernels
    oracle(checkpoint(FAMILY)).check(output)
    oracle(checkpoint("qwen2")).check(output)


@pytest.mark.parametrize("length", [500, 460])  # The second's last queries span two chunks.
def test_sparse_prefill_keeps_the_lines_that_the_paper_does(tmp_path, length):
    lines, prompts = budgets((20, 1), (0, 0), (5, 2), (60, 0)), random_prompts(length)
    copy_checkpoint(tmp_path, FAMILY)
    (tmp_path / "sparse_attention_config.json").write_text(json.dumps(lines), "utf-8-sig")
    output, _ = run(tmp_path, {"sparse_attention_threshold": 300}, prompts)
    sparse = Oracle(checkpoint(FAMILY), **{NAME: SIZES | {"sparse_attention_config": lines}})
    scores = torch.tensor([next(iter(x.values())).logprob for x in output.prompt_logprobs[1:]])
    for reference, same in (sparse, True), (oracle(checkpoint(FAMILY)), False):
        expected = reference.logprobs(prompts[0])[range(length - 1), prompts[0][1:]]
        assert torch.allclose(scores, expected, atol=2e-4) == same

    for off in {"sparse_attention_threshold": 500}, {"sparse_attention_enabled": False}:
        dense, _ = run(tmp_path, {"sparse_attention_threshold": 300} | off, prompts)
        oracle(checkpoint(FAMILY)).check(dense)


def test_budgets_that_cover_every_key_lose_nothing_in_any_step():
    settings = {"sparse_attention_threshold": 0, "sparse_attention_last_q": 8}
    settings["sparse_attention_config"] = budgets((500, 0), (0, 500), (900, 900), (0, 500))
    output, _ = run(checkpoint(FAMILY), settings, max_num_batched_tokens=90)
    oracle(checkpoint(FAMILY)).check(output)


def test_max_spread_keeps_the_heaviest_bands():
    diagonals = torch.rand(1, 64 * 100, generator=torch.Generator().manual_seed(0)) / 100
    diagonals[0, 64 * 70] = 1

    def bands(spread):
        sparsity = Sparsity(threshold=0, probes=64, max_spread=spread)
        lines = LineBudgets.of([(0, 220)], diagonals.device)
        return choose_pattern(diagonals.clone(), diagonals.clone(), lines, sparsity).bands[0]

    assert bands(0).sum() > 90 and bands(2).sum() == 10
    assert bands(2)[[0, 1, 2, 70]].all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"chunk_size": None}, "chunk_size"),
        ({"local_size": 60}, "local_size"),
        ({"stride": 2}, "stride"),
        ({"sparse_attention_enabled": True}, "sparse_attention_config.json"),
        ({"sparse_attention_config": budgets((1, 1))}, "4 heads of layer 0"),
        ({"sparse_attention_config": [{str(i): ["block", 1, 1] for i in range(4)}]}, "block"),
    ],
)
def test_a_setting_that_cannot_work_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        run(checkpoint(FAMILY), {"sparse_attention_threshold": 0} | settings)


def test_rope_scaling_is_refused():
    with pytest.raises(ValueError, match="no scaling"):
        start(checkpoint(FAMILY), rope_scaling={"rope_type": "linear", "factor": 2.0})
