"""Phi-3, and Phi-4, which shares its architecture: Mistral with its projections stored merged."""

from torch import nn

from vllm.api import AttentionStyle, GatedMLP
from vllm_models.llama import Llama


class Phi3(Llama):
    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(storage="merged", window=self.config.sliding_window)

    def make_mlp(self, index: int) -> nn.Module:
        size, inner = self.config.hidden_size, self.config.intermediate_size
        return GatedMLP(size, inner, self.config.hidden_act, merged=True)
