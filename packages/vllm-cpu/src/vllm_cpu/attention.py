"""Paged attention, with each head's norm, RoPE and the cache write in the same call."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from vllm.api import (
    AttentionBackend,
    AttentionSpec,
    AttentionWeights,
    BatchLayout,
    Platform,
    Staging,
)
from vllm_cpu.memory import reserve
from vllm_cpu.platform import CpuPlatform

_TILE = 16  # Keys lie side by side in tiles, and a head's features are padded to as many.


class Plan(NamedTuple):
    requests: Tensor  # Each one's row, start and count. Padding has a count of 0.
    table: Tensor


class CpuAttention(AttentionBackend):
    """The extension is imported late, so that this loads, and refuses, without it."""

    capturable = True
    options = (
        "rotary_interleaved",
        "soft_cap",
        "alibi_slopes",
        "cache_dtype",
        "bidirectional",
        "radius",
        "bias_reach",
        "sinks",
        "chunked",
        "value_norm",
        "keys_as_values",
        "shared_cache",
        "rope_rows",
        "readable",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        from vllm_cpu import _native
        from vllm_cpu.runtime import runtime_of

        super().__init__(spec, platform)
        self._runtime, self._kernel = runtime_of(platform), _native.attend
        width = spec.head_dim + -spec.head_dim % _TILE
        self._block_shape = spec.num_kv_heads, spec.block_size, 2 * width
        self._cached = spec.cache_dtype or spec.dtype
        slopes = spec.alibi_slopes
        self._slopes = torch.tensor(slopes, dtype=torch.float32) if slopes else None

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not isinstance(platform, CpuPlatform) or platform.runtime is None:
            return "it needs the CPU platform's native kernels"
        from vllm_cpu.runtime import dtype_refusal

        if spec.block_size % _TILE:
            return f"it needs a block_size that is a multiple of {_TILE}"
        return dtype_refusal(spec.dtype)

    def block_bytes(self) -> int:
        return math.prod(self._block_shape) * self._cached.itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        pages = reserve(num_blocks * self.block_bytes(), huge_pages=False)
        return pages.view(self._cached).view(num_blocks, *self._block_shape)

    def read(self, cache: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The layout is in csrc/kernels.h."""
        spec, width, depth = self.spec, self._block_shape[2] // 2, self._depth
        tiles, slots = offsets // _TILE, offsets % _TILE
        keys, values = cache.flatten(2).unflatten(2, (-1, 2, _TILE * width)).unbind(3)
        key = keys.unflatten(3, (-1, _TILE, depth))[blocks, :, tiles, :, slots].flatten(-2)
        values = values.unflatten(3, (-1, width, depth))
        value = values[blocks, :, tiles, slots // depth, :, slots % depth]
        key, value = key[..., : spec.head_dim].to(spec.dtype), value[..., : spec.head_dim]
        if spec.rotary_interleaved:  # The kernel puts each pair's first features first.
            pairs = key[..., : spec.rotary_dim]
            pairs.copy_(pairs.unflatten(-1, (2, -1)).mT.flatten(-2).clone())
        return key, value.to(spec.dtype)

    @cached_property
    def _depth(self) -> int:
        """How many features of a key lie together, as in a step of a matmul's packed weights."""
        if self.spec.cache_dtype:
            return 1
        ones = (torch.empty(1, 1, dtype=each) for each in (self.spec.dtype, torch.float32))
        own, plain = (self._runtime.machine.packed_shape(to_dlpack(x), False)[2] for x in ones)
        return own // plain

    def staging_words(self, max_tokens: int) -> int:
        return 3 * self.spec.max_num_seqs

    def plan(self, layout: BatchLayout, staging: Staging) -> Plan:
        self._runtime.pause_openmp()
        most = min(layout.shape.tokens, self.spec.max_num_seqs)
        requests = np.array([layout.rows, layout.starts, layout.counts]).T
        return Plan(staging.ints(requests, 3 * most).view(most, 3), layout.device_table)

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan) -> Tensor:
        spec = self.spec
        out = self._runtime.empty((qkv.shape[0], spec.num_heads * spec.head_dim), spec.dtype)
        self._runtime.run(
            self._kernel,
            out,
            qkv.contiguous(),
            cache,
            plan.requests,
            plan.table,
            weights.rope,
            weights.q_norm,
            weights.k_norm,
            weights.cache_scales,
            weights.sinks,
            weights.relative_bias,
            self._slopes,
            spec.num_heads,
            spec.head_dim,
            spec.scale,
            spec.qk_norm_eps or 0.0,
            spec.retention.window if spec.radius is None else spec.radius + 1,
            spec.soft_cap,
            spec.rotary_interleaved,
            spec.bidirectional,
            spec.chunked,
            spec.value_norm,
            weights.rope_rows,
        )
        return out
