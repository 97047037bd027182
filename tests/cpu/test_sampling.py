"""Kernels on logits against their reference ops."""

import pytest
import torch

from vllm.api import CutoffOp, LogprobsOp, MaskOp, PenaltyOp, SampleOp

ROWS = 24


@pytest.fixture(params=[1, 7, 48, 1001])
def logits(request, dtype):
    logits = 3 * torch.randn(ROWS, request.param)
    logits[::3, 1::2] = -torch.inf
    logits[1] = logits[1].round()  # Ties.
    return logits.to(dtype)


def choices(*values):
    return torch.tensor(values)[torch.randint(len(values), (ROWS,))]


def test_cutoff(native, logits):
    op = CutoffOp(logits.shape[1])
    for _ in range(4):
        temperature, top_k = choices(0, 1e-4, 0.6, 2), choices(0, 0, 1, 5, 2000).int()
        top_p, min_p = choices(1, 1e-9, 0.33, 0.9), choices(0, 0, 0.05, 1)
        filters = temperature, top_k, top_p, min_p
        assert torch.equal(native(op)(logits, *filters), op(logits, *filters))


def test_sample(native, logits):
    op = SampleOp(logits.shape[1])
    logits[2, 0], logits[4] = torch.nan, torch.nan
    logits[5, -1], logits[6] = torch.inf, -torch.inf
    for cutoff in None, logits.float().nan_to_num(0).amax(1) - 2:
        keys = torch.randint(-(2**31), 2**31, (ROWS, 2), dtype=torch.int32)
        arguments = choices(0, 0.01, 0.6, 1, 50), keys, cutoff
        assert torch.equal(native(op)(logits, *arguments), op(logits.clone(), *arguments))
        checked = native(op).checked(logits, *arguments)
        assert torch.equal(checked, op.checked(logits, *arguments))
        assert checked[1, :8].tolist() == [0, 0, 2, 0, 2, 2, 1, 0]


def test_logprobs(native, logits):
    op, tokens = LogprobsOp(logits.shape[1]), torch.randint(logits.shape[1], (ROWS, 3)).int()
    torch.testing.assert_close(native(op)(logits, tokens), op(logits, tokens))
    ranked = logits.argsort(descending=True, stable=True)
    for count in 0, min(5, op.vocab_size), op.vocab_size:
        assert torch.equal(native(op).top_tokens(logits, count), ranked[:, :count])


@pytest.mark.parametrize("size", [1, 33, 1001])
def test_edits(native, size):
    logits, index = 3 * torch.randn(ROWS, size), torch.randperm(ROWS)[:9].int()
    logits[:, 5::7] = -torch.inf
    seen, rows = torch.randint(-4, 6, (30, size)).clamp(min=0).int(), torch.randperm(30)[:9].int()
    penalties = torch.rand(9, 3) * 2
    penalties[0, 0], penalties[1, 0] = 1e-38, 3e38
    masks = torch.randint(-(2**31), 2**31, (9, -(-size // 32)), dtype=torch.int32)
    for op, arguments in (PenaltyOp(size), (seen, rows, penalties)), (MaskOp(size), (masks,)):
        actual, expected = logits.clone(), logits.clone()
        native(op)(actual, index, *arguments)
        op(expected, index, *arguments)
        torch.testing.assert_close(actual, expected)
