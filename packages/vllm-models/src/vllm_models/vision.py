"""Parts that image encoders share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm.api import LayerNorm, Linear

# Not cuDNN's, which compiles for each new size of image.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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
        """From [images, height, width, 3] to [images, patches by rows, size]."""
        grid = pixels.unflatten(2, (-1, self.patch)).unflatten(1, (-1, self.patch))
        patches = grid.permute(0, 1, 3, 5, 2, 4).flatten(1, 2)  # [images, patches, 3, y, x]
        repeated = patches.unsqueeze(3).expand(-1, -1, -1, self.frames, -1, -1)
        return F.linear(repeated.flatten(2), self.weight.flatten(1), self.bias)


def attend_within(qkv: Tensor, heads: int, size: int) -> Tensor:
    """Each run of `size` tokens attends to all of itself. `qkv` is [..., tokens, 3 * features]."""
    runs = qkv.reshape(-1, size, 3, heads, qkv.shape[-1] // (3 * heads))
    with sdpa_kernel(_KERNELS):
        out = F.scaled_dot_product_attention(*runs.permute(2, 0, 3, 1, 4))
    return out.transpose(1, 2).reshape(*qkv.shape[:-1], -1)


class ClipLayer(nn.Module):
    """SigLIP's too."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        size, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.heads = config.num_attention_heads
        self.layer_norm1, self.layer_norm2 = LayerNorm(size, eps), LayerNorm(size, eps)
        qkv = Linear(size, dict.fromkeys(("q_proj", "k_proj", "v_proj"), size), bias=True)
        self.self_attn = nn.ModuleDict({"qkv_proj": qkv, "out_proj": Linear(size, size, bias=True)})
        up_proj = Linear(size, inner, bias=True, activation=config.hidden_act)
        self.mlp = nn.ModuleDict({"fc1": up_proj, "fc2": Linear(inner, size, bias=True)})

    def forward(self, x: Tensor, residual: Tensor | None, length: int) -> tuple[Tensor, Tensor]:
        x, stream = self.layer_norm1(x, residual)
        x = attend_within(self.self_attn["qkv_proj"](x), self.heads, length)
        x, stream = self.layer_norm2(self.self_attn["out_proj"](x), stream)
        return self.mlp["fc2"](self.mlp["fc1"](x)), stream
