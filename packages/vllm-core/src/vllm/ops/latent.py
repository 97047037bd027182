"""Attention over a cache of latents, from which each head's keys and values follow linearly."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm.ops.attention import AttentionBackend, AttentionSpec, rotate
from vllm.ops.dense import rms_norm
from vllm.platform import Platform


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """A token brings its queries, its latent, and `rotary_dim` features that end every head's key.

    RoPE turns those, and the last `rotary_dim` of each query. `qk_norm_eps` is the latent's.
    """

    reference: ClassVar[str] = "reference_mla"

    latent_dim: int = 0
    value_dim: int = 0  # Of one head's result.


class LatentWeights(NamedTuple):
    rope: Tensor
    norm: Tensor  # [latent_dim]
    keys: Tensor  # [heads, head_dim - rotary_dim, latent_dim]
    values: Tensor  # [heads, value_dim, latent_dim]
    cache_scales: Tensor | None = None  # An 8-bit cache's lines are in units of the first.


class LatentBackend(AttentionBackend):
    """The reference. Queries are taken into the latents' space, and results back out of it."""

    options: ClassVar[tuple[str, ...]] = (
        "latent_dim",
        "value_dim",
        "rotary_interleaved",
        "cache_dtype",
    )
    spec: LatentSpec

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        return None if isinstance(spec, LatentSpec) else "it is for latent attention"

    def block_bytes(self) -> int:
        spec = self.spec
        size = (spec.cache_dtype or spec.dtype).itemsize
        return spec.block_size * (spec.latent_dim + spec.rotary_dim) * size

    def allocate(self, num_blocks: int) -> Tensor:
        """One head, whose keys are its values too."""
        spec = self.spec
        shape = (num_blocks, 1, 1, spec.block_size, spec.latent_dim + spec.rotary_dim)
        return torch.empty(shape, dtype=spec.cache_dtype or spec.dtype, device=self.platform.device)

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: Any) -> Tensor:
        spec = self.spec
        sizes = [spec.num_heads * spec.head_dim, spec.latent_dim, spec.rotary_dim]
        queries, latent, key_end = qkv.split(sizes, dim=1)
        queries = queries.unflatten(1, (spec.num_heads, -1))
        plain, query_ends = queries.split([spec.head_dim - spec.rotary_dim, spec.rotary_dim], dim=2)
        cos, sin = weights.rope[plan.positions].chunk(2, dim=-1)
        key_end = rotate(key_end, cos, sin, spec.rotary_interleaved)
        query_ends = rotate(query_ends, cos[:, None], sin[:, None], spec.rotary_interleaved)
        lines = torch.cat([rms_norm(latent, weights.norm, spec.qk_norm_eps or 0), key_end], dim=1)
        scale = 1 if weights.cache_scales is None else weights.cache_scales[0]
        most = torch.finfo(cache.dtype).max
        lines = (lines / scale).clamp_(-most, most) if spec.cache_dtype else lines
        cache.flatten(0, 3)[plan.slots.clamp(min=0)] = lines.to(cache.dtype)

        queries = torch.cat([torch.einsum("thd,hdl->thl", plain, weights.keys), query_ends], dim=2)
        mixed = self.attend(queries * scale, cache, plan).view_as(queries)[..., : spec.latent_dim]
        return torch.einsum("thl,hvl->thv", mixed * scale, weights.values).flatten(1)
