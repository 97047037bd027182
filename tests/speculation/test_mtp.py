"""A checkpoint's own layer drafts as the papers say, built here from Transformers' parts."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from support.checkpoints import (
    checkpoint,
    copy_checkpoint,
    edit_json,
    edit_tensors,
    random_model,
    random_prompts,
)
from support.engines import greedy, start
from support.speculation import FEW, counts
from vllm.exceptions import CheckpointError
from vllm.speculation.drafter import Drafter

MTP = {"method": "mtp", "num_speculative_tokens": 3, "adaptive": False}
QWEN = {"layers.0": "mtp.layers.0", "norm": "mtp.norm", "fc": "mtp.fc"}
QWEN |= {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden"}
DEEPSEEK = {"layers.0": "model.layers.2", "norm": "model.layers.2.shared_head.norm"}
DEEPSEEK |= {
    "fc": "model.layers.2.eh_proj",
    "enorm": "model.layers.2.enorm",
    "hnorm": "model.layers.2.hnorm",
}


def with_head(family, folder):
    """Writes a checkpoint, and returns a function that drafts as its head should."""
    is_qwen, target = family.startswith("qwen"), random_model(family)
    own = {"full_attention_interval": 1} if is_qwen else {"first_k_dense_replace": 0}
    inner = random_model(family, num_hidden_layers=1, **own)
    inner.save_pretrained(folder / "inner")
    tensors = {
        k.removeprefix("model."): x
        for k, x in load_file(folder / "inner/model.safetensors").items()
    }
    torch.manual_seed(0)
    fc, enorm, hnorm = nn.Linear(128, 64, False), *(copy.deepcopy(inner.model.norm) for _ in "eh")
    for name, module in ("fc", fc), ("enorm", enorm), ("hnorm", hnorm):
        tensors[f"{name}.weight"] = module.weight.data.add_(torch.randn_like(module.weight) / 9)
    with edit_tensors(copy_checkpoint(folder, family)) as stored:
        for old, new in (QWEN if is_qwen else DEEPSEEK).items():
            stored |= {
                re.sub(f"^{old}", new, k): x for k, x in tensors.items() if k.startswith(old)
            }
        if not is_qwen:
            stored["model.layers.2.shared_head.head.weight"] = stored["lm_head.weight"].clone()
    edit_json(folder / "config.json", num_nextn_predict_layers=1)

    @torch.inference_mode()
    def propose(tokens, count):
        states, tokens = target.model(torch.tensor([tokens[:-1]])).last_hidden_state, list(tokens)
        for _ in range(count):
            following = target.model.embed_tokens(torch.tensor([tokens[1:]]))
            x = fc(torch.cat([enorm(following), hnorm(states)], -1))
            last = inner.model(inputs_embeds=x).last_hidden_state[:, -1:]
            tokens.append(int(target.lm_head(last).argmax()))
            states = torch.cat([states, last], 1)
        return tokens[-count:]

    return propose


@pytest.mark.parametrize("family", ["deepseek-v3", "glm4-moe", "qwen3.5"])
def test_drafts_and_outputs(family, tmp_path, monkeypatch):
    propose, made, draft = with_head(family, tmp_path), [], Drafter.draft

    def watched(self, plan):
        for index, tokens in (found := draft(self, plan)()).items():
            made.append((plan.starts[index] + plan.counts[index] - len(tokens), tokens))
        return lambda: found

    prompts, sampled = random_prompts(30, 9), greedy(40, temperature=2, seed=1)
    with start(tmp_path) as llm:
        expected = [each.outputs[0].token_ids for each in llm.generate(prompts, sampled)]
    with start(tmp_path, speculative_config=MTP, max_num_batched_tokens=16) as llm:
        assert [each.outputs[0].token_ids for each in llm.generate(prompts, sampled)] == expected
        assert counts(llm)["accepted_tokens_per_pos"][1]
        monkeypatch.setattr(Drafter, "draft", watched)
        (prompt,) = random_prompts(21, seed=5)
        tokens = prompt + list(llm.generate([prompt], greedy(8))[0].outputs[0].token_ids)
    assert len(made) > 3
    for length, drafted in made:
        assert drafted == propose(tokens[:length], len(drafted))


@pytest.mark.thorough
def test_on_two_ranks(tmp_path):
    with_head("qwen3.5", tmp_path)
    answers, params = [], greedy(20, allowed_token_ids=FEW)
    for settings in {}, {"speculative_config": MTP, "tensor_parallel_size": 2}:
        with start(tmp_path, **settings) as llm:
            answers.append(llm.generate(random_prompts(9), params)[0].outputs[0].token_ids)
    assert answers[0] == answers[1]


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "no layer for multi-token"), ("qwen3.5", "lacks")]
)
def test_a_checkpoint_with_no_such_layer_is_refused(family, cause):
    with pytest.raises(CheckpointError, match=cause):
        start(checkpoint(family), speculative_config=MTP)
