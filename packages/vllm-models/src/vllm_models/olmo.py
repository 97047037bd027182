"""OLMo: Llama with norms that learn nothing, and optional clipping."""

from typing import Any

from torch import Tensor, nn

from vllm.api import AttentionStyle, Batch, LayerNorm, RMSNorm, SelfAttention
from vllm_models.llama import Llama


class ClippedAttention(SelfAttention):
    def __init__(self, config: Any, style: AttentionStyle) -> None:
        super().__init__(config, style)
        self.limit = config.clip_qkv

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.qkv_proj(x).clamp_(-self.limit, self.limit), batch)


class Olmo(Llama):
    def make_norm(self) -> RMSNorm:
        return LayerNorm(self.config.hidden_size, 1e-5, weight=False)

    def make_attention(self, index: int) -> nn.Module:
        kind = SelfAttention if self.config.clip_qkv is None else ClippedAttention
        return kind(self.config, self.style(index))
