"""Qwen2.5-VL: images keep their size and shape, and RoPE knows each token's row and column."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from vllm.api import (
    Attention,
    Batch,
    BuildContext,
    CheckpointError,
    GatedMLP,
    GridRopeOp,
    ImageProcessor,
    Linear,
    RMSNorm,
    Rope,
    SelfAttention,
    VisionLM,
    checks,
)
from vllm_models.encoder_attention import EncoderAttention
from vllm_models.qwen import Qwen2
from vllm_models.text_half import text_config
from vllm_models.vision import GridRope, PatchEmbedding, rope_frequencies

_VISION_EPS = 1e-6


class ScaleProcessor(ImageProcessor):
    """Rounds each side to whole tokens, within bounds on the area."""

    options: ClassVar[Sequence[str]] = ("min_pixels", "max_pixels", "fps")  # The last does nothing.
    axes = 3  # Time, row and column.

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        vision, size = config.vision_config, checks.mapping("size", settings.get("size", {}))
        self.token_id = config.image_token_id
        around = config.vision_start_token_id, config.vision_end_token_id
        self.placeholder_ids = [around[0], self.token_id, around[1]]
        self.require(
            do_resize=True, patch_size=vision.patch_size, merge_size=vision.spatial_merge_size
        )
        self._side = vision.patch_size * vision.spatial_merge_size  # Of one token.
        min_pixels = size.get("shortest_edge") or size.get("min_pixels") or 56 * 56
        max_pixels = size.get("longest_edge") or size.get("max_pixels") or 28 * 28 * 1280
        self._max_pixels = self.count("max_pixels", max_pixels)
        self._min_pixels = min(self.count("min_pixels", min_pixels), self._max_pixels)

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        return self._scaled(width, height, 1, self._max_pixels)

    def _scaled(self, width: int, height: int, frames: int, max_pixels: int) -> tuple[int, int]:
        side, sizes = self._side, (width, height)
        columns, rows = (round(each / side) for each in sizes)
        if frames * columns * rows * side**2 > max_pixels:
            shrink = math.sqrt(frames * width * height / max_pixels)
            columns, rows = (max(1, math.floor(each / shrink / side)) for each in sizes)
        elif frames * columns * rows * side**2 < self._min_pixels:
            grow = math.sqrt(self._min_pixels / (frames * width * height))
            columns, rows = (math.ceil(each * grow / side) for each in sizes)
        return columns * side, rows * side

    def tokens(self, width: int, height: int) -> int:
        return width * height // self._side**2

    def largest(self, tokens: int) -> tuple[int, int]:
        side = math.ceil(math.sqrt(min(tokens, self._max_pixels / self._side**2))) * self._side
        return side, side

    def coordinates(self, width: int, height: int) -> np.ndarray:
        return np.indices((1, height // self._side, width // self._side)).reshape(3, -1).T


class VisionBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, heads = config.hidden_size, config.num_heads
        self.norm1, self.norm2 = RMSNorm(size, _VISION_EPS), RMSNorm(size, _VISION_EPS)
        self.attn = nn.ModuleDict(
            {"qkv": Linear(size, 3 * size, bias=True), "proj": Linear(size, size, bias=True)}
        )
        self.rope = GridRope(2 * heads, size // heads)
        self.attend = EncoderAttention(heads, size // heads)
        self.mlp = GatedMLP(size, config.intermediate_size, config.hidden_act, bias=True)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        rope_inputs: tuple[Tensor, Tensor],
        windows: list[Any],
    ) -> tuple[Tensor, Tensor]:
        """In each image, the patches come as `windows`: (how many, the patches in each)."""
        x, stream = self.norm1(x, residual)
        lengths = [count * size for count, size in windows]
        qkv = self.rope.op(self.attn["qkv"](x), *rope_inputs).unflatten(0, (-1, sum(lengths)))
        parts = zip(qkv.split(lengths, dim=1), windows, strict=True)
        x = torch.cat([self.attend(part, size) for part, (_, size) in parts], dim=1)
        x, stream = self.norm2(self.attn["proj"](x.flatten(0, 1)), stream)
        return self.mlp(x, None), stream


class VisionEncoder(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        patches = PatchEmbedding(size, config.patch_size, config.temporal_patch_size)
        self.patch_embed = nn.ModuleDict({"proj": patches})
        self.blocks = nn.ModuleList(VisionBlock(config) for _ in range(config.depth))
        self._merged = merged = size * config.spatial_merge_size**2
        mlp = nn.Sequential(
            Linear(merged, merged, bias=True, activation="gelu"),
            nn.Identity(),  # Checkpoints count the activation.
            Linear(merged, config.out_hidden_size, bias=True),
        )
        self.merger = nn.ModuleDict({"ln_q": RMSNorm(size, _VISION_EPS), "mlp": mlp})

    def forward(self, pixels: Tensor) -> Tensor:
        config, images, device = self.config, len(pixels), pixels.device
        merge = config.spatial_merge_size
        rows, columns = (side // config.patch_size for side in pixels.shape[1:3])
        patches = torch.arange(rows * columns, device=device).view(rows, columns)
        tokens = torch.arange(rows * columns // merge**2, device=device).view(rows // merge, -1)
        order, windows = _by_window(tokens, config.window_size // config.patch_size // merge)
        windows = [(count, size * merge**2) for count, size in windows]
        indices = _tiles(patches, merge, merge)[order].flatten()

        coordinates = torch.stack([indices // columns, indices % columns], dim=1).int()
        rope_inputs = self._table(max(rows, columns), device), coordinates.repeat(images, 1)
        x, residual = self.patch_embed["proj"](pixels)[:, indices].flatten(0, 1), None
        for number, block in enumerate(self.blocks):
            whole = number in config.fullatt_block_indexes
            x, residual = block(x, residual, rope_inputs, [(1, len(indices))] if whole else windows)
        x = self.merger["mlp"](self.merger["ln_q"](x, residual)[0].view(-1, self._merged))
        return x.unflatten(0, (images, -1))[:, order.argsort()]

    def _table(self, length: int, device: torch.device) -> Tensor:
        """Rows and columns each get all of the frequencies."""
        config = self.config
        pairs = config.hidden_size // config.num_heads // 4
        frequencies = rope_frequencies(config, pairs, device)
        angles = torch.arange(length, device=device).float().outer(frequencies.repeat(2))
        return torch.cat([angles.cos(), angles.sin()], dim=1)


def _tiles(grid: Tensor, height: int, width: int) -> Tensor:
    """[tiles, height * width]"""
    return grid.unfold(0, height, height).unfold(1, width, width).reshape(-1, height * width)


def _by_window(grid: Tensor, side: int) -> tuple[Tensor, list[tuple[int, int]]]:
    """`grid`'s values with windows of one size together, which spares attention any mask."""
    groups = [
        _tiles(part, min(side, part.shape[0]), min(side, part.shape[1]))
        for band in grid.tensor_split([grid.shape[0] // side * side], dim=0)
        for part in band.tensor_split([grid.shape[1] // side * side], dim=1)
        if part.numel()
    ]
    return torch.cat([group.flatten() for group in groups]), [(len(x), x.shape[1]) for x in groups]


class MRopeAttention(Attention):
    """M-RoPE: rotates queries and keys by the tokens' coordinates, and not by their positions."""

    def __init__(self, config: Any, *sizes: int, rope: Rope, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self._rope, size = rope, self.head_dim
        self._sections = sections = config.rope_parameters.get("mrope_section") or ()
        if len(sections) != ScaleProcessor.axes or not 2 * sum(sections) == rope.dim == size:
            raise CheckpointError(
                f"mrope_section in config.json must be three numbers that add up to {size // 2}, "
                f"got {sections}."
            )
        if (kind := config.rope_parameters.get("rope_type")) in ("dynamic", "longrope"):
            raise CheckpointError(f"The RoPE scaling {kind!r} isn't implemented for Qwen2.5-VL.")

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        sizes = self.num_heads + self.num_kv_heads, self.head_dim, tuple(self._sections)
        self._mrope = context.ops.bind(GridRopeOp(*sizes, context.dtype))
        length, device = context.config.model_config.max_model_len, context.platform.device
        self._cos_sin = context.shared(self._rope.key, lambda: self._rope.table(length, device))

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        assert batch.coordinates is not None
        return super().forward(self._mrope(qkv, self._cos_sin, batch.coordinates), batch)


class QwenVL(Qwen2, VisionLM):
    processor_class = ScaleProcessor
    encoder_modules = ("visual",)
    renames: ClassVar = {r"^model\.language_model\.": "model.", r"^model\.visual\.": "visual."}

    def __init__(self, config: Any) -> None:
        super().__init__(text_config(config))
        self.visual = VisionEncoder(config.vision_config)

    def make_attention(self, index: int) -> nn.Module:
        return SelfAttention(self.config, self.style(index), partial(MRopeAttention, self.config))

    def encode(self, pixels: Tensor) -> Tensor:
        return self.visual(pixels)
