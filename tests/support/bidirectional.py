"""Bidirectional attention, against PyTorch's with a dense mask."""

import numpy as np
import torch
import torch.nn.functional as F

from vllm.platform import StepShape
from vllm.testing.attention import AttentionRun, random_weights
from vllm.testing.tensors import assert_rows_close


def check_bidirectional(backend, padded=False):
    spec, device = backend.spec, backend.platform.device
    counts, columns = np.array([1, 70, 300, 64, 2], np.int32), -(-300 // spec.block_size)
    rows = np.arange(5, dtype=np.int32)
    table = 1 + np.arange(5 * columns, dtype=np.int32).reshape(5, -1)
    shape = StepShape(448 if padded else int(counts.sum()), False)
    torch.manual_seed(0)
    weights, width = random_weights(spec, None, device)
    if reach := spec.bias_reach:
        bias = torch.randn(spec.num_heads, 2 * reach + 1, device=device)
        weights = weights._replace(relative_bias=bias)
    qkv = torch.randn(shape.tokens, width, device=device).to(spec.dtype)
    expected = []
    for part in qkv[: counts.sum()].float().split(counts.tolist()):
        sizes = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
        heads = part.unflatten(1, (-1, spec.head_dim)).transpose(0, 1).split(sizes)
        offsets = (positions := torch.arange(len(part), device=device)) - positions[:, None]
        mask = bias[:, offsets.clamp(-reach, reach) + reach] if reach else 0.0 * offsets
        mask = mask.masked_fill(offsets.abs() > (spec.radius or len(part)), -torch.inf)
        out = F.scaled_dot_product_attention(*heads, mask, scale=spec.scale, enable_gqa=True)
        expected.append(out.transpose(0, 1).flatten(1))
    actual = AttentionRun(backend, table).step(qkv, weights, rows, 0 * rows, counts, shape)
    assert_rows_close(actual, torch.cat(expected))
