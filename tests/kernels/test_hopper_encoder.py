"""Attention within an encoder and over its features, against the references in float32."""

import math

import pytest
import torch

from support.gpu import (
    HALVES,
    assert_rows_close,
    gpu_platform,
    ints,
    kernel_for,
    needs_hopper,
    randn,
)
from vllm.api import CrossAttentionOp, EncoderAttentionOp, LinearOp
from vllm_kernels_cuda.hopper.absorb import absorb_keys, merge_values
from vllm_kernels_cuda.hopper.encoder import HopperCrossAttention, HopperEncoderAttention
from vllm_kernels_triton.linear import TritonLinear


@needs_hopper
@pytest.mark.parametrize(("head_dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
def test_each_run_attends_to_all_of_itself(head_dim, dtype):
    op = EncoderAttentionOp(3, head_dim, 0.2, dtype)
    kernel = kernel_for(op, HopperEncoderAttention)
    for runs, length in (1, 1), (70, 4), (2, 64), (3, 65), (5, 128), (2, 200), (9, 1500):
        qkv = randn(runs, length, 9 * head_dim, dtype=dtype)
        assert_rows_close(kernel(*qkv.chunk(3, dim=2)), op(*qkv.float().chunk(3, dim=2)))


def cross_inputs(heads, length, tokens, dtype):
    """Every fifth token is padding. The slots that no token reads hold NaN."""
    size, slots = 64 * heads, ints([(3, 1, 1, 4, 0)[i % 5] for i in range(tokens)])
    weights = randn(2 * size, size, dtype=dtype, scale=size**-0.5), randn(2 * size, dtype=dtype)
    features = randn(6, length, size, dtype=dtype)
    features[[0, 2, 5]] = torch.nan
    return randn(tokens, size, dtype=dtype, scale=2), weights, features, slots


def assert_matches(out, heads, queries, weights, features, slots):
    size, length = 64 * heads, features.shape[1]
    op = CrossAttentionOp(LinearOp(size, 2 * size, True, torch.float32), heads, length)
    assert out.isfinite().all()
    for part in slots.nonzero()[:, 0].split(16):
        wide = queries[part].float(), [x.float() for x in weights], features.float(), slots[part]
        assert_rows_close(out[part], op(*wide))


@needs_hopper
@pytest.mark.parametrize(
    ("heads", "length", "dtype"),
    [
        (20, 1500, torch.float16),
        (6, 1500, torch.bfloat16),
        (16, 2200, torch.float16),
        (2, 7, torch.float16),
        (12, 128, torch.bfloat16),
    ],
)
def test_cross_attention(heads, length, dtype):
    linear = kernel_for(LinearOp(64 * heads, 128 * heads, True, dtype), TritonLinear)
    kernel = kernel_for(CrossAttentionOp(linear, heads, length), HopperCrossAttention)
    for tokens in 1, 7, 24, 64, 100, 150, 600:
        inputs = cross_inputs(heads, length, tokens, dtype)
        assert_matches(kernel(*inputs), heads, *inputs)


@pytest.mark.parametrize("splits", [1, 3])
def test_absorbing_the_projection_changes_nothing(splits):
    queries, weights, features, slots = inputs = cross_inputs(4, 30, 11, HALVES[0])
    tuning, parts = gpu_platform().tuning, features[slots].float().unflatten(1, (splits, -1))
    scores = absorb_keys(queries, weights[0], 4, tuning)[:, None].float() @ parts.mT * math.log(2)
    sums, lse = (scores.softmax(-1) @ parts).to(HALVES[0]), scores.logsumexp(-1) / math.log(2)
    assert_matches(merge_values(sums, lse, slots, *weights, tuning), 4, *inputs)
