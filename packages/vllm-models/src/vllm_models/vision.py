"""Parts that image encoders share."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import BuildContext, GridRopeOp, Layer, LayerNorm, Linear, VLLMValidationError
from vllm_models.encoder_attention import EncoderAttention


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """The ids of some text that goes with an image."""
    if tokenizer is None:
        message = "This model's images and videos need a tokenizer. Unset skip_tokenizer_init."
        raise VLLMValidationError(message, parameter="multi_modal_data")
    return tokenizer.encode(text, add_special_tokens=False)


class PatchEmbedding(nn.Module):
    """A convolution whose stride is its size. With `frames`, an image is a still video."""

    def __init__(
        self, size: int, patch: int, frames: int | None = None, bias: bool = False
    ) -> None:
        super().__init__()
        self.patch, self.frames = patch, frames or 1
        self.weight = nn.Parameter(torch.empty(size, 3, *[frames] if frames else [], patch, patch))
        self.bias = nn.Parameter(torch.empty(size)) if bias else None

    def forward(self, pixels: Tensor) -> Tensor:
        """From [images, (frames,) height, width, 3] to [images, patches by rows, size]."""
        clips = pixels[:, None].expand(-1, self.frames, -1, -1, -1) if pixels.ndim == 4 else pixels
        grid = clips.unflatten(3, (-1, self.patch)).unflatten(2, (-1, self.patch))
        patches = grid.permute(0, 2, 4, 6, 1, 3, 5)  # [images, rows, columns, 3, frames, y, x]
        return F.linear(patches.flatten(3).flatten(1, 2), self.weight.flatten(1), self.bias)


def squares(grid: Tensor, side: int) -> Tensor:
    """From [images, rows, columns, features] to [squares by rows, side * side, features]."""
    cut = grid.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
    return cut.reshape(-1, side * side, grid.shape[3])


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0].contiguous()


class Packing:
    """The patches of images of several sizes, end to end, so that all share an encoder's matmuls.

    Each of `stacks` is [images, ..., height, width, 3]. An image's patches come by squares of
    `merge` on a side, each of which becomes a token.
    """

    def __init__(self, stacks: Sequence[Tensor], patch: int, merge: int) -> None:
        self.grids = [(len(x), x.shape[-3] // patch, x.shape[-2] // patch) for x in stacks]
        self.merge, self.device = merge, stacks[0].device
        self._lengths = [images * rows * columns for images, rows, columns in self.grids]
        places = torch.arange(self.longest, dtype=torch.int32, device=self.device)
        self.coordinates = self.pack(  # [patches, 2]: the row and the column.
            torch.cartesian_prod(places[:rows], places[:columns]).expand(images, -1, -1)
            for images, rows, columns in self.grids
        )

    @property
    def longest(self) -> int:
        """The most patches on a side."""
        return max(max(grid[1:]) for grid in self.grids)

    def pack(self, values: Iterable[Tensor]) -> Tensor:
        """To [patches, features], from each stack's features by image, row and column."""
        grids = (x.reshape(*grid, -1) for x, grid in zip(values, self.grids, strict=True))
        return _joined([squares(grid, self.merge).flatten(0, 1) for grid in grids])

    def rope_table(self, frequencies: Tensor) -> Tensor:
        angles = torch.arange(self.longest, device=self.device).float().outer(frequencies)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    def attend(self, attention: EncoderAttention, *parts: Tensor) -> Tensor:
        """Within each image. From queries, keys and values, each [patches, features]."""
        results = []
        for grid, *own in zip(self.grids, *(x.split(self._lengths) for x in parts), strict=True):
            by_image = (each.unflatten(0, (grid[0], -1)) for each in own)
            results.append(attention.op(*by_image).flatten(0, 1))
        return _joined(results)

    def unpack(self, tokens: Tensor) -> list[Tensor]:
        """For each stack, [images, tokens, features]."""
        parts = tokens.split([length // self.merge**2 for length in self._lengths])
        return [x.unflatten(0, (grid[0], -1)) for x, grid in zip(parts, self.grids, strict=True)]


def rope_frequencies(config: Any, count: int, device: torch.device, theta: float = 1e4) -> Tensor:
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", theta)
    return 1 / theta ** (torch.arange(count, device=device) / count)


class GridRope(Layer):
    """Holds the op that rotates `heads` heads: half of their pairs by each of two axes."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.sizes = heads, head_dim, (head_dim // 4,) * 2

    def bind(self, context: BuildContext, name: str) -> None:
        self.op = context.ops.bind(GridRopeOp(*self.sizes, context.dtype))


class ClipLayer(nn.Module):
    """SigLIP's too."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        heads = config.num_attention_heads
        self.attend = EncoderAttention(heads, size // heads)
        self.layer_norm1, self.layer_norm2 = LayerNorm(size, eps), LayerNorm(size, eps)
        qkv = Linear(size, dict.fromkeys(("q_proj", "k_proj", "v_proj"), size), bias=True)
        self.self_attn = nn.ModuleDict({"qkv_proj": qkv, "out_proj": Linear(size, size, bias=True)})
        up_proj = Linear(size, inner, bias=True, activation=config.hidden_act)
        self.mlp = nn.ModuleDict({"fc1": up_proj, "fc2": Linear(inner, size, bias=True)})

    def forward(self, x: Tensor, residual: Tensor | None, length: int) -> tuple[Tensor, Tensor]:
        x, stream = self.layer_norm1(x, residual)
        x = self.attend(self.self_attn["qkv_proj"](x), length)
        x, stream = self.layer_norm2(self.self_attn["out_proj"](x), stream)
        return self.mlp["fc2"](self.mlp["fc1"](x)), stream


class Siglip(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, self.across = config.hidden_size, config.image_size // config.patch_size
        self.embeddings: Any = nn.Module()
        self.embeddings.patch_embedding = PatchEmbedding(size, config.patch_size, bias=True)
        self.embeddings.position_embedding = nn.Embedding(self.across**2, size)
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(
            ClipLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.post_layernorm = LayerNorm(size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """To [images, rows, columns, features]. Pixels beyond the last whole patch are left out."""
        embed, across = self.embeddings.patch_embedding, self.across
        x = embed(pixels[:, : across * embed.patch, : across * embed.patch]) + self.positions()
        x, residual = x.flatten(0, 1), None
        for layer in self.encoder.layers:
            x, residual = layer(x, residual, across**2)
        return self.post_layernorm(x, residual)[0].unflatten(0, (-1, across, across))

    def positions(self) -> Tensor:
        return self.embeddings.position_embedding.weight
