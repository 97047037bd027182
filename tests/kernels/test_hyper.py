"""Hyper-connections, and the other kernels of the families that have them, against references."""

import numpy as np
import pytest
import torch

from support.gpu import DTYPES, HALVES, REAL, assert_rows_close, costly, ints, kernel_for, randn
from vllm import api
from vllm_kernels_triton.activation import TritonActivation
from vllm_kernels_triton.delta import TritonKDA
from vllm_kernels_triton.experts import TritonSoftplusRoute
from vllm_kernels_triton.heads import TritonHeadNorm
from vllm_kernels_triton.hyper import TritonHyperGate, TritonHyperJoin, TritonHyperMix

pytestmark = costly
TOKENS, SIZE = (150, 4096 + 64) if REAL else (2, 72)
SOME_DTYPES = DTYPES[::2] if REAL else HALVES


def check(op, kernel, *inputs, results=None):
    found = (each(*inputs) for each in (kernel_for(op, kernel), op))
    found = ((x,) if isinstance(x, torch.Tensor) else x[:results] for x in found)
    for actual, expected in zip(*found, strict=True):
        limit = max(1e-4, 4 * torch.finfo(op.dtype).eps)
        assert_rows_close(actual.flatten(1), expected.flatten(1).float(), limit)


@pytest.mark.parametrize("dtype", SOME_DTYPES)
@pytest.mark.parametrize("count", [4, 3])
def test_hyper_connections(count, dtype):
    streams, gates = randn(2, TOKENS, count * SIZE, dtype=dtype)
    for iterations, logits in (20, count * (2 + count)), (0, count):
        op = api.HyperMixOp(count, SIZE, iterations, 1e-6, 1e-6, dtype)
        weights = randn(logits, count * SIZE, scale=(count * SIZE) ** -0.5), randn(logits), randn(3)
        check(op, TritonHyperMix, streams, *weights, results=3 if iterations else 1)
    check(api.HyperGateOp(count, SIZE, dtype), TritonHyperGate, streams, gates)
    x, op = randn(TOKENS, SIZE, dtype=dtype), api.HyperJoinOp(count, SIZE, dtype)
    check(op, TritonHyperJoin, x, streams, gates[:, :count], None)
    check(op, TritonHyperJoin, x, streams, randn(TOKENS, count), randn(TOKENS, count, count))


@pytest.mark.parametrize("dtype", SOME_DTYPES)
@pytest.mark.parametrize(
    ("gains", "options"),
    [
        ((3, 72), {"eps": 1e-6}),
        ((72,), {"eps": 1e-6, "rotary_dim": 24, "lag": 3}),
        (None, {"rotary_dim": 16, "interleaved": True, "trailing": True, "inverse": True}),
    ],
)
def test_head_norm(gains, options, dtype):
    x, angles = randn(3, 4, 80, dtype=dtype)[:, 1:, 8:], randn(9, options.get("rotary_dim", 0))
    op = api.HeadNormOp(72, dtype, **options)
    check(op, TritonHeadNorm, x, gains and randn(*gains), angles, ints([8, 1, 5]))


def test_limited_swiglu():
    op = api.ActivationOp("limited_swiglu", True, HALVES[0])
    check(op, TritonActivation, randn(3, 160, dtype=op.dtype, scale=12))


@pytest.mark.parametrize("hashed", [False, True])
def test_softplus_route(hashed):
    routing = api.Routing(experts=10, top_k=3, normalize=True, scale=1.5)
    op = api.SoftplusRouteOp(SIZE, routing, HALVES[0], hashed)
    guide = ints([[4, 9, 0], [2, 7, 2], [5, 5, 5]]) if hashed else randn(10)
    x, weight = randn(5, SIZE, dtype=op.dtype), randn(10, SIZE, dtype=op.dtype, scale=SIZE**-0.5)
    inputs = x, weight, guide, ints([2, 0, 1, 1, 0]), ints([4])
    actual, expected = kernel_for(op, TritonSoftplusRoute)(*inputs), op(*inputs)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


# Each request's (count, slot, source, snapshot, mark). Slots 1 to 3 hold states at first.
STEPS = {
    "mixed": [
        (1, 1, 1, 0, 0),
        (700 if REAL else 40, 4, 0, 5, 19),
        (3, 6, 2, 7, 3),
        (9, 3, 3, 8, 0),
    ],
    "decode": [(1, 1, 1, 0, 0), (1, 4, 0, 0, 0), (1, 3, 3, 8, 0)],
}


@pytest.mark.parametrize("dtype", SOME_DTYPES)
@pytest.mark.parametrize(("step", "floor"), [("mixed", None), ("decode", -5.0)])
def test_kda(step, floor, dtype):
    heads, dim = (5, 128) if REAL else (2, 16)
    counts = np.array([count for count, *_ in STEPS[step]])
    spans = np.column_stack([counts.cumsum() - counts, STEPS[step]]).astype(np.int32)
    tokens, staged = int(counts.sum()), ints([*spans.ravel(), *[0] * 6])
    shape = api.StepShape(tokens + 1, step == "decode")
    layout = api.StateLayout(shape, spans, staged, ints([len(spans)]))
    widths = [3 * heads * dim, heads * dim, heads]
    inputs = [randn(tokens + 1, width, dtype=dtype) for width in widths]
    inputs += [-torch.logspace(-2.5, 1.2, heads).to(staged.device), randn(heads * dim)]
    state = randn(9, heads, dim, dim)
    state[0], state[4:] = torch.nan, torch.nan
    op, wanted = api.KDAOp(heads, dim, floor, dtype), state.clone()
    expected, actual = (
        op(*inputs, wanted, layout),
        kernel_for(op, TritonKDA)(*inputs, state, layout),
    )
    limit = max(1e-4, 6 * torch.finfo(dtype).eps)
    assert_rows_close(actual[:tokens], expected[:tokens].float(), limit)
    torch.testing.assert_close(state, wanted, atol=limit, rtol=limit, equal_nan=True)
