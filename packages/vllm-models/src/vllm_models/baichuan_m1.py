"""Baichuan-M1: keys and values are convolved over time, and some layers have windows."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    BuildContext,
    ColumnParallelLinear,
    Convolution,
    Group,
    Linear,
    Rope,
    RowParallelLinear,
)
from vllm_models.llama import Llama, as_llama


class PairConvolution(Convolution):
    """Over keys and values side by side. A head's features share one set of taps.

    Its `channel_shard` is of the heads.
    """

    def __init__(self, heads: int, head_dim: int, width: int) -> None:
        super().__init__(2 * heads * head_dim, width)
        self.heads = heads

    def expect(self, context: BuildContext, name: str) -> None:
        self._taps = context.allocate((2, 1, 1, self.heads, 1, self.width))
        context.expect(f"{name}_k", self._taps[0])
        context.expect(f"{name}_v", self._taps[1])

    def prepare(self) -> None:
        taps = self._taps.view(2, self.heads, self.width)
        taps = (self.channel_shard.take(taps, 1) if self.channel_shard else taps).flatten(0, 1).t()
        self.weight.view(*taps.shape, -1).copy_(taps[:, :, None])

    refresh = prepare


class ConvolvingAttention(Attention):
    """The caller keeps `conv` as a submodule."""

    def __init__(self, conv: PairConvolution, *sizes: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self._conv = [conv]

    def split_heads(self, group: Group) -> None:
        super().split_heads(group)
        self._conv[0].channel_shard = self.kv_heads
        self._conv[0].channels = 2 * self.num_kv_heads * self.head_dim

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        (conv,) = self._conv
        queries, pairs = qkv.split([self.num_heads * self.head_dim, conv.channels], dim=1)
        return super().forward(torch.cat([queries, conv(pairs, batch)], dim=1), batch)


class BaichuanM1Attention(nn.Module):
    def __init__(self, config: Any, windowed: bool) -> None:
        super().__init__()
        heads, kv_heads, window = config.num_attention_heads, config.num_key_value_heads, None
        if windowed:
            heads = getattr(config, "num_swa_attention_heads", None) or heads
            kv_heads = getattr(config, "num_swa_key_value_heads", None) or kv_heads
            window = config.sliding_window
        size, head_dim = config.hidden_size, config.hidden_size // heads
        self.conv = PairConvolution(kv_heads, head_dim, config.conv_window)
        options = {"window": window, "rope": Rope(config, head_dim)}
        self.attn = ConvolvingAttention(self.conv, heads, kv_heads, head_dim, **options)
        self.W_pack = ColumnParallelLinear(size, size + 2 * kv_heads * head_dim, heads=self.attn)
        self.o_proj = RowParallelLinear(size, size, heads=self.attn)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        return self.attn(self.W_pack(x), batch)


class BaichuanM1(Llama):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        return as_llama(values, conv_window=2, sliding_window_layers=[])

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, transform=F.normalize)

    def make_attention(self, index: int) -> nn.Module:
        return BaichuanM1Attention(self.config, index in (self.config.sliding_window_layers or ()))
