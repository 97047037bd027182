"""Mistral 3's vision: Pixtral reads an image at its own size. Each row of tokens ends in a mark."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import (
    CheckpointError,
    Expansion,
    GatedMLP,
    ImageProcessor,
    Linear,
    RMSNorm,
    VLLMValidationError,
    checks,
)
from vllm_models.encoder_attention import EncoderAttention
from vllm_models.text_half import WithTower
from vllm_models.vision import GridRope, Packing, PatchEmbedding, encode_text, rope_frequencies

_EPS = 1e-5
_MARKS = "[IMG_BREAK]", "[IMG_END]"


class RowProcessor(ImageProcessor):
    """Shrinks an image's long side to a bound, and stretches it to whole tokens."""

    options = ("size",)
    ragged = True

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        vision, self.token_id = config.vision_config, config.image_token_index
        self.placeholder_ids = [self.token_id]
        self._side = vision.patch_size * config.spatial_merge_size
        self.require(do_resize=True, do_center_crop=False)
        size = checks.mapping("size", settings.get("size", {"longest_edge": vision.image_size}))
        self._edge = checks.integer("size's longest_edge", size.get("longest_edge"), 1)

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        shrink = max(width / self._edge, height / self._edge, 1)
        columns, rows = (-(-math.floor(each / shrink) // self._side) for each in (width, height))
        return max(columns, 1) * self._side, max(rows, 1) * self._side

    def tokens(self, width: int, height: int) -> int:
        return width * height // self._side**2

    def largest(self, tokens: int) -> tuple[int, int]:
        side = min(self._edge, math.ceil(math.sqrt(tokens)) * self._side)
        return self.size_for(side, side)

    def expand(self, image: Any, tokenizer: Any) -> Expansion:
        fitted, marks = self.fit(image), encode_text(tokenizer, "".join(_MARKS))
        if len(marks) != len(_MARKS):
            message = f"The tokenizer lacks {' or '.join(_MARKS)}, which this model's images need."
            raise VLLMValidationError(message, parameter="multi_modal_data")
        columns, rows = (each // self._side for each in fitted.size)
        ids = [*[self.token_id] * columns, marks[0]] * rows
        return Expansion([*ids[:-1], marks[1]], [fitted])


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.num_attention_heads
        self.attention_norm, self.ffn_norm = RMSNorm(size, _EPS), RMSNorm(size, _EPS)
        qkv = Linear(size, dict.fromkeys(("q_proj", "k_proj", "v_proj"), size))
        self.attention = nn.ModuleDict({"qkv_proj": qkv, "o_proj": Linear(size, size)})
        self.rope = GridRope(2 * heads, size // heads)
        self.attend = EncoderAttention(heads, size // heads)
        self.feed_forward = GatedMLP(size, config.intermediate_size, config.hidden_act)

    def forward(
        self, x: Tensor, residual: Tensor | None, packing: Packing, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.attention_norm(x, residual)
        qkv = self.rope.op(self.attention["qkv_proj"](x), table, packing.coordinates)
        x = packing.attend(self.attend, *qkv.chunk(3, dim=1))
        x, stream = self.ffn_norm(self.attention["o_proj"](x), stream)
        return self.feed_forward(x, None), stream


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.patch_conv, self.ln_pre = PatchEmbedding(size, config.patch_size), RMSNorm(size, _EPS)
        self.transformer: Any = nn.Module()
        self.transformer.layers = nn.ModuleList(
            Block(config) for _ in range(config.num_hidden_layers)
        )

    def forward(self, stacks: Sequence[Tensor], merge: int) -> tuple[Tensor, Packing]:
        config = self.config
        packing = Packing(stacks, config.patch_size, merge)
        pairs = config.hidden_size // config.num_attention_heads // 2
        by_turns = rope_frequencies(config, pairs, packing.device)  # For rows, and for columns.
        table = packing.rope_table(torch.cat([by_turns[::2], by_turns[1::2]]))
        x, residual = self.ln_pre(packing.pack(map(self.patch_conv, stacks)))[0], None
        for layer in self.transformer.layers:
            x, residual = layer(x, residual, packing, table)
        return x + residual, packing


class Projector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        inputs, size = config.vision_config.hidden_size, config.text_config.hidden_size
        self.merge, bias = config.spatial_merge_size, config.multimodal_projector_bias
        self.norm = RMSNorm(inputs, config.text_config.rms_norm_eps)
        self.patch_merger = nn.ModuleDict({"merging_layer": Linear(inputs * self.merge**2, inputs)})
        self.linear_1 = Linear(inputs, size, bias, activation=config.projector_hidden_act)
        self.linear_2 = Linear(size, size, bias)

    def forward(self, x: Tensor) -> Tensor:
        by_feature = self.norm(x)[0].unflatten(0, (-1, self.merge**2)).mT
        x = self.patch_merger["merging_layer"](by_feature.flatten(1).contiguous())
        return self.linear_2(self.linear_1(x))


class PixtralVision(WithTower):
    processor_classes = (RowProcessor,)
    vision_tower: Tower
    multi_modal_projector: Projector

    def make_encoders(self, config: Any) -> Mapping[str, nn.Module]:
        vision = config.vision_config
        if config.vision_feature_layer not in (-1, vision.num_hidden_layers):
            raise CheckpointError(
                f"config.json sets vision_feature_layer to {config.vision_feature_layer!r:.100}, "
                "which isn't implemented. It must be -1."
            )
        return {"vision_tower": Tower(vision), "multi_modal_projector": Projector(config)}

    def encode(self, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        x, packing = self.vision_tower(stacks, self.multi_modal_projector.merge)
        return packing.unpack(self.multi_modal_projector(x))
