"""Triton's attention in the interpreter, on the steps that test_attention.py runs only on a GPU."""

from dataclasses import replace

import pytest
import torch

from support.gpu import HALVES, REAL, gpu_platform
from vllm.testing import AttentionSuite, attention, check_attention
from vllm_kernels_triton.attention import TritonAttention

pytestmark = [pytest.mark.thorough, pytest.mark.skipif(REAL, reason="test_attention.py has these")]


class TestTriton(AttentionSuite):
    backend, dtypes = "triton", (torch.float32,)

    @pytest.fixture
    def platform(self):
        return gpu_platform()


@pytest.mark.parametrize("dtype", HALVES)
def test_padded_steps(dtype):
    spec = replace(attention.SPECS["normed"], dtype=dtype)
    check_attention(TritonAttention(spec, gpu_platform()), attention.STEPS, padded=True)
