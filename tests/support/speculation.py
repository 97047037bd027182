"""Drafts for a tiny Llama, and the engine's counts of draft tokens."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama

from support.checkpoints import random_model, save_checkpoint

METHODS = ["ngram", "draft_model", "eagle3"]
FEW = list(range(40, 44))  # With few tokens to choose from, draft tokens are often accepted.
LAYERS = 7


@cache
def _root():
    folder = tempfile.mkdtemp(prefix="tiny-drafts-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@cache
def target():
    """Deep enough that EAGLE-3 reads three different layers."""
    return save_checkpoint(_root() / "target", num_hidden_layers=LAYERS)


@cache
def draft():
    """The target with noise in its weights, so it is right only at times."""
    model, generator = random_model("llama", num_hidden_layers=LAYERS), torch.Generator()
    for tensor in model.parameters():
        tensor.data += 0.01 * torch.randn(tensor.shape, generator=generator)
    model.save_pretrained(_root() / "draft")
    return str(_root() / "draft")


class EagleHead(nn.Module):
    """EAGLE-3 as its paper gives it, from Transformers' parts, on whole sequences."""

    def __init__(self, config, known, norm_first):
        super().__init__()
        size, self.known, self.norm_first = config.hidden_size, known, norm_first
        self.fc, self.lm_head = nn.Linear(3 * size, size, False), nn.Linear(size, len(known), False)
        self.midlayer = layer = llama.LlamaDecoderLayer(config, 0)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(layer.self_attn, name).out_features
            setattr(layer.self_attn, name, nn.Linear(2 * size, outputs, False))
        layer.hidden_norm, self.norm = (llama.LlamaRMSNorm(size, config.rms_norm_eps) for _ in "ab")
        self.embed_tokens = nn.Embedding(config.vocab_size, size)
        self.rope = llama.LlamaRotaryEmbedding(config)
        generator = torch.Generator().manual_seed(1)
        for tensor in self.parameters():
            tensor.data.normal_(float(tensor.ndim == 1), 0.15, generator=generator)

    def forward(self, states, following):
        layer, count = self.midlayer, len(following)
        normed = layer.hidden_norm(states)
        x = torch.cat([layer.input_layernorm(self.embed_tokens(following)), normed], 1)[None]
        turns = self.rope(x, torch.arange(count)[None])
        future = torch.full((1, 1, count, count), -torch.inf).triu(1)
        x = layer.self_attn(x, turns, future)[0][0] + (normed if self.norm_first else states)
        return x + layer.mlp(layer.post_attention_layernorm(x))

    @torch.inference_mode()
    def propose(self, model, tokens, count):
        hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        states, tokens = self.fc(torch.cat([hidden[i][0] for i in self.taps], 1)), list(tokens)
        for _ in range(count):
            last = self(states, torch.tensor(tokens[1:]))[-1:]
            tokens.append(self.known[self.lm_head(self.norm(last)).argmax()])
            states = torch.cat([states, last])
        return tokens[-count:]


@cache
def eagle(layout):
    """A folder and its head, which knows only `FEW`. Its authors' layout, or speculators'."""
    config = transformers.AutoConfig.from_pretrained(target(), num_hidden_layers=1)
    config._attn_implementation, original = "eager", layout == "original"
    head, values = EagleHead(config, FEW, norm_first=not original), config.to_dict()
    tensors = head.state_dict() | {"d2t": torch.tensor(FEW) - torch.arange(len(FEW))}
    tensors["t2d"] = torch.isin(torch.arange(config.vocab_size), torch.tensor(FEW))
    if original:
        del tensors["embed_tokens.weight"]
        head.embed_tokens = random_model("llama", num_hidden_layers=LAYERS).model.embed_tokens
        head.taps = 2, LAYERS // 2, LAYERS - 3
    else:
        tensors = {name.replace("midlayer", "layers.0"): x for name, x in tensors.items()}
        head.taps = 0, 5, 2
        values = {
            "architectures": ["Eagle3Speculator"],
            "auto_map": {"": "eagle3.Eagle3SpeculatorConfig"},
            "eagle_aux_hidden_state_layer_ids": head.taps,
            "norm_before_residual": True,
            "transformer_layer_config": values,
        }
    (folder := _root() / f"{layout}-EAGLE3").mkdir()
    (folder / "config.json").write_text(json.dumps(values | {"draft_vocab_size": len(FEW)}))
    save_file(tensors, folder / "model.safetensors")
    return str(folder), head


def speculation(method, /, **values):
    """A `speculative_config` that drafts in every step that it can."""
    own = {"prompt_lookup_min": 1}
    if method != "ngram":
        own = {"model": eagle("original")[0] if method == "eagle3" else draft()}
    return {"method": method, "num_speculative_tokens": 4, "adaptive": False, **own, **values}


def counts(llm):
    prefix = "vllm:spec_decode_num_"
    return {
        metric.name.removeprefix(prefix): getattr(metric, "values", metric.value)
        for metric in llm.get_metrics()
        if metric.name.startswith(prefix)
    }
