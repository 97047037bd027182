"""RoPE over several axes against its reference, run in float32."""

import pytest
import torch

from support.gpu import DEVICE, HALVES, assert_rows_close, kernel_for, randn
from vllm.api import GridRopeOp
from vllm_kernels_triton.grid_rope import TritonGridRope


@pytest.mark.parametrize(
    "op", [GridRopeOp(18, 128, (16, 24, 24), HALVES[0]), GridRopeOp(3, 80, (20, 20), torch.float32)]
)
def test_matches_the_reference(op):
    x, table = randn(9, (op.heads + 2) * op.head_dim, dtype=op.dtype), randn(50, op.head_dim)
    coordinates = torch.randint(50, (len(op.sections), 9), dtype=torch.int32, device=DEVICE).T
    coordinates = coordinates.contiguous() if len(op.sections) == 2 else coordinates
    expected = op(x.float().clone(), table, coordinates)
    assert_rows_close(kernel_for(op, TritonGridRope)(x, table, coordinates), expected)
