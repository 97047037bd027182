"""The parts of batch invariance that need no Hopper card."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support.gpu import HALVES, assert_rows_close, kernel_for, randn
from vllm.api import LinearOp, LogprobsOp
from vllm_kernels_cuda.hopper.attention import share_pages
from vllm_kernels_triton.invariant import InvariantLinear, InvariantLogprobs
from vllm_kernels_triton.variance import variant_op


def test_a_matmul_of_odd_sizes():
    op = LinearOp(70, 67, True, HALVES[0])
    x, *weights = (randn(*shape, dtype=op.dtype) for shape in [(66, 70), (67, 70), (67,)])
    assert_rows_close(kernel_for(op, InvariantLinear)(x, weights), op(x, weights))


def test_equal_logits_are_listed_by_token():
    logits = (randn(3, 500) * 2).round().to(HALVES[0]) + 0.0
    expected = logits.sort(descending=True, stable=True).indices[:, :400]
    assert kernel_for(LogprobsOp(500), InvariantLogprobs).top_tokens(logits, 400).equal(expected)


@pytest.mark.parametrize("seed", range(10))
def test_no_head_is_split_between_blocks(seed):
    rng = np.random.default_rng(seed)
    pages = rng.integers(1, 40, rng.integers(1, 300))
    cuts = share_pages(pages, 8, 264, 3, least=None)[:, 0]
    assert cuts[0] == 0 and cuts[-1] == 8 * pages.sum() and (np.diff(cuts) >= 0).all()
    assert set(cuts) <= {0, *pages.repeat(8).cumsum()}


@torch.inference_mode()
def test_the_op_that_depends_on_the_batch_is_named():
    x = randn(4, 8)
    assert variant_op(lambda: torch.cat([F.silu(x[:2]).mul_(2), x.new_ones(1, 8)]).half()) is None
    assert variant_op(lambda: F.linear(x + 1, x)) == "PyTorch's linear"
    assert variant_op(lambda: x.max(1).values) == "PyTorch's max"
    assert variant_op(lambda: x.softmax(1)) == "PyTorch's softmax"
