"""MLA (multi-head latent attention), absorbed. One kernel takes both decodes and prompts."""

import math
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor

from vllm.api import (
    AttentionSpec,
    BatchLayout,
    MLABackend,
    MLASpec,
    Platform,
    Staging,
)
from vllm_kernels_triton.attention.decode import SPLIT_WORDS, plan_splits
from vllm_kernels_triton.attention.mla_kernels import (
    MERGE_WORDS,
    mla_attention,
    mla_merge,
    mla_store,
)
from vllm_kernels_triton.attention.prefill import plan_q_tiles
from vllm_kernels_triton.platform import VERIFYING_SIZES, GpuPlatform

_FEW_TOKENS = 16
_SIZES = 16, 32, 64, 128, 256, 512


class MLAPlan(NamedTuple):
    layout: BatchLayout
    splits: Tensor
    merges: Tensor
    tokens: int  # The splits' tokens are among this many first ones.


class TritonMLA(MLABackend):
    capturable = True
    options: ClassVar[tuple[str, ...]] = (
        "latent_dim",
        "value_dim",
        "rotary_interleaved",
        "cache_dtype",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        assert isinstance(platform, GpuPlatform)
        self.tuning, few = platform.tuning, platform.tuning.mla_few_heads
        suits = few and spec.num_heads <= few.rows and spec.dtype.itemsize == 2
        self._tiling = tiling = few if few and suits else self.tuning.mla
        self._captured = set(platform.graph_shapes())
        shrink = (spec.dtype.itemsize // 2) ** 2  # So that tiles fit in shared memory.
        self._rows, self._keys = max(16, tiling.rows // shrink), max(16, tiling.keys // shrink)
        self._programs = triton.cdiv(spec.num_heads, self._rows)  # For one split.
        self._queries = max(1, self._rows // spec.num_heads)
        self._extra_splits = math.ceil(self.tuning.sms * tiling.programs_per_sm / self._programs)
        self._partial_lse = torch.empty(
            2 * self._extra_splits, spec.num_heads, device=platform.device
        )
        self._partial_outs = self._partial_lse.new_empty(
            *self._partial_lse.shape, self.spec.latent_dim
        )

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not isinstance(platform, GpuPlatform) or not isinstance(spec, MLASpec):
            return "it is for MLA on a GPU"
        if spec.latent_dim not in _SIZES or spec.rotary_dim not in _SIZES[:3]:
            return f"it takes latents of {_SIZES} features, and a rotary_dim of {_SIZES[:3]}"
        return "it has no windows" if spec.retention.window else None

    def staging_words(self, max_tokens: int) -> int:
        return (
            self._max_splits(max_tokens) * SPLIT_WORDS.value
            + self._extra_splits * MERGE_WORDS.value
        )

    def _max_splits(self, tokens: int) -> int:
        requests = max(self.spec.max_num_seqs, *VERIFYING_SIZES)
        return min(tokens, requests + tokens // self._queries) + self._extra_splits

    def plan(self, layout: BatchLayout, staging: Staging) -> MLAPlan:
        layout = layout.by_token() if layout.shape.verifying else layout
        return self.plan_requests(layout, layout.counts > 0, staging)

    def plan_requests(self, layout: BatchLayout, chosen: np.ndarray, staging: Staging) -> MLAPlan:
        """The results for requests that aren't `chosen` are left to the caller."""
        shape, rows, starts, counts = layout.shape, layout.rows, layout.starts, layout.counts
        tokens, single = counts.cumsum() - counts, chosen & (counts == 1)
        ends, min_keys = starts[single] + 1, self.tuning.decode.min_split_keys
        splits = plan_splits(
            tokens[single], rows[single], 0 * ends, ends, self._keys, min_keys, self._extra_splits
        )
        splits[:, 4] -= 1  # A token reads its own key from the cache.
        merges = splits[(splits[:, 5] > 1) & (splits[:, 6] == splits[:, 7])][:, [0, 5, 6]]
        if not shape.decode_only:
            many = chosen & ~single
            prompts = tokens[many], rows[many], starts[many], counts[many]
            token, row, position, count = plan_q_tiles(*prompts, self._queries).T
            zero = 0 * row
            q_tiles = [token, row, zero, position + count, position, zero + 1, zero, zero]
            splits = np.concatenate([np.stack(q_tiles, axis=1), splits])
        if shape not in self._captured:
            reach = int((tokens + counts)[chosen].max(initial=1))
            return MLAPlan(layout, staging.ints(splits), staging.ints(merges), reach)
        return MLAPlan(
            layout,
            staging.ints(splits, self._max_splits(shape.tokens) * SPLIT_WORDS.value),
            staging.ints(merges, min(shape.tokens, self._extra_splits) * MERGE_WORDS.value),
            shape.tokens,
        )

    def forward(self, qkv: Tensor, weights: Any, cache: Tensor, plan: MLAPlan) -> Tensor:
        spec, layout, tiling = self.spec, plan.layout, self._tiling
        heads, size, qkv = spec.num_heads, spec.num_heads * spec.head_dim, qkv.contiguous()
        scales = weights.cache_scales
        mla_store[(len(qkv),)](
            qkv,
            cache,
            weights.rope,
            weights.norm,
            scales,
            layout.positions,
            layout.slots,
            QUERIES_SIZE=size,
            LATENT=spec.latent_dim,
            ROTARY=spec.rotary_dim,
            INTERLEAVED=spec.rotary_interleaved,
            EPS=spec.qk_norm_eps,
            num_warps=1,
            **self.tuning.launch,
        )
        plain = qkv[: plan.tokens, :size].unflatten(1, (heads, -1))[..., : -spec.rotary_dim]
        latents = _by_head(plain, weights.keys, qkv.new_empty(plan.tokens, heads, spec.latent_dim))
        partials = self._partial_outs, self._partial_lse
        mla_attention[(len(plan.splits) // SPLIT_WORDS.value * self._programs,)](
            qkv,
            latents,
            cache,
            scales,
            weights.rope,
            layout.device_table,
            plan.splits,
            *partials,
            HEADS=heads,
            DIM=spec.head_dim,
            LATENT=spec.latent_dim,
            ROTARY=spec.rotary_dim,
            INTERLEAVED=spec.rotary_interleaved,
            BLOCK=spec.block_size,
            SCALE=spec.scale * math.log2(math.e),
            TABLE_WIDTH=layout.device_table.shape[1],
            ROWS=self._rows,
            KEYS=self._keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
        # Few requests are cut into many parts each, so that their heads are shared out further.
        few = layout.shape.tokens <= _FEW_TOKENS and layout.shape in self._captured
        width = min(64, spec.latent_dim) if few else spec.latent_dim
        mla_merge[len(plan.merges) // MERGE_WORDS.value, heads, spec.latent_dim // width](
            plan.merges, *partials, latents, heads, spec.latent_dim, width, **self.tuning.launch
        )
        out = qkv.new_empty(len(qkv), heads, spec.value_dim)
        _by_head(latents, weights.values.mT, out[: plan.tokens])
        return out.flatten(1)


def _by_head(x: Tensor, matrices: Tensor, out: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out], with no copies."""
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out
