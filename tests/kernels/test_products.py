"""The elementwise product, and the norm across all heads."""

import pytest
import torch
import torch.nn.functional as F

from support.gpu import HALVES, assert_rows_close, ints, kernel_for, randn
from vllm.api import MultiplyOp, WideQKNormOp
from vllm_kernels_triton.multiply import TritonMultiply
from vllm_kernels_triton.qk_norm import TritonWideQKNorm


@pytest.mark.parametrize("width", [1, 1100])
def test_multiply(width):
    kernel = kernel_for(MultiplyOp(1100, HALVES[0]), TritonMultiply)
    x, factors = randn(3, 1100 + width, dtype=HALVES[0]).split([1100, width], dim=1)
    for index in None, ints([2, 0, 0]):
        expected = x.float() * (factors if index is None else factors[index])
        assert_rows_close(kernel(x, factors, index), expected)


@pytest.mark.parametrize("sharded", [False, True])
def test_wide_qk_norm(sharded):
    op = WideQKNormOp(96, 40, 1e-5, HALVES[0])
    qkv, gains = randn(3, 176, dtype=op.dtype, scale=3), randn(136, dtype=op.dtype)
    *parts, values = qkv.float().split([96, 40, 40], dim=1)
    normed = torch.cat([F.rms_norm(x, x.shape[1:], eps=op.eps) for x in parts], 1) * gains
    for each in op, kernel_for(op, TritonWideQKNorm):
        means = 2 * each.mean_squares(qkv, 0.5) if sharded else None
        assert_rows_close(each(qkv.clone(), gains, means), torch.cat([normed, values], 1))
