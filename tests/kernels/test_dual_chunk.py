"""Dual-chunk attention against its reference backend, run in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.gpu import DEVICE, HALVES, REAL, assert_rows_close, gpu_platform, randn
from vllm.api import (
    AttentionWeights,
    Retention,
    StepShape,
)
from vllm.testing import AttentionRun as Run
from vllm_kernels_triton.attention.dual_chunk import TritonDualChunk
from vllm_models.dual_chunk.reference import (
    DualChunk,
    DualChunkBackend,
    DualChunkSpec,
    DualChunkWeights,
)
from vllm_models.dual_chunk.sparse import LineBudgets, Sparsity

_DUAL = DualChunk(reach=160, chunk=128, trained=150)
_SPARSE = replace(_DUAL, sparsity=Sparsity(threshold=200, probes=16, max_spread=0))
_BASE = DualChunkSpec(
    num_heads=6 if REAL else 2,
    num_kv_heads=2 if REAL else 1,
    head_dim=128,
    scale=0.1,
    retention=Retention(),
    qk_norm_eps=None,
    rotary_dim=128,
    dtype=HALVES[0],
    block_size=64,
    max_num_seqs=8,
    dual_chunk=_SPARSE,
)
_ODD = replace(_BASE, num_heads=2, num_kv_heads=2, head_dim=24, rotary_dim=24, block_size=8)
# Each step gives the tokens that each row brings. The reference runs the first for both.
STEPS = [[0, 120, 495], [2, 14, 40], [1, 1, 1], [0, 1, 3]]
if REAL:
    STEPS += [[5000, 1, 1500], [1, 1, 1], [2100, 0, 0]]


@pytest.mark.parametrize(
    ("spec", "padded"),
    [(_BASE, False), (_BASE, True), (replace(_ODD, dtype=torch.float32), False)],
    ids=["sparse", "padded for a CUDA graph", "odd"],
)
def test_steps_match_the_reference(spec, padded):
    platform, lengths = gpu_platform(), np.zeros(3, np.int32)
    columns = -(-int(np.sum(STEPS, 0).max()) // spec.block_size)
    table = 1 + np.random.default_rng(0).permutation(3 * columns).astype(np.int32).reshape(3, -1)
    exact = replace(spec, dtype=torch.float32, dual_chunk=_DUAL if padded else _SPARSE)
    ours = Run(TritonDualChunk(spec, platform), table)
    reference = Run(DualChunkBackend(exact, platform), table)
    # Rounding would tip near ties, so both get the patterns that the kernels' inputs give.
    patterns, choose, chosen = [], ours.backend._reference.pattern, []
    ours.backend._reference.pattern = lambda *inputs: (
        patterns.append(choose(*inputs)) or patterns[-1]
    )
    reference.backend.pattern = lambda *inputs: chosen.append(patterns.pop(0)) or chosen[-1]

    angles = torch.arange(_DUAL.reach, device=DEVICE)[:, None] * randn(spec.rotary_dim // 2)
    plain = AttentionWeights(torch.cat([angles.cos(), angles.sin()], 1), None, None)
    lines = [(70 + 40 * head, head % 3) for head in range(spec.num_heads)]
    weights = DualChunkWeights(plain, LineBudgets.of(lines, platform.device))
    for step in np.array(STEPS[:4] if padded else STEPS, np.int32):
        rows = np.flatnonzero(step).astype(np.int32)
        shape = StepShape(int(step.sum()), decode_only=step.max() == 1)
        if padded and lengths.any():
            shape = min(s for s in platform.graph_shapes() if s > shape and s[1] == shape[1])
        width = (spec.num_heads + 2 * spec.num_kv_heads) * spec.head_dim
        qkv, where = randn(shape.tokens, width, dtype=spec.dtype), (rows, lengths[rows], step[rows])
        if lengths.any():
            actual = ours.step(qkv.clone(), weights, *where, shape)
            assert_rows_close(actual, reference.step(qkv.float(), weights, *where, shape))
        else:
            dense = Run(DualChunkBackend(replace(exact, dual_chunk=_DUAL), platform), table)
            dense.step(qkv.float(), weights, *where, shape)
            ours.cache.copy_(dense.cache), reference.cache.copy_(dense.cache)
        lengths += step
    assert not patterns
    assert padded or not all(pattern.bands.all() for pattern in chosen)
