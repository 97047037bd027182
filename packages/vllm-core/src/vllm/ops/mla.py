"""Multi-head latent attention (MLA): the cache holds a latent, from which K and V follow."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm.ops.attention import AttentionBackend, AttentionSpec, rotate
from vllm.ops.dense import rms_norm
from vllm.platform import Platform


@dataclass(frozen=True, kw_only=True)
class MLASpec(AttentionSpec):
    """A token brings its queries, its latent, and `rotary_dim` features that end every head's key.

    RoPE rotates those, and the last `rotary_dim` of each query. `qk_norm_eps` is the latent's.
    """

    reference: ClassVar[str] = "reference_mla"

    latent_dim: int = 0
    value_dim: int = 0  # Of one head's result.


class MLAWeights(NamedTuple):
    rope: Tensor
    norm: Tensor  # [latent_dim]
    keys: Tensor  # [heads, head_dim - rotary_dim, latent_dim]
    values: Tensor  # [heads, value_dim, latent_dim]
    cache_scales: Tensor | None = None  # An 8-bit cache's entries are in units of the first.


class MLABackend(AttentionBackend):
    """The reference. The K and V projections are absorbed into the query and the output."""

    options: ClassVar[tuple[str, ...]] = (
        "latent_dim",
        "value_dim",
        "rotary_interleaved",
        "cache_dtype",
    )
    spec: MLASpec

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        return None if isinstance(spec, MLASpec) else "it is for MLA"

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
        queries, latent, k_pe = qkv.split(sizes, dim=1)
        queries = queries.unflatten(1, (spec.num_heads, -1))
        q_nope, q_pe = queries.split([spec.head_dim - spec.rotary_dim, spec.rotary_dim], dim=2)
        cos, sin = weights.rope[plan.positions].chunk(2, dim=-1)
        k_pe = rotate(k_pe, cos, sin, spec.rotary_interleaved)
        q_pe = rotate(q_pe, cos[:, None], sin[:, None], spec.rotary_interleaved)
        entries = torch.cat([rms_norm(latent, weights.norm, spec.qk_norm_eps or 0), k_pe], dim=1)
        scale = 1 if weights.cache_scales is None else weights.cache_scales[0]
        limit = torch.finfo(cache.dtype).max
        entries = (entries / scale).clamp_(-limit, limit) if spec.cache_dtype else entries
        cache.flatten(0, 3)[plan.slots.clamp(min=0)] = entries.to(cache.dtype)

        queries = torch.cat([torch.einsum("thd,hdl->thl", q_nope, weights.keys), q_pe], dim=2)
        mixed = self.attend(queries * scale, cache, plan).view_as(queries)[..., : spec.latent_dim]
        return torch.einsum("thl,hvl->thv", mixed * scale, weights.values).flatten(1)
