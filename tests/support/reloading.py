"""Loading a running engine's weights again."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.checkpoints import copy_checkpoint, edit_tensors
from support.engines import greedy, start
from vllm.runner.runner import Runner

PROMPT = {"prompt_token_ids": list(range(5, 40))}


def reloadable(folder, **arguments):
    """A new engine, and a function that loads tensors on each of its ranks."""
    models, construct = [], Runner.__init__

    def note(self, *arguments, model, **keywords):
        models.append(model)
        construct(self, *arguments, model=model, **keywords)

    def load(tensors, more=False):
        for model in models:
            model.reloader.check(tensors, more=more)
        for model in models:
            model.reloader.load(tensors, more=more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Runner, "__init__", note)
        return start(str(folder), enable_prefix_caching=False, **arguments), load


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
