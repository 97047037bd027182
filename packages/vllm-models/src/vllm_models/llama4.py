"""Llama 4. Layers with RoPE see only their own chunk of positions. The others see everything."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    CheckpointError,
    DecoderLayer,
    Experts,
    GatedMLP,
    RMSNorm,
    Rope,
    Router,
    Routing,
    SelfAttention,
    Stacking,
)
from vllm_models.llama import Llama
from vllm_models.query_scale import QueryScale, ScaledAttention
from vllm_models.text_half import TextHalf


class Llama4Moe(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        count, top_k = config.num_local_experts, config.num_experts_per_tok
        sizes = config.hidden_size, config.intermediate_size, config.hidden_act
        self.router = Router(config.hidden_size, Routing(experts=count, top_k=top_k, sigmoid=True))
        stacking = Stacking(transposed=True)
        self.experts = Experts(count, top_k, *sizes, stacking=stacking, weighs_inputs=True)
        self.shared_expert = GatedMLP(*sizes, reduced_by=self.experts)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        shared = self.shared_expert(x, batch)
        return self.experts(x, *self.router(x, batch), shared)


class Llama4Layer(DecoderLayer):
    """Its MLP is stored as `feed_forward`."""

    def __init__(self, attention: Any, mlp: nn.Module, make_norm: Any) -> None:
        super().__init__(attention, mlp, make_norm)
        del self.mlp
        self.feed_forward = mlp

    def finish(self, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.post_attention_layernorm(x, stream)
        return self.feed_forward(x, batch), stream


class Llama4(TextHalf, Llama):
    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The first release gives a number for a flag."""
        if isinstance(text := values.get("text_config"), dict):
            return values | {"text_config": cls.translate_config(text)}
        flag = "attn_temperature_tuning"
        return values | {flag: bool(values[flag])} if flag in values else values

    def make_layer(self, index: int) -> nn.Module:
        return Llama4Layer(self.make_attention(index), self.make_mlp(index), self.make_norm)

    def make_attention(self, index: int) -> nn.Module:
        config, scale = self.config, None
        if config.attn_temperature_tuning and not config.no_rope_layers[index]:
            scale = QueryScale(config.attn_scale, config.floor_scale, offset=1)
        style = self.style(index)
        return SelfAttention(config, style, ScaledAttention, query_scale=scale, chunked=True)

    def style(self, index: int) -> AttentionStyle:
        config, kind = self.config, self.config.layer_types[index]
        if kind not in ("full_attention", "chunked_attention"):
            raise CheckpointError(
                f"config.json has {kind!r} in layer_types, which isn't implemented."
            )
        rotated = config.no_rope_layers[index]  # The name notwithstanding.
        return AttentionStyle(
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            qk_norm=_plain_norm if rotated and config.use_qk_norm else None,
            rope=partial(UnitRope if config.use_qk_norm else Rope, interleaved=True)
            if rotated
            else None,
            window=config.attention_chunk_size if kind == "chunked_attention" else None,
        )

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        if index in config.moe_layers:
            return Llama4Moe(config)
        return GatedMLP(config.hidden_size, config.intermediate_size_mlp, config.hidden_act)


class UnitRope(Rope):
    """Llama 4's norm follows RoPE, and so undoes any gain of its scaling. Ours comes before it."""

    def table(self, length: int, device: Any) -> Tensor:
        table = super().table(length, device)
        return table.div_(table[0, 0].clone())


def _plain_norm(size: int, eps: float) -> RMSNorm:
    norm = RMSNorm(size, eps)
    norm.has_weight = False
    return norm
