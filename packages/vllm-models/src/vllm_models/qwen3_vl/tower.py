"""The encoder of Qwen3-VL and Qwen3.5, for an image or for a few frames of a video."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import LayerNorm, Linear
from vllm_models.encoder_attention import EncoderAttention
from vllm_models.vision import GridRope, Packing, PatchEmbedding, rope_frequencies

_EPS = 1e-6


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, inner, heads = config.hidden_size, config.intermediate_size, config.num_heads
        self.norm1, self.norm2 = LayerNorm(size, _EPS), LayerNorm(size, _EPS)
        self.attn = nn.ModuleDict(
            {"qkv": Linear(size, 3 * size, bias=True), "proj": Linear(size, size, bias=True)}
        )
        self.rope = GridRope(2 * heads, size // heads)
        self.attend = EncoderAttention(heads, size // heads)
        self.mlp = nn.Sequential()
        self.mlp.linear_fc1 = Linear(size, inner, bias=True, activation=config.hidden_act)
        self.mlp.linear_fc2 = Linear(inner, size, bias=True)

    def forward(
        self, x: Tensor, residual: Tensor | None, packing: Packing, table: Tensor
    ) -> tuple[Tensor, Tensor]:
        x, stream = self.norm1(x, residual)
        qkv = self.rope.op(self.attn["qkv"](x), table, packing.coordinates)
        x = packing.attend(self.attend, *qkv.chunk(3, dim=1))
        x, stream = self.norm2(self.attn["proj"](x), stream)
        return self.mlp(x), stream


class Merger(nn.Module):
    """From each square of patches to a token. Its norm spans a patch, or else the whole square."""

    def __init__(self, config: Any, whole: bool) -> None:
        super().__init__()
        self.size = size = config.hidden_size * config.spatial_merge_size**2
        self.norm = LayerNorm(size if whole else config.hidden_size, _EPS)
        self.linear_fc1 = Linear(size, size, bias=True, activation="gelu")
        self.linear_fc2 = Linear(size, config.out_hidden_size, bias=True)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x.view(-1, self.norm.size))[0]
        return self.linear_fc2(self.linear_fc1(x.view(-1, self.size)))


class Tower(nn.Module):
    """A token's features are its embedding, and then what each block in `taps` makes of it."""

    def __init__(self, config: Any, taps: Sequence[int] = ()) -> None:
        super().__init__()
        self.config, self.taps, size = config, list(taps), config.hidden_size
        patches = PatchEmbedding(size, config.patch_size, config.temporal_patch_size, bias=True)
        self.patch_embed = nn.ModuleDict({"proj": patches})
        self.pos_embed = nn.Embedding(config.num_position_embeddings, size)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.depth))
        self.merger = Merger(config, whole=False)
        self.deepstack_merger_list = nn.ModuleList(Merger(config, whole=True) for _ in taps)

    def forward(self, stacks: Sequence[Tensor]) -> list[Tensor]:
        config = self.config
        packing = Packing(stacks, config.patch_size, config.spatial_merge_size)
        pairs = config.hidden_size // config.num_heads // 4
        table = packing.rope_table(rope_frequencies(config, pairs, packing.device).repeat(2))
        x = packing.pack(
            self.patch_embed["proj"](pixels) + self._positions(rows, columns)
            for pixels, (_, rows, columns) in zip(stacks, packing.grids, strict=True)
        )
        residual: Any = None
        tapped = []
        for number, block in enumerate(self.blocks):
            x, residual = block(x, residual, packing, table)
            if number in self.taps:
                tapped.append(self.deepstack_merger_list[self.taps.index(number)](x + residual))
        return packing.unpack(torch.cat([self.merger(x + residual), *tapped], dim=1))

    def _positions(self, rows: int, columns: int) -> Tensor:
        """The learned square, stretched to [rows * columns, features]."""
        weight = self.pos_embed.weight
        side = math.isqrt(len(weight))
        square = weight[: side * side].float().view(1, side, side, -1).permute(0, 3, 1, 2)
        grid = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
        return grid[0].permute(1, 2, 0).flatten(0, 1).to(weight.dtype)
