"""Gemma. The second adds norms, soft caps and windows. The third normalizes queries and keys."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    CheckpointError,
    DecoderLayer,
    Embedding,
    GatedMLP,
    RMSNorm,
    Rope,
    SelfAttention,
    layer_window,
)
from vllm_models.gemma3_vision import Projector, SquareProcessor
from vllm_models.llama import Llama
from vllm_models.text_half import WithTower
from vllm_models.vision import Siglip

GemmaNorm = partial(RMSNorm, plus_one=True)


class Gemma(Llama):
    def make_embedding(self) -> Embedding:
        size = self.config.hidden_size
        return Embedding(self.config.vocab_size, size, scale=size**0.5)

    def make_norm(self) -> RMSNorm:
        return GemmaNorm(self.config.hidden_size, self.config.rms_norm_eps)

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        # The first release says "gelu", but was trained with the approximation.
        activation = "gelu_tanh" if config.hidden_act == "gelu" else config.hidden_act
        return GatedMLP(config.hidden_size, config.intermediate_size, activation)


class SandwichLayer(DecoderLayer):
    """Each half's result is normalized too, before it joins the stream."""

    def __init__(self, attention: Any, mlp: nn.Module, make_norm: Callable[[], RMSNorm]) -> None:
        super().__init__(attention, mlp, make_norm)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = make_norm(), make_norm()

    def finish(self, x: Tensor, stream: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        x, stream = self.pre_feedforward_layernorm(self.post_attention_layernorm(x)[0], stream)
        return self.post_feedforward_layernorm(self.mlp(x, batch))[0], stream


class Gemma2(Gemma):
    @classmethod
    def overflows_float16(cls, config: Any) -> bool:
        return True

    def make_layer(self, index: int) -> nn.Module:
        return SandwichLayer(self.make_attention(index), self.make_mlp(index), self.make_norm)

    def make_attention(self, index: int) -> nn.Module:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping
        return SelfAttention(self.config, self.style(index), scale=scale, soft_cap=cap)

    def style(self, index: int) -> AttentionStyle:
        return replace(super().style(index), window=layer_window(self.config, index))

    def make_mlp(self, index: int) -> nn.Module:
        config = self.config
        return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_activation)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Gemma3(WithTower, Gemma2):
    """With bidirectional attention, it is EmbeddingGemma."""

    processor_classes = (SquareProcessor,)
    renames: ClassVar = Gemma2.renames | {r"\.vision_model\.": "."}
    ignored = (*Gemma2.ignored, r"^vision_tower\.head\.", r"\.position_ids$")
    fixed_options: ClassVar = {"is_causal": True, "attn_logit_softcapping": None}

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Releases of Transformers halve such a model's window in different ways."""
        if not values.get("use_bidirectional_attention"):
            return super().translate_config(values)
        return values | {"attention_radius": values.get("sliding_window", 4096) // 2}

    @classmethod
    def is_bidirectional(cls, config: Any) -> bool:
        return bool(config.get_text_config().use_bidirectional_attention)

    def make_attention(self, index: int) -> nn.Module:
        config, style = self.config, self.style(index)
        scale = config.query_pre_attn_scalar**-0.5
        if not config.use_bidirectional_attention:
            return SelfAttention(config, style, scale=scale, bidirectional_images=self.has_tower)
        if not hasattr(config, "attention_radius"):
            raise CheckpointError("use_bidirectional_attention is only for a model of text alone.")
        return SelfAttention(
            config,
            replace(style, window=None),
            scale=scale,
            bidirectional=True,
            radius=config.attention_radius if style.window else None,
        )

    def style(self, index: int) -> AttentionStyle:
        rope = partial(Rope, layer_type=self.config.layer_types[index])
        return replace(super().style(index), qk_norm=GemmaNorm, rope=rope)

    def make_encoders(self, config: Any) -> Mapping[str, nn.Module]:
        tower = Siglip(config.vision_config)
        return {"vision_tower": tower, "multi_modal_projector": Projector(config)}

    def encode(self, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        own: Any = self
        return [own.multi_modal_projector(own.vision_tower(pixels)) for pixels in stacks]
