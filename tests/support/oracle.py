"""Transformers as the oracle, also for the families that it lacks."""

from functools import cache
from pathlib import Path

import torch

from support import papers
from vllm import testing


def _normalize_by_group(mamba2):
    """As the model's authors do. Transformers 5.17 takes all groups together, and 5.27 doesn't."""
    from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

    for mixer in (layer.mixer for layer in mamba2.backbone.layers):
        if not hasattr(old := mixer.norm, "group_size"):
            size = len(old.weight)
            mixer.norm = Zamba2RMSNormGated(size, size // mixer.n_groups, old.variance_epsilon)
            mixer.norm.weight = old.weight


class Oracle(testing.Oracle):
    """A checkpoint that has a twin (see `support.twins`) is answered for by that. Attention that
    Transformers lacks comes from `support.papers`.
    """

    def __init__(self, model, *arguments, **keywords):
        model = twin if (twin := Path(model, "twin")).is_dir() else model
        super().__init__(model, *arguments, **keywords)
        if self.model.config.model_type == "mamba2":
            _normalize_by_group(self.model)
        self._paper = papers.attention_of(self.model.config)
        if self._paper:
            self.model.config._attn_implementation, self.pad_to = self._paper, 0

    def inputs(self, batch):
        if self._paper:
            return {"position_ids": torch.zeros_like(batch)}
        return self._alibi(batch) if getattr(self.model.config, "alibi", False) else {}

    def _alibi(self, batch):
        """Inputs under which a Llama turns nothing, and adds Bloom's biases to its scores."""
        from transformers.models.bloom.modeling_bloom import build_alibi_tensor

        heads, length = self.model.config.num_attention_heads, batch.shape[1]
        biases = build_alibi_tensor(torch.ones_like(batch), heads, torch.float32)
        future = torch.full((length, length), -torch.inf, device=batch.device).triu(1)
        return {"attention_mask": (biases + future)[None], "position_ids": torch.zeros_like(batch)}


oracle = cache(Oracle)
