"""FlashAttention-2 on the paged cache. A Triton kernel still rotates and stores the keys."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm.api import (
    AttentionBackend,
    AttentionSpec,
    AttentionWeights,
    BatchLayout,
    Platform,
    Staging,
)
from vllm_kernels_cuda.libraries import library_refusal
from vllm_kernels_triton.attention import TritonAttention
from vllm_kernels_triton.attention.store import store_step
from vllm_kernels_triton.platform import GpuPlatform

_PAGE = 256  # The library's blocks are a multiple of this.


class Plan(NamedTuple):
    layout: BatchLayout
    rows: Tensor
    keys: Tensor  # Each request's count; or with `queries`, their running total from 0.
    queries: Tensor | None = None  # Likewise. None if each request brings one.
    longest: tuple[int, int] = 0, 0  # The most queries, and keys.


class FlashAttention(AttentionBackend):
    capturable = True
    captures_prefill = False  # Its grid would have the longest prompt's tiles for every request.
    block_size = _PAGE
    options: ClassVar[tuple[str, ...]] = (
        "rotary_interleaved",
        "soft_cap",
        "alibi_slopes",
        "bidirectional",
        "rope_rows",
        "readable",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        import flash_attn

        super().__init__(spec, platform)
        assert isinstance(platform, GpuPlatform)
        self._library, self._tuning = flash_attn, platform.tuning
        window, slopes = spec.retention.window, spec.alibi_slopes
        self._settings: dict[str, Any] = {
            "softmax_scale": spec.scale,
            "causal": not spec.bidirectional,
            "window_size": (window - 1, 0) if window else (-1, -1),  # Keys before, and after.
            "softcap": spec.soft_cap,
            "alibi_slopes": torch.tensor(slopes, device=platform.device) if slopes else None,
        }

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if spec.dtype.itemsize != 2:
            return "it takes 16-bit types"
        if spec.block_size % _PAGE:
            return f"it needs block_size to be a multiple of {_PAGE}, not {spec.block_size}"
        reason = TritonAttention.refusal(spec, platform)
        return reason or library_refusal("flash_attn", "flash-attn", spec)

    def staging_words(self, max_tokens: int) -> int:
        return 3 * (max_tokens + 1)

    def plan(self, layout: BatchLayout, staging: Staging) -> Plan:
        shape = layout.shape
        if shape.verifying:
            layout = layout.by_token()
        counts, lengths = layout.counts, layout.starts + layout.counts
        if shape.decode_only or shape.verifying:  # Padding has no keys, and gets zeros.
            rows = staging.ints(layout.rows, shape.tokens)
            return Plan(layout, rows, staging.ints(lengths, shape.tokens))
        keys, queries = (staging.ints(np.append(0, x.cumsum())) for x in (lengths, counts))
        longest = int(counts.max()), int(lengths.max())
        return Plan(layout, staging.ints(layout.rows), keys, queries, longest)

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan) -> Tensor:
        spec, qkv = self.spec, qkv.contiguous()
        store_step(spec, self._tuning, qkv, weights, cache, plan.layout)
        query = qkv.unflatten(1, (-1, spec.head_dim))[:, : spec.num_heads]
        pages = cache.transpose(1, 3).unbind(2)  # Each [blocks, block_size, KV heads, head_dim].
        settings = self._settings | {
            "block_table": plan.layout.device_table.index_select(0, plan.rows)
        }
        if plan.queries is None:
            out = self._library.flash_attn_with_kvcache(
                query[:, None], *pages, cache_seqlens=plan.keys, **settings
            )
        else:
            out = self._library.flash_attn_varlen_func(
                query, *pages, plan.queries, plan.keys, *plan.longest, **settings
            )
        return out.flatten(1)
