"""Latent attention. One kernel takes both single tokens, split to balance the load, and prompts."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from vllm.api import (
    AttentionSpec,
    BatchLayout,
    LatentBackend,
    LatentSpec,
    Platform,
    Staging,
)
from vllm_kernels_triton.attention.decode import PIECE_WORDS, plan_pieces
from vllm_kernels_triton.attention.latent_kernels import (
    SPLIT_WORDS,
    attend_latents,
    merge_latents,
    store_latents,
)
from vllm_kernels_triton.attention.prefill import plan_runs
from vllm_kernels_triton.platform import VERIFYING_SIZES, GpuPlatform

_FEW_TOKENS = 16
_SIZES = 16, 32, 64, 128, 256, 512


class LatentPlan(NamedTuple):
    layout: BatchLayout
    pieces: Tensor
    splits: Tensor
    tokens: int  # The pieces' tokens are among this many first ones.


class TritonLatentAttention(LatentBackend):
    recordable = True
    options: ClassVar[tuple[str, ...]] = (
        "latent_dim",
        "value_dim",
        "rotary_interleaved",
        "cache_dtype",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        assert isinstance(platform, GpuPlatform)
        self.tuning, few = platform.tuning, platform.tuning.latent_few_heads
        suits = few and spec.num_heads <= few.rows and spec.dtype.itemsize == 2
        self._tiling = tiling = few if few and suits else self.tuning.latent
        self._recorded = set(platform.graph_shapes())
        shrink = (spec.dtype.itemsize // 2) ** 2  # So that tiles fit in shared memory.
        self._rows, self._keys = max(16, tiling.rows // shrink), max(16, tiling.keys // shrink)
        self._programs = triton.cdiv(spec.num_heads, self._rows)  # For one piece.
        self._queries = max(1, self._rows // spec.num_heads)
        self._extra = math.ceil(self.tuning.cores * tiling.programs_per_core / self._programs)
        self._part_weights = torch.empty(2 * self._extra, spec.num_heads, device=platform.device)
        self._part_outs = self._part_weights.new_empty(
            *self._part_weights.shape, self.spec.latent_dim
        )

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not isinstance(platform, GpuPlatform) or not isinstance(spec, LatentSpec):
            return "it is for latent attention on a GPU"
        if spec.latent_dim not in _SIZES or spec.rotary_dim not in _SIZES[:3]:
            return f"it takes latents of {_SIZES} features, and turns {_SIZES[:3]}"
        return "it has no windows" if spec.retention.window else None

    def staging_words(self, max_tokens: int) -> int:
        return self._most_pieces(max_tokens) * PIECE_WORDS.value + self._extra * SPLIT_WORDS.value

    def _most_pieces(self, tokens: int) -> int:
        requests = max(self.spec.max_num_seqs, *VERIFYING_SIZES)
        return min(tokens, requests + tokens // self._queries) + self._extra

    def plan(self, layout: BatchLayout, staging: Staging) -> LatentPlan:
        layout = layout.by_token() if layout.shape.verifying else layout
        return self.plan_requests(layout, layout.counts > 0, staging)

    def plan_requests(
        self, layout: BatchLayout, chosen: np.ndarray, staging: Staging
    ) -> LatentPlan:
        """The results for requests that aren't `chosen` are left to the caller."""
        shape, rows, starts, counts = layout.shape, layout.rows, layout.starts, layout.counts
        tokens, single = counts.cumsum() - counts, chosen & (counts == 1)
        ends, least = starts[single] + 1, self.tuning.decode.least_keys
        pieces = plan_pieces(
            tokens[single], rows[single], 0 * ends, ends, self._keys, least, self._extra
        )
        pieces[:, 4] -= 1  # A token reads its own key from the cache.
        splits = pieces[(pieces[:, 5] > 1) & (pieces[:, 6] == pieces[:, 7])][:, [0, 5, 6]]
        if not shape.decode_only:
            many = chosen & ~single
            prompts = tokens[many], rows[many], starts[many], counts[many]
            token, row, position, count = plan_runs(*prompts, self._queries).T
            zero = 0 * row
            runs = [token, row, zero, position + count, position, zero + 1, zero, zero]
            pieces = np.concatenate([np.stack(runs, axis=1), pieces])
        if shape not in self._recorded:
            reach = int((tokens + counts)[chosen].max(initial=1))
            return LatentPlan(layout, staging.ints(pieces), staging.ints(splits), reach)
        return LatentPlan(
            layout,
            staging.ints(pieces, self._most_pieces(shape.tokens) * PIECE_WORDS.value),
            staging.ints(splits, min(shape.tokens, self._extra) * SPLIT_WORDS.value),
            shape.tokens,
        )

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: LatentPlan) -> Tensor:
        spec, layout, tiling = self.spec, plan.layout, self._tiling
        heads, size, qkv = spec.num_heads, spec.num_heads * spec.head_dim, qkv.contiguous()
        scales = weights.cache_scales
        line = spec.latent_dim, spec.rotary_dim, spec.rotary_interleaved
        store_latents[(len(qkv),)](
            *(qkv, cache, weights.rope, weights.norm, scales, layout.positions, layout.slots),
            *(size, *line, spec.qk_norm_eps),
            num_warps=1,
            **self.tuning.launch,
        )
        plain = qkv[: plan.tokens, :size].unflatten(1, (heads, -1))[..., : -spec.rotary_dim]
        latents = _by_head(plain, weights.keys, qkv.new_empty(plan.tokens, heads, spec.latent_dim))
        parts = self._part_outs, self._part_weights
        attend_latents[(len(plan.pieces) // PIECE_WORDS.value * self._programs,)](
            *(qkv, latents, cache, scales, weights.rope, layout.device_table, plan.pieces, *parts),
            *(heads, spec.head_dim, *line, spec.block_size, spec.scale * math.log2(math.e)),
            *(layout.device_table.shape[1], self._rows, self._keys),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
        # Few requests are cut into many parts each, so that their heads are shared out further.
        few = layout.shape.tokens <= _FEW_TOKENS and layout.shape in self._recorded
        width = min(64, spec.latent_dim) if few else spec.latent_dim
        merge_latents[len(plan.splits) // SPLIT_WORDS.value, heads, spec.latent_dim // width](
            plan.splits, *parts, latents, heads, spec.latent_dim, width, **self.tuning.launch
        )
        out = qkv.new_empty(len(qkv), heads, spec.value_dim)
        _by_head(latents, weights.values.mT, out[: plan.tokens])
        return out.flatten(1)


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out], with no copies."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
