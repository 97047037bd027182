"""Baichuan 1 and 2. The 13B models use ALiBi for RoPE, and the second normalizes its head."""

from dataclasses import replace
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import nn

from vllm.api import AttentionStyle, Linear, SelfAttention
from vllm_models.llama import Llama, as_llama

_HIDDEN_SIZE_13B = 5120
_VOCAB_SIZE_2 = 125696


class Baichuan(Llama):
    renames: ClassVar = Llama.renames | {r"\.W_pack\.": ".qkv_proj."}

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The four models differ only in their code, so sizes stand in for the missing options."""
        return as_llama(
            values,
            alibi=values.get("hidden_size") == _HIDDEN_SIZE_13B,
            normalize_head=values.get("vocab_size", 0) >= _VOCAB_SIZE_2,
            max_position_embeddings=values.get("model_max_length", 4096),
        )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.normalize_head:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, transform=F.normalize)

    def make_attention(self, index: int) -> nn.Module:
        config, style = self.config, AttentionStyle(storage="merged")
        if not config.alibi:
            return SelfAttention(config, style)
        slopes = alibi_slopes(config.num_attention_heads)
        return SelfAttention(config, replace(style, rope=None), alibi_slopes=slopes)


def alibi_slopes(heads: int) -> list[float]:
    """A geometric series. Heads past a power of two take the terms that fall between."""
    whole = 1 << heads.bit_length() - 1
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * whole, 2)]
    return [2 ** (-4 * step / whole) for step in steps[:heads]]
