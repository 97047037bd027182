"""Llama, and Mistral, which adds a sliding window."""

from functools import partial
from typing import Any, ClassVar

from torch import nn

from vllm.api import AttentionStyle, DecoderLM, SelfAttention, layer_window


class Llama(DecoderLM):
    fixed_options: ClassVar = DecoderLM.fixed_options | {"quantization_bit": 0}

    def make_attention(self, index: int) -> nn.Module:
        if getattr(self.config, "dual_chunk_attention_config", None):
            from vllm_models.dual_chunk.layer import DualChunkAttention  # Few checkpoints ask.

            return SelfAttention(self.config, self.style(index), partial(DualChunkAttention, index))
        return super().make_attention(index)


class Mistral(Llama):
    def style(self, index: int) -> AttentionStyle:
        return AttentionStyle(window=layer_window(self.config, index))


def as_llama(values: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """Has a family's config read as Llama's, and not by code that comes with the checkpoint."""
    return defaults | values | {"model_type": "llama", "auto_map": None}
