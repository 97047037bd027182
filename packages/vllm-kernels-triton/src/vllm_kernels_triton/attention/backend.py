"""Plans a step's attention on the host, and launches it for each layer."""

import math
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from vllm.api import (
    AttentionBackend,
    AttentionSpec,
    AttentionWeights,
    BatchLayout,
    Platform,
    Staging,
)
from vllm_kernels_triton.attention.decode import SPLIT_WORDS, decode, plan_splits
from vllm_kernels_triton.attention.prefill import Q_TILE_WORDS, plan_q_tiles, prefill
from vllm_kernels_triton.attention.store import store_step
from vllm_kernels_triton.platform import VERIFYING_SIZES, GpuPlatform

_MAX_HEAD_BYTES = 1024
_ANY_DISTANCE = 1 << 30
_SPARE_Q_TILES = 4  # Programs that a CUDA graph has for requests' ragged ends.


class Plan(NamedTuple):
    layout: BatchLayout
    splits: Tensor
    q_tiles: Tensor | None = None
    q_tile_count: Tensor | None = None
    prefill_programs: int = 0


class TritonAttention(AttentionBackend):
    capturable = True
    options: ClassVar[tuple[str, ...]] = (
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
        super().__init__(spec, platform)
        assert isinstance(platform, GpuPlatform)
        self.tuning = tuning = platform.tuning
        self._captured = set(platform.graph_shapes())
        self._width = width = max(16, triton.next_power_of_2(spec.head_dim))
        self._constants = {
            "HEADS": spec.num_heads,
            "KV_HEADS": spec.num_kv_heads,
            "DIM": spec.head_dim,
            "WIDTH": width,
            "BLOCK": spec.block_size,
            "SCALE": spec.scale * math.log2(math.e),
        }
        slopes = torch.tensor(spec.alibi_slopes, device=platform.device) / spec.scale
        self._alibi_slopes = slopes if spec.alibi_slopes else None
        self._soft_cap = spec.soft_cap / spec.scale

        self._decoding, self._prefilling = tuning.attention(width * spec.dtype.itemsize)
        self._decode_keys, self._prefill_keys = self._decoding.keys, self._prefilling.keys
        self._queries = self._prefilling.queries
        whole_tiles = spec.block_size % self._prefill_keys == 0 and width == spec.head_dim
        self._tma = self._prefilling.tma and whole_tiles

        self._extra_splits = math.ceil(
            tuning.sms * self._decoding.programs_per_sm / spec.num_kv_heads
        )
        partials, device = 2 * self._extra_splits, platform.device
        self._partial_outs = torch.empty(partials, spec.num_heads, width, device=device)
        self._partial_lse = torch.empty(partials, spec.num_heads, device=device)
        self._counters = torch.zeros(partials, spec.num_kv_heads, dtype=torch.int32, device=device)

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not isinstance(platform, GpuPlatform):
            return "it needs a GPU"
        if spec.head_dim > (most := _MAX_HEAD_BYTES // spec.dtype.itemsize):
            return f"it takes heads of at most {most} in {spec.dtype}, not {spec.head_dim}"
        return None

    def staging_words(self, max_tokens: int) -> int:
        splits, q_tiles = self._capacity(max_tokens)
        return splits * SPLIT_WORDS.value + q_tiles * Q_TILE_WORDS.value + 1

    def _capacity(self, tokens: int) -> tuple[int, int]:
        requests = min(tokens, max(self.spec.max_num_seqs, *VERIFYING_SIZES))
        return requests + self._extra_splits, requests + tokens // self._queries

    def plan(self, layout: BatchLayout, staging: Staging) -> Plan:
        layout = layout.by_token() if layout.shape.verifying else layout
        shape, rows, starts, counts = layout.shape, layout.rows, layout.starts, layout.counts
        tokens = counts.cumsum() - counts
        single = slice(None) if shape.decode_only else counts == 1
        positions = starts[single]
        splits = plan_splits(
            tokens[single],
            rows[single],
            self.spec.first_visible(positions),
            positions,
            keys=self._decode_keys,
            min_keys=self._decoding.min_split_keys,
            extra=self._extra_splits,
        )
        # A CUDA graph's grids are fixed, so they are made for the most that its shape can hold.
        captured = shape in self._captured
        max_splits, max_q_tiles = self._capacity(shape.tokens)
        staged = staging.ints(splits, max_splits * SPLIT_WORDS.value if captured else None)
        if shape.decode_only or shape.verifying:
            return Plan(layout, staged)
        many = counts > 1
        q_tiles = plan_q_tiles(tokens[many], rows[many], starts[many], counts[many], self._queries)
        if self.spec.bidirectional:  # In place of its position, a tile has its request's length.
            q_tiles[:, 2] = counts[tokens.searchsorted(q_tiles[:, 0], side="right") - 1]
        return Plan(
            layout,
            staged,
            staging.ints(q_tiles, max_q_tiles * Q_TILE_WORDS.value if captured else None),
            staging.ints(np.array([len(q_tiles)])),
            shape.tokens // self._queries + _SPARE_Q_TILES if captured else len(q_tiles),
        )

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan) -> Tensor:
        qkv = qkv.contiguous()
        out = qkv.new_empty(len(qkv), self.spec.num_heads * self.spec.head_dim)
        if plan.layout.shape.decode_only:
            slots = plan.layout.slots if self.spec.kv_parts(qkv) else None
            self._decode(qkv, weights, cache, slots, plan, out)
            return out
        store_step(self.spec, self.tuning, qkv, weights, cache, plan.layout)
        # With no splits the grid is empty, which launches nothing but does compile the kernel.
        weights = weights._replace(rope=None, q_norm=None, k_norm=None)
        self._decode(qkv, weights, cache, None, plan, out)
        if plan.q_tiles is not None:
            self._prefill(qkv, weights, cache, plan, out)
        return out

    def _decode(
        self,
        qkv: Tensor,
        weights: AttentionWeights,
        cache: Tensor,
        slots: Tensor | None,
        plan: Plan,
        out: Tensor,
    ) -> None:
        spec, table, tiling = self.spec, plan.layout.device_table, self._decoding
        group_width = triton.next_power_of_2(spec.num_heads // spec.num_kv_heads)
        parts = spec.kv_parts(qkv)
        decode[(len(plan.splits) // SPLIT_WORDS.value * spec.num_kv_heads,)](
            qkv,
            cache,
            weights.rope,
            weights.q_norm,
            weights.k_norm,
            weights.cache_scales,
            slots,
            table,
            plan.splits,
            self._partial_outs,
            self._partial_lse,
            self._counters,
            out,
            ROTARY=spec.rotary_dim,
            INTERLEAVED=spec.rotary_interleaved,
            EPS=spec.qk_norm_eps,
            TABLE_WIDTH=table.shape[1],
            GROUP_WIDTH=group_width,
            KEYS=self._decode_keys,
            CAP=self._soft_cap,
            slopes=self._alibi_slopes,
            sinks=weights.sinks,
            rope_rows=weights.rope_rows,
            KV_PARTS=parts,
            VALUE_NORM=spec.value_norm,
            FROM_CACHE=slots is None and parts < 2,
            **self._constants,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )

    def _prefill(
        self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan, out: Tensor
    ) -> None:
        spec, table, tiling = self.spec, plan.layout.device_table, self._prefilling
        radius = _ANY_DISTANCE if spec.radius is None and spec.bias_reach else spec.radius
        descriptor = None
        if self._tma:
            lines = cache.view(-1, spec.head_dim)
            descriptor = TensorDescriptor.from_tensor(lines, [self._prefill_keys, spec.head_dim])
        prefill[spec.num_heads, plan.prefill_programs](
            qkv,
            cache,
            descriptor,
            weights.cache_scales,
            table,
            plan.q_tiles,
            plan.q_tile_count,
            out,
            TABLE_WIDTH=table.shape[1],
            WINDOW=spec.retention.window or 0,
            BIDIRECTIONAL=spec.bidirectional,
            QUERIES=self._queries,
            KEYS=self._prefill_keys,
            CAP=self._soft_cap,
            slopes=self._alibi_slopes,
            sinks=weights.sinks,
            CHUNKED=spec.chunked,
            KV_PARTS=spec.kv_parts(qkv),
            token_positions=None if radius is None else plan.layout.positions,
            RADIUS=radius,
            bias=weights.relative_bias,
            REACH=spec.bias_reach,
            **self._constants,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
