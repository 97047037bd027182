"""Random adapters that PEFT saves, each with PEFT's own model as its oracle."""

import atexit
import itertools
import shutil
import tempfile
import warnings

import torch

from support.checkpoints import checkpoint
from support.oracle import Oracle
from vllm.lora.request import LoRARequest

_IDS = itertools.count(1)


def adapter(family="llama", max_model_len=None, unfrozen=(), **options):
    """A `LoRARequest` and its `Oracle`. `options` are `LoraConfig`'s.

    The base's tensors whose names end as in `unfrozen` are trained too, and PEFT saves them.
    """
    from peft import LoraConfig, get_peft_model

    number, reference = next(_IDS), Oracle(checkpoint(family), max_model_len)
    folder = tempfile.mkdtemp(prefix="adapter-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    config = LoraConfig(**{"r": 4, "lora_alpha": 16, "target_modules": "all-linear", **options})
    with warnings.catch_warnings(action="ignore"):
        reference.model = get_peft_model(reference.model, config).eval()
        generator = torch.Generator().manual_seed(number)
        for name, tensor in reference.model.named_parameters():
            if "lora_" in name:
                tensor.data.normal_(0, 0.06, generator=generator)
            elif tensor.requires_grad or name.endswith(unfrozen):
                tensor.data += 0.1 * torch.randn(tensor.shape, generator=generator)
        reference.model.save_pretrained(folder, save_embedding_layers=bool(unfrozen) or "auto")
    return LoRARequest(f"adapter-{number}", number, folder), reference
