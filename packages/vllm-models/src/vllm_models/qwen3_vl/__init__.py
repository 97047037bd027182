"""Qwen3-VL, whose vision Qwen3.5 has too, but for DeepStack."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from vllm.api import (
    AttentionStyle,
    Batch,
    BuildContext,
    CheckpointError,
    DecoderLayer,
    DecoderLM,
    Experts,
    Layer,
    MRope,
    RMSNorm,
    Rope,
    Router,
    Routing,
    SparseMLP,
    Stacking,
    checks,
)
from vllm_models.qwen3_vl.processors import Images, Videos
from vllm_models.qwen3_vl.tower import Tower
from vllm_models.qwen_moe import has_experts
from vllm_models.text_half import WithTower


class Qwen3Vision(WithTower):
    processor_classes = Images, Videos
    sections: ClassVar[Sequence[int]]  # Where the config has no `mrope_section`.
    taps: Sequence[int] = ()
    visual: Tower

    def make_encoders(self, config: Any) -> Mapping[str, nn.Module]:
        return {"visual": Tower(config.vision_config, self.taps)}

    def make_rope(self, config: Any, head_dim: int) -> Rope:
        """Time, row and column take turns at the frequencies, and time has any that are left."""
        plain = Rope(config, head_dim)
        if not self.has_tower:
            return plain
        counts = config.rope_parameters.get("mrope_section", self.sections)
        axes = [i % 3 if i // 3 < counts[i % 3] else 0 for i in range(plain.dim // 2)]
        return MRope(config, head_dim, axes)

    def encode(self, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        return self.visual(stacks)


class DeepStack(Layer):
    """Adds, to the input of the layer `index`, what the tower made for that layer."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def bind(self, context: BuildContext, name: str) -> None:
        config = context.config
        stages, limits = config.parallel_config.pipeline_parallel_size, config.media_config
        layers = config.model_config.hf_config.get_text_config().num_hidden_layers
        allowed = limits.limit_mm_per_prompt["image"] + limits.limit_mm_per_prompt["video"]
        if allowed and layers // stages <= self.index:
            wanted = f"such that the first stage has layer {self.index}, which reads the tower"
            checks.refuse("pipeline_parallel_size", stages, wanted)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        for first, rows in batch.features:
            x[first : first + len(rows)] += rows.unflatten(1, (-1, x.shape[1]))[:, self.index]
        return x


class DeepStackLayer(DecoderLayer):
    def __init__(self, index: int, *parts: Any) -> None:
        super().__init__(*parts)
        self.deepstack = DeepStack(index)

    def forward(
        self, x: Tensor, residual: Tensor | None, batch: Batch, last: bool
    ) -> tuple[Tensor, Tensor]:
        return super().forward(self.deepstack(x, batch), residual, batch, last)


class Qwen3VL(Qwen3Vision, DecoderLM):
    sections = 24, 20, 20

    def __init__(self, config: Any) -> None:
        self.taps = config.vision_config.deepstack_visual_indexes
        if len(self.taps) >= (layers := config.text_config.num_hidden_layers):
            raise CheckpointError(
                f"config.json has {len(self.taps)} deepstack_visual_indexes, which need more "
                f"than its {layers} layers."
            )
        super().__init__(config)

    def make_layer(self, index: int) -> nn.Module:
        if not 0 < index <= len(self.taps):
            return super().make_layer(index)
        parts = self.make_attention(index), self.make_mlp(index), self.make_norm
        return DeepStackLayer(index, *parts)

    def style(self, index: int) -> AttentionStyle:
        return replace(super().style(index), qk_norm=RMSNorm, rope=self.make_rope)


class EitherWayExperts(Experts):
    """Published stacks are [experts, inputs, outputs]. Some fine-tunes have them the other way."""

    def bind(self, context: BuildContext, name: str) -> None:
        stored = context.slots.stored(name)[1] or {}
        down = stored.get("down_proj")
        flipped = down is not None and down.shape[1:] == (self.size, self.inner)
        self.stacking = Stacking(transposed=not flipped or self.size == self.inner)
        super().bind(context, name)


class Qwen3VLMoe(Qwen3VL):
    fixed_options: ClassVar = Qwen3VL.fixed_options | {"norm_topk_prob": True}

    def make_mlp(self, index: int) -> nn.Module:
        config, size = self.config, self.config.hidden_size
        count, top_k = config.num_experts, config.num_experts_per_tok
        if not has_experts(config, index):
            return super().make_mlp(index)
        return SparseMLP(
            Router(size, Routing(experts=count, top_k=top_k, normalize=True)),
            EitherWayExperts(count, top_k, size, config.moe_intermediate_size, config.hidden_act),
        )
