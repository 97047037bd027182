"""Checkpoints with a layer for multi-token prediction, and what it should draft."""

import copy
import re

import torch
from safetensors.torch import load_file
from torch import nn

from support.checkpoints import (
    copy_checkpoint,
    edit_json,
    edit_tensors,
    random_model,
)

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
