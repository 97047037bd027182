"""Each kernel on logits against its reference op."""

import pytest
import torch

from support.gpu import DEVICE, DTYPES, REAL, floats, ints, kernel_for, needs_hopper, randn
from vllm.api import CutoffOp, LogprobsOp, MaskOp, PenaltyOp, SampleOp
from vllm_kernels_cuda.hopper.cutoff import HopperCutoff
from vllm_kernels_triton.cutoff import TritonCutoff
from vllm_kernels_triton.logits_processors import TritonMask, TritonPenalty
from vllm_kernels_triton.sampling import TritonLogprobs, TritonSample

VOCAB = 50_257 if REAL else 9_001


def random_ints(*shape):
    return torch.randint(-(2**31), 2**31, shape, device=DEVICE).int()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cut", [False, True])
def test_draws_are_the_references(dtype, cut):
    op, logits = SampleOp(VOCAB), randn(12, VOCAB, dtype=dtype, scale=3)
    logits[:, 5::7] = -torch.inf
    logits[0, [40, 8000]] = 30  # A tie.
    logits[1, 3] = logits[2, 3] = torch.nan
    logits[3, -1], logits[4], logits[5] = torch.inf, -torch.inf, torch.nan
    arguments = floats([0, 0, 1, 0.6, 2, 1e-4] * 2), random_ints(12, 2)
    cutoff = floats([7.0] * 12) if cut else None
    drawn = kernel_for(op, TritonSample)(logits, *arguments, cutoff)
    assert drawn.tolist() == op(logits, *arguments, cutoff).tolist()
    faults = kernel_for(op, TritonSample).checked(logits, *arguments, cutoff)[1]
    assert faults.tolist() == [0, 2, 2, 2, 1, 2] + [0] * 6


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("spread", [0.5, 6])
@pytest.mark.parametrize("kernel", [TritonCutoff, pytest.param(HopperCutoff, marks=needs_hopper)])
def test_cutoff_keeps_the_references_tokens(dtype, spread, kernel):
    cases = [  # temperature, top_k, top_p, min_p
        (1, 0, 1, 0),
        (1, 1, 1, 0),
        (0.6, 50, 1, 0),
        (1, 6000, 1, 0),
        (0.6, 0, 0.9, 0),
        (2, 0, 0.3, 0),
        (1, 0, 1e-6, 0),
        (1, 0, 1, 0.1),
        (0.8, 40, 0.8, 0.02),
        (0, 5, 0.5, 0),
    ]
    temperature, top_k, top_p, min_p = floats(cases).T.contiguous()
    op, logits = CutoffOp(VOCAB), randn(len(cases), VOCAB, dtype=dtype, scale=spread)
    logits[1::2] -= 4 * spread  # So that thresholds are negative too.
    logits[:, 5::7] = -torch.inf

    def kept(cutoff_op, slack):
        shares = torch.where(top_p < 1, top_p * (1 + slack), 1)
        cutoff = cutoff_op(logits, temperature, top_k.int(), shares, min_p * (1 - slack))
        return ((logits.float() >= cutoff[:, None]) & logits.isfinite()).sum(1)

    counts = kept(kernel_for(op, kernel), 0)
    assert (kept(op, -1e-5) <= counts).all()
    assert (counts <= kept(op, 1e-5)).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_logprobs(dtype):
    op, logits = LogprobsOp(VOCAB), randn(3, VOCAB, dtype=dtype, scale=4)
    logits[:, 9] = -torch.inf
    tokens = ints([[0, 9], [VOCAB - 1, 4], [77, 77]])
    totals, ranks = kernel_for(op, TritonLogprobs)(logits, tokens)
    torch.testing.assert_close((totals, ranks), op(logits, tokens))


def test_penalties():
    op, logits = PenaltyOp(VOCAB), randn(4, VOCAB, scale=4)
    logits[:, 2] = -torch.inf
    seen = torch.randint(0, 7, (5, VOCAB), device=DEVICE).int()
    arguments = ints([3, 1]), seen, ints([4, 0]), floats([[1.3, 0.5, -0.2], [1e-38, 0, 2]])
    expected = logits.clone()
    op(expected, *arguments)
    kernel_for(op, TritonPenalty)(logits, *arguments)
    torch.testing.assert_close(logits, expected)


def test_masks():
    op, logits = MaskOp(VOCAB), randn(4, VOCAB)
    arguments = ints([2, 0]), random_ints(2, -(-VOCAB // 32))
    expected = logits.clone()
    op(expected, *arguments)
    kernel_for(op, TritonMask)(logits, *arguments)
    assert torch.equal(logits, expected)
