"""Mamba-2's scan against its recurrence, written out token by token in float64."""

import math
import random

import numpy as np
import pytest
import torch

from support.gpu import DTYPES, REAL, assert_rows_close, ints, kernel_for, randn
from vllm.api import SSDOp, SSDWeights, StateLayout, StepShape
from vllm_kernels_triton.ssd import TritonSSD

NEMOTRON, RAGGED = (64, 64, 8, 128), (4, 40, 2, 24)  # Heads, head_dim, groups and size.
LONG = 700 if REAL else 75
# Each request's (count, slot, source, snapshot, mark). Slots 1 to 5 hold states at first.
STEPS = {
    "mixed": [(LONG, 6, 0, 7, 67), (1, 1, 1, 0, 0), (8, 8, 2, 10, 3), (9, 3, 3, 9, 0)],
    "decode": [(1, 1, 1, 0, 0), (1, 6, 0, 0, 0), (1, 7, 2, 0, 0), (1, 8, 2, 9, 0)],
    "verifying": [(3, 1, 1, 6, 1), (11, 7, 2, 8, 10), (2, 9, 0, 10, 0)],
}


def recurrence(op, x, dt, B, C, weights, state, spans):
    x, dt, B, C, A, D, bias = (each.double() for each in (x, dt, B, C, *weights))
    x, members = x.unflatten(1, (op.heads, -1)), op.heads // op.groups
    B, C = (y.unflatten(1, (op.groups, 1, -1)).repeat_interleave(members, 1) for y in (B, C))
    deltas = (dt + bias).exp().log1p().clamp(*op.dt_limit)[..., None, None]
    out = x * D[:, None]
    for token, count, slot, source, snapshot, mark in spans.tolist():
        h = state[source].double() if source else torch.zeros_like(state[0]).double()
        for t in range(token, token + count):
            if snapshot and t == token + mark:
                state[snapshot] = h
            h = (deltas[t] * A[:, None, None]).exp() * h + deltas[t] * x[t, ..., None] * B[t]
            out[t] += (h * C[t]).sum(-1)
        state[slot] = h
    return out.flatten(1).float()


def check(op, step, verifying=False):
    """Inputs are strided. Three tokens and two requests are padding, and hold NaN."""
    counts = np.array([count for count, *_ in step])
    spans = np.column_stack([counts.cumsum() - counts, step]).astype(np.int32)
    tokens = int(counts.sum())
    shape = StepShape(tokens + 3, tokens == len(step), verifying)
    layout = StateLayout(shape, spans, ints([*spans.ravel(), *[0] * 12]), ints([len(step)]))
    widths = [op.heads * op.head_dim, op.heads, op.groups * op.size, op.groups * op.size]
    rows = randn(shape.tokens, sum(widths) + 8, dtype=op.dtype)
    rows[tokens:] = torch.nan
    inputs = rows[:, 8:].split(widths, dim=1)
    weights = SSDWeights(-randn(op.heads).exp(), randn(op.heads), randn(op.heads) - 3)
    first = randn(spans[:, 2:5].max() + 2, op.heads, op.head_dim, op.size)
    first[0], first[6:] = torch.nan, torch.nan
    expected_state = first.clone()
    expected = recurrence(op, *inputs, weights, expected_state, spans)
    written = ~expected_state.isnan()
    for each in op, kernel_for(op, TritonSSD):
        actual = each(*inputs, weights, state := first.clone(), layout)
        assert_rows_close(actual[:tokens], expected[:tokens])
        assert state.isnan().equal(~written)
        found, wanted = (x.where(written, 1).flatten(2) for x in (state, expected_state))
        assert_rows_close(found.to(op.dtype), wanted)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_scan(step, dtype):
    sizes, limit = (
        (RAGGED, (0.02, 0.2))
        if dtype == torch.float32
        else (NEMOTRON if REAL else (1, 64, 1, 128), (0.0, math.inf))
    )
    check(SSDOp(*sizes, limit, dtype), STEPS[step], step == "verifying")


@pytest.mark.thorough
def test_prompts_are_found_among_many_requests():
    rng, step = random.Random(0), []
    for number in range(140):
        count = rng.randint(9, 20) if number % 20 in (7, 8) else 1
        snapshot = (200 + number, rng.randrange(count)) if number % 3 else (0, 0)
        step.append((count, 6 + number, rng.randrange(6), *snapshot))
    check(SSDOp(1, 8, 1, 8, (0.0, math.inf), torch.float32), step)
