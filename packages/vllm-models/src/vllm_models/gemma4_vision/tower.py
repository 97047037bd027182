"""Gemma 4's image encoders: a transformer, or for the unified models just a projection."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import BuildContext, CheckpointError, LayerNorm, Linear, RMSNorm
from vllm_models.encoder_attention import EncoderAttention
from vllm_models.vision import GridRope, Packing, rope_frequencies, squares

_THETA = 100.0


def _pair_across_halves(head_dim: int, stored: Tensor) -> Tensor:
    """The stored heads have a half for each axis, with pairs inside it, and columns come first.

    Reordering queries and keys alike leaves their scores as they were.
    """
    quarters = stored.unflatten(0, (-1, 2, 2, head_dim // 4))
    return quarters.transpose(1, 2).flatten(0, 3)


class ReorderedNorm(RMSNorm):
    def bind(self, context: BuildContext, name: str) -> None:
        self.has_weight = False
        super().bind(context, name)

        def reorder(gains: Tensor) -> None:
            gains.copy_(_pair_across_halves(self.size, gains).clone())

        context.expect(f"{name}.weight", self.weight, is_gain=True, adjust=reorder)


class BareNorm(RMSNorm):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__(size, eps)
        self.has_weight = False


class ClippedLinear(nn.Module):
    """The smaller models store bounds on each matmul's input and on its result."""

    def __init__(self, config: Any, inputs: int, outputs: int, **options: Any) -> None:
        super().__init__()
        self.linear, self.clips = Linear(inputs, outputs, **options), config.use_clipped_linears
        for name in ("input_min", "input_max", "output_min", "output_max") * self.clips:
            setattr(self, name, nn.Parameter(torch.empty(())))

    def forward(self, x: Tensor) -> Tensor:
        if not self.clips:
            return self.linear(x)
        own: Any = self
        x = self.linear(x.clamp(own.input_min, own.input_max))
        return x.clamp_(own.output_min, own.output_max)


class Attention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, self.heads, dim = config.hidden_size, config.num_attention_heads, config.head_dim
        if config.num_key_value_heads != self.heads:
            raise CheckpointError("Its vision_config has fewer KV heads than heads.")
        projection = partial(ClippedLinear, config, size, self.heads * dim)
        self.q_proj = projection(transform=partial(_pair_across_halves, dim))
        self.k_proj = projection(transform=partial(_pair_across_halves, dim))
        self.v_proj, self.o_proj = projection(), ClippedLinear(config, self.heads * dim, size)
        self.q_norm, self.k_norm = (ReorderedNorm(dim, config.rms_norm_eps) for _ in range(2))
        self.v_norm, self.rope = BareNorm(dim, config.rms_norm_eps), GridRope(self.heads, dim)
        self.attend = EncoderAttention(self.heads, dim, scale=1)

    def forward(self, x: Tensor, packing: Packing, rope_inputs: tuple[Tensor, Tensor]) -> Tensor:
        def normed(projection: nn.Module, norm: RMSNorm) -> Tensor:
            return norm(projection(x).view(-1, norm.size))[0].view(len(x), -1)

        query = self.rope.op(normed(self.q_proj, self.q_norm), *rope_inputs)
        key = self.rope.op(normed(self.k_proj, self.k_norm), *rope_inputs)
        value = normed(self.v_proj, self.v_norm)
        return self.o_proj(packing.attend(self.attend, query, key, value))


class MLP(nn.Module):
    def __init__(self, config: Any) -> None:
        from transformers.activations import ACT2FN

        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.gate_proj, self.up_proj = (ClippedLinear(config, size, inner) for _ in range(2))
        self.down_proj = ClippedLinear(config, inner, size)
        self.activation = ACT2FN[config.hidden_activation]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)).mul_(self.up_proj(x)))


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        norm = partial(RMSNorm, config.hidden_size, config.rms_norm_eps)
        self.self_attn, self.mlp = Attention(config), MLP(config)
        self.input_layernorm, self.post_attention_layernorm = norm(), norm()
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = norm(), norm()

    def forward(self, x: Tensor, residual: Tensor | None, *places: Any) -> tuple[Tensor, Tensor]:
        x, stream = self.input_layernorm(x, residual)
        x = self.post_attention_layernorm(self.self_attn(x, *places))[0]
        x, stream = self.pre_feedforward_layernorm(x, stream)
        return self.post_feedforward_layernorm(self.mlp(x))[0], stream


def _patches(pixels: Tensor, side: int) -> Tensor:
    """[patches by rows, features], with the colours last."""
    return squares(pixels, side).flatten(1)


class Tower(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config, size = config, config.hidden_size
        self.patch_embedder: Any = nn.Module()
        self.patch_embedder.input_proj = Linear(3 * config.patch_size**2, size)
        table = torch.empty(2, config.position_embedding_size, size)
        self.patch_embedder.position_embedding_table = nn.Parameter(table)
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        if config.standardize:
            self.std_bias, self.std_scale = (nn.Parameter(torch.empty(size)) for _ in range(2))

    def forward(self, stacks: Sequence[Tensor]) -> tuple[Tensor, Packing]:
        config, embedder = self.config, self.patch_embedder
        packing = Packing(stacks, config.patch_size, config.pooling_kernel_size)
        patches = packing.pack(_patches(pixels, config.patch_size) for pixels in stacks)
        places = packing.coordinates.flip(1)  # The column, and then the row.
        by_column, by_row = embedder.position_embedding_table
        x = embedder.input_proj(2 * patches - 1) + (by_column[places[:, 0]] + by_row[places[:, 1]])
        frequencies = rope_frequencies(config, config.head_dim // 4, packing.device, _THETA)
        residual, rope_inputs = None, (packing.rope_table(frequencies.repeat(2)), places)
        for layer in self.encoder.layers:
            x, residual = layer(x, residual, packing, rope_inputs)
        by_token = (x + residual).unflatten(0, (-1, packing.merge**2))
        pooled = by_token.mean(1, dtype=torch.float32) * config.hidden_size**0.5
        if config.standardize:
            pooled = (pooled - self.std_bias) * self.std_scale
        return pooled.to(x.dtype), packing


class PatchProjection(nn.Module):
    """Each token is one large patch."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.side, size = config.patch_size * config.pooling_kernel_size, config.mm_embed_dim
        self.patch_ln1 = LayerNorm(3 * self.side**2, 1e-5)
        self.patch_dense = Linear(3 * self.side**2, size, bias=True)
        self.patch_ln2, self.pos_norm = LayerNorm(size, 1e-5), LayerNorm(size, 1e-5)
        self.pos_embedding = nn.Parameter(torch.empty(config.mm_posemb_size, 2, size))

    def forward(self, stacks: Sequence[Tensor]) -> tuple[Tensor, Packing]:
        packing = Packing(stacks, self.side, merge=1)
        x = packing.pack(_patches(pixels, self.side) for pixels in stacks)
        x = self.patch_ln2(self.patch_dense(self.patch_ln1(x)[0]))[0]
        rows, columns = packing.coordinates.unbind(1)
        positions = self.pos_embedding[columns, 0] + self.pos_embedding[rows, 1]
        return self.pos_norm(x, positions)[0], packing
