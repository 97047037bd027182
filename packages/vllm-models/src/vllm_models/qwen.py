"""Qwen2, which is Llama with biases, and Qwen3, which normalizes queries and keys."""

from vllm.api import AttentionStyle, RMSNorm, layer_window
from vllm_models.llama import Llama


class Qwen2(Llama):
    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(qkv_bias=True, window=layer_window(self.config, index))


class Qwen3(Llama):
    def style(self, index: int) -> AttentionStyle:
        bias, window = self.config.attention_bias, layer_window(self.config, index)
        return AttentionStyle(qkv_bias=bias, output_bias=bias, qk_norm=RMSNorm, window=window)
