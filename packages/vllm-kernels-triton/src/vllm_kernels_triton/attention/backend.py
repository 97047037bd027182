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
from vllm_kernels_triton.attention.decode import PIECE_WORDS, decode, plan_pieces
from vllm_kernels_triton.attention.prefill import RUN_WORDS, plan_runs, prefill
from vllm_kernels_triton.attention.store import store_step
from vllm_kernels_triton.platform import VERIFYING_SIZES, GpuPlatform

_MAX_HEAD_DIM = 256
_SPARE_RUNS = 4  # Programs that a recorded step has for requests' ragged ends.


class Plan(NamedTuple):
    layout: BatchLayout
    pieces: Tensor
    runs: Tensor | None = None
    run_count: Tensor | None = None
    run_programs: int = 0


class TritonAttention(AttentionBackend):
    recordable = True
    options: ClassVar[tuple[str, ...]] = (
        "rotary_interleaved",
        "soft_cap",
        "alibi_slopes",
        "cache_dtype",
        "bidirectional",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        super().__init__(spec, platform)
        assert isinstance(platform, GpuPlatform)
        self.tuning = tuning = platform.tuning
        self._recorded = set(platform.graph_shapes())
        width = max(16, triton.next_power_of_2(spec.head_dim))
        self._sizes = spec.num_heads, spec.num_kv_heads, spec.head_dim, width, spec.block_size
        self._scale = spec.scale * math.log2(math.e)
        self._rotation = spec.rotary_dim, spec.rotary_interleaved
        slopes = torch.tensor(spec.alibi_slopes, device=platform.device) / spec.scale
        self._score_edits = spec.soft_cap / spec.scale, slopes if spec.alibi_slopes else None

        shrink = max(1, width * spec.dtype.itemsize // 256)  # So that tiles fit in shared memory.
        self._decode_keys = max(16, tuning.decode.keys // shrink)
        self._prefill_keys = max(16, tuning.prefill.keys // shrink)
        self._queries = max(16, tuning.prefill.queries // shrink)
        whole_tiles = spec.block_size % self._prefill_keys == 0 and width == spec.head_dim
        self._tensor_copies = tuning.prefill.tensor_copies and whole_tiles

        self._extra = math.ceil(tuning.cores * tuning.decode.programs_per_core / spec.num_kv_heads)
        parts, device = 2 * self._extra, platform.device
        self._part_outs = torch.empty(parts, spec.num_heads, width, device=device)
        self._part_weights = torch.empty(parts, spec.num_heads, device=device)
        self._counters = torch.zeros(parts, spec.num_kv_heads, dtype=torch.int32, device=device)

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        if not isinstance(platform, GpuPlatform):
            return "it needs a GPU"
        if spec.head_dim > _MAX_HEAD_DIM:
            return f"it takes heads of at most {_MAX_HEAD_DIM}, not {spec.head_dim}"
        return None

    def staging_words(self, max_tokens: int) -> int:
        pieces, runs = self._capacity(max_tokens)
        return pieces * PIECE_WORDS.value + runs * RUN_WORDS.value + 1

    def _capacity(self, tokens: int) -> tuple[int, int]:
        requests = min(tokens, max(self.spec.max_num_seqs, *VERIFYING_SIZES))
        return requests + self._extra, requests + tokens // self._queries

    def plan(self, layout: BatchLayout, staging: Staging) -> Plan:
        layout = layout.by_token() if layout.shape.verifying else layout
        shape, rows, starts, counts = layout.shape, layout.rows, layout.starts, layout.counts
        tokens = counts.cumsum() - counts
        single = slice(None) if shape.decode_only else counts == 1
        positions, window = starts[single], self.spec.retention.window
        firsts = np.maximum(positions + 1 - window, 0) if window else 0 * positions
        pieces = plan_pieces(
            *(tokens[single], rows[single], firsts, positions),
            *(self._decode_keys, self.tuning.decode.least_keys, self._extra),
        )
        # A recorded step's grids are fixed, so they are made for the most that its shape can hold.
        fixed = shape in self._recorded
        most_pieces, most_runs = self._capacity(shape.tokens)
        staged = staging.ints(pieces, most_pieces * PIECE_WORDS.value if fixed else None)
        if shape.decode_only or shape.verifying:
            return Plan(layout, staged)
        many = counts > 1
        runs = plan_runs(tokens[many], rows[many], starts[many], counts[many], self._queries)
        if self.spec.bidirectional:  # In place of its position, a run has its request's length.
            runs[:, 2] = counts[tokens.searchsorted(runs[:, 0], side="right") - 1]
        return Plan(
            layout,
            staged,
            staging.ints(runs, most_runs * RUN_WORDS.value if fixed else None),
            staging.ints(np.array([len(runs)])),
            shape.tokens // self._queries + _SPARE_RUNS if fixed else len(runs),
        )

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Plan) -> Tensor:
        qkv = qkv.contiguous()
        out = qkv.new_empty(len(qkv), self.spec.num_heads * self.spec.head_dim)
        if plan.layout.shape.decode_only:
            self._decode(qkv, weights, cache, plan.layout.slots, plan, out)
            return out
        store_step(self.spec, self.tuning, qkv, weights, cache, plan.layout)
        # With no pieces the grid is empty, which launches nothing but does compile the kernel.
        scales = weights.cache_scales
        self._decode(qkv, AttentionWeights(None, None, None, scales), cache, None, plan, out)
        if plan.runs is not None:
            self._prefill(qkv, cache, scales, plan, out)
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
        spec, table, tiling = self.spec, plan.layout.device_table, self.tuning.decode
        group_width = triton.next_power_of_2(spec.num_heads // spec.num_kv_heads)
        decode[(len(plan.pieces) // PIECE_WORDS.value * spec.num_kv_heads,)](
            *(qkv, cache, *weights, slots, table, plan.pieces),
            *(self._part_outs, self._part_weights, self._counters, out),
            *(*self._sizes, *self._rotation, spec.qk_norm_eps, self._scale, table.shape[1]),
            *(group_width, self._decode_keys, *self._score_edits),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )

    def _prefill(
        self, qkv: Tensor, cache: Tensor, scales: Tensor | None, plan: Plan, out: Tensor
    ) -> None:
        spec, table, tiling = self.spec, plan.layout.device_table, self.tuning.prefill
        descriptor = None
        if self._tensor_copies:
            lines = cache.view(-1, spec.head_dim)
            descriptor = TensorDescriptor.from_tensor(lines, [self._prefill_keys, spec.head_dim])
        prefill[spec.num_heads, plan.run_programs](
            *(qkv, cache, descriptor, scales, table, plan.runs, plan.run_count, out),
            *(*self._sizes, self._scale, table.shape[1], spec.retention.window or 0),
            *(spec.bidirectional, self._queries, self._prefill_keys, *self._score_edits),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
