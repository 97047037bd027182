"""GLM-4 and later, in Transformers' format. The mixtures of experts are DeepSeek-V3's."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    DecoderLayer,
    GatedMLP,
    RMSNorm,
    Rope,
    SelfAttention,
)
from vllm_models.deepseek import DeepseekV3
from vllm_models.llama import Llama


class Glm(Llama):
    def style(self, index: int) -> AttentionStyle:
        rope = partial(Rope, interleaved=True)
        return AttentionStyle(qkv_bias=self.config.attention_bias, rope=rope)

    def make_mlp(self, index: int) -> nn.Module:
        size, inner = self.config.hidden_size, self.config.intermediate_size
        return GatedMLP(size, inner, self.config.hidden_act, merged=True)


class Glm4Layer(DecoderLayer):
    """Each half's result is normalized too, before it joins the stream."""

    def __init__(self, attention: Any, mlp: nn.Module, make_norm: Callable[[], RMSNorm]) -> None:
        super().__init__(attention, mlp, make_norm)
        self.post_self_attn_layernorm, self.post_mlp_layernorm = make_norm(), make_norm()

    def finish(self, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = super().finish(self.post_self_attn_layernorm(x)[0], stream, batch)
        return self.post_mlp_layernorm(x)[0], stream


class Glm4(Glm):
    def make_layer(self, index: int) -> nn.Module:
        return Glm4Layer(self.make_attention(index), self.make_mlp(index), self.make_norm)


class Glm4Moe(DeepseekV3):
    """GLM-4.5 to 4.7, which have GQA."""

    def make_attention(self, index: int) -> nn.Module:
        config = self.config
        norm = RMSNorm if config.use_qk_norm else None
        return SelfAttention(config, AttentionStyle(qkv_bias=config.attention_bias, qk_norm=norm))


class Glm4MoeLite(DeepseekV3):
    """GLM-4.7-Flash, which has MLA."""

    def is_dense(self, index: int) -> bool:
        return self.config.mlp_layer_types[index : index + 1] == ["dense"]
