"""The kernels that carry a state, and the gates, against their references in float32."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from vllm import api

# Each request's (count, slot, source, snapshot, mark). Slots 1 to 3 hold states at first.
STEP = [(1, 1, 1, 0, 0), (75, 4, 0, 5, 40), (3, 6, 2, 7, 2), (9, 3, 3, 8, 0)]
TOKENS = sum(count for count, *_ in STEP)


def layout_of(step, padding=0):
    counts = np.array([count for count, *_ in step])
    spans = np.column_stack([counts.cumsum() - counts, step]).astype(np.int32)
    words, count = torch.from_numpy(spans).flatten(), torch.tensor([len(step)]).int()
    return api.StateLayout(api.StepShape(int(counts.sum()) + padding, False), spans, words, count)


def strided(dtype, *widths, rows=TOKENS + 2):
    return torch.randn(rows, sum(widths)).to(dtype).split(widths, dim=1)


def convolution(dtype):
    weights = torch.randn(4, 530).to(dtype), torch.randn(530).to(dtype)
    inputs = strided(dtype, 530, 3)[:1]
    return (
        api.ConvolutionOp(530, 4, "silu", dtype),
        inputs,
        weights,
        torch.randn(9, 3, 530).to(dtype),
    )


def delta_rule(dtype):
    weights = api.DeltaRuleWeights(
        -torch.logspace(-3, 1, 6), torch.randn(6), torch.randn(20).to(dtype)
    )
    inputs = strided(dtype, 4 * 48 + 120, 120, 12)
    return api.DeltaRuleOp(2, 6, 48, 20, 1e-6, dtype), inputs, [weights], torch.randn(9, 6, 20, 48)


def ssd(dtype):
    weights = api.SSDWeights(-torch.randn(4).exp(), torch.randn(4), torch.randn(4) - 3)
    op = api.SSDOp(4, 10, 2, 24, (0.02, math.inf), dtype)
    return op, strided(dtype, 40, 4, 48, 48), [weights], torch.randn(9, 4, 10, 24)


def widened(x):
    return x._make(map(widened, x)) if isinstance(x, tuple) else x.float()


@pytest.mark.parametrize("make", [convolution, delta_rule, ssd])
def test_against_the_reference(native, dtype, assert_close, make):
    op, inputs, weights, state = make(dtype)
    state[0], state[4:] = torch.nan, torch.nan
    wanted, layout = state.to(torch.float32, copy=True), layout_of(STEP, padding=2)
    expected = replace(op, dtype=torch.float32)(*map(widened, (*inputs, *weights)), wanted, layout)
    actual = native(op)(*inputs, *weights, state, layout)
    assert_close(actual[:TOKENS], expected[:TOKENS], roundings=2)
    assert not actual[TOKENS:].any()
    torch.testing.assert_close(state.float(), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("make", [convolution, delta_rule, ssd])
def test_the_same_bits_however_tokens_arrive(native, dtype, make):
    op, inputs, weights, state = make(dtype)
    kernel = native(op)
    whole = kernel(*inputs, *weights, state, layout_of([(TOKENS + 2, 2, 1, 0, 0)]))
    parts = zip(*(each.split([1, 37, 2, TOKENS - 38]) for each in inputs), strict=True)
    pieces = [kernel(*xs, *weights, state, layout_of([(len(xs[0]), 1, 1, 0, 0)])) for xs in parts]
    assert torch.equal(torch.cat(pieces), whole) and torch.equal(state[1], state[2])


@pytest.mark.parametrize(("group", "gains", "gate_first"), [(32, 32, False), (12, 96, True)])
def test_gated_norm(native, dtype, assert_close, group, gains, gate_first):
    op = api.GatedNormOp(96, group, 1e-5, gate_first, dtype)
    inputs = *strided(dtype, 96, 96), torch.randn(gains).to(dtype)
    assert_close(native(op)(*inputs), op(*map(widened, inputs)), roundings=2)


@pytest.mark.parametrize("gates", [1, 83])
def test_products(native, dtype, assert_close, gates):
    x, gate = strided(dtype, 83, gates, rows=5)
    op = api.SigmoidGateOp(83, dtype)
    assert_close(native(op)(x, gate), op(x.float(), gate.float()))
    for index in None, torch.tensor([4, 0, 0, 2, 1]).int():
        expected = x.float() * (gate if index is None else gate[index])
        assert_close(native(api.MultiplyOp(83, dtype))(x, gate, index), expected)


def test_split_gates(native, dtype):
    op, (x, _) = api.SplitGatesOp(3, 10, dtype), strided(dtype, 100, 1)
    torch.testing.assert_close(native(op)(x), op(x), atol=0, rtol=0)
