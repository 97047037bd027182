"""A random LoRA adapter, with the oracle into which it is merged."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from vllm.testing.oracle import Oracle

_RANK = 4


def random_adapter(oracle: Oracle, folder: Path, excluded: str) -> Oracle:
    """Write one as PEFT does, for each linear layer whose name has no match for `excluded`."""
    from transformers.pytorch_utils import Conv1D

    merged = copy.copy(oracle)
    merged.model = copy.deepcopy(oracle.model)
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, module in merged.model.named_modules():
        if not isinstance(module, torch.nn.Linear | Conv1D) or re.search(excluded, name):
            continue
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        outputs, inputs = weight.shape
        down = torch.randn(_RANK, inputs, generator=generator)
        up = torch.randn(outputs, _RANK, generator=generator) * weight.std().item() / 10
        weight += (up @ down).to(weight.device)
        tensors[f"base_model.model.{name}.lora_A.weight"] = down
        tensors[f"base_model.model.{name}.lora_B.weight"] = up
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return merged
