"""The gated delta rule and the gates, against their references run in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support.gpu import DTYPES, HALVES, REAL, assert_rows_close, ints, kernel_for, randn
from vllm.api import (
    DeltaRuleOp,
    DeltaRuleWeights,
    GatedNormOp,
    SigmoidGateOp,
    SplitGatesOp,
    StateLayout,
    StepShape,
)
from vllm_kernels_triton.activation_quant import ActivationQuant
from vllm_kernels_triton.delta import TritonDeltaRule
from vllm_kernels_triton.gates import TritonGatedNorm, TritonSigmoidGate, TritonSplitGates

SIZES, LONG = ((4, 12, 128, 128), 1500) if REAL else ((1, 2, 16, 32), 150)
# Each request's (count, slot, source, snapshot, mark). Slots 1 to 5 hold states at first.
STEPS = {
    "mixed": [(1, 1, 1, 0, 0), (LONG, 6, 0, 7, 70), (3, 8, 2, 10, 2), (9, 3, 3, 9, 0)],
    "decode": [(1, 1, 1, 0, 0), (1, 6, 0, 0, 0), (1, 7, 2, 0, 0), (1, 3, 3, 8, 0), (1, 9, 2, 0, 0)],
    "verifying": [(3, 1, 1, 6, 1), (10, 7, 2, 8, 9), (2, 9, 2, 10, 0), (1, 11, 0, 12, 0)],
    "crowd": [(9, 6 + i, i % 3, 0, 0) for i in range(10)]
    + [(1, 16 + i, 4, 0, 0) for i in range(250 if REAL else 24)]
    + [(64, 5, 5, 0, 0)],
}


def check(name, dtype, sizes=SIZES, edit=lambda qkv, ba: None, roundings=6):
    """Three tokens and two requests are padding."""
    step, (key_heads, heads, key_dim, value_dim) = STEPS[name], sizes
    counts = np.array([count for count, *_ in step])
    spans = np.column_stack([counts.cumsum() - counts, step]).astype(np.int32)
    tokens, staged = int(counts.sum()), ints([*spans.ravel(), *[0] * 12])
    shape = StepShape(tokens + 3, name == "decode", name == "verifying")
    layout = StateLayout(shape, spans, staged, ints([len(step)]))
    widths = [2 * key_heads * key_dim + heads * value_dim, heads * value_dim, 2 * heads]
    whole = randn(shape.tokens, sum(widths) + -sum(widths) % 16, dtype=dtype)
    qkv, gate, ba = whole[:, : sum(widths)].split(widths, dim=1)
    edit(qkv, ba)
    whole[tokens:] = torch.nan
    # From a memory of thousands of tokens to one of none.
    rates = -torch.logspace(-3, 1.2, heads, device=whole.device)
    weights = DeltaRuleWeights(rates, randn(heads), randn(value_dim, dtype=dtype))
    state = randn(spans[:, 2:5].max() + 2, heads, value_dim, key_dim)
    state[0], state[6:] = torch.nan, torch.nan

    op, wanted = DeltaRuleOp(*sizes, 1e-6, dtype), state.clone()
    inputs = (each.float() for each in (qkv, gate, ba))
    expected = replace(op, dtype=torch.float32)(*inputs, weights, wanted, layout)
    actual = kernel_for(op, TritonDeltaRule)(qkv, gate, ba, weights, state, layout)
    limit = max(1e-4, roundings * torch.finfo(dtype).eps)
    assert_rows_close(actual[:tokens], expected[:tokens], limit)
    assert state.isnan().equal(wanted.isnan())
    assert_rows_close(state.nan_to_num(1).flatten(2), wanted.nan_to_num(1).flatten(2), limit)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("step", ["mixed", "decode", "verifying"])
def test_delta_rule(step, dtype):
    check(step, dtype)


@pytest.mark.thorough
def test_more_requests_than_programs():
    check("crowd", HALVES[0])


@pytest.mark.thorough
def test_heads_that_several_programs_share():
    check("mixed", HALVES[0], (2, 2, 32, 128))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_repeated_token_with_short_keys(dtype):
    """Equal keys make a chunk's system hardest to invert, and short ones have large scales."""

    def repeat(qkv, ba):
        keys, heads = 2 * SIZES[0] * SIZES[2], SIZES[1]
        qkv[:, :keys] = qkv[0, :keys] * 1e-3
        qkv[:, keys:] *= 200
        ba[:, :heads] = 8

    check("mixed", dtype, edit=repeat, roundings=24)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("group", "shared", "gate_first"), [(32, True, False), (24, False, True), (96, False, True)]
)
def test_gated_norm(group, shared, gate_first, dtype):
    op = GatedNormOp(96, group, 1e-5, gate_first, dtype)
    x, gate = randn(5, 192, dtype=dtype).chunk(2, dim=1)
    weight = randn(group if shared else 96, dtype=dtype)
    expected = op(x.float(), gate.float(), weight.float())
    assert_rows_close(kernel_for(op, TritonGatedNorm)(x, gate, weight), expected)


@pytest.mark.parametrize("gates", [1, 80])
def test_sigmoid_gate(gates):
    op = SigmoidGateOp(80, HALVES[0])
    x, gate = randn(5, 80 + gates, dtype=op.dtype).split([80, gates], dim=1)
    assert_rows_close(kernel_for(op, TritonSigmoidGate)(x, gate), op(x.float(), gate.float()))


def test_split_gates():
    op, x = SplitGatesOp(12, 96, HALVES[0]), randn(3, 28 * 96, dtype=HALVES[0])
    torch.testing.assert_close(kernel_for(op, TritonSplitGates)(x), op(x), atol=0, rtol=0)


@pytest.mark.parametrize("group", [0, 32])
def test_gates_make_the_next_matmuls_8_bit_input(group):
    x, gate = randn(5, 192, dtype=HALVES[0]).chunk(2, dim=1)
    norm = kernel_for(GatedNormOp(96, 32, 1e-5, False, x.dtype), TritonGatedNorm)
    sigmoid = kernel_for(SigmoidGateOp(96, x.dtype), TritonSigmoidGate)
    act_quant = ActivationQuant(torch.int8, group)
    norm._act_quants = sigmoid._act_quants = {96: act_quant}
    for out in norm(x, gate, gate[0, :32]), sigmoid(x, gate):
        values, scales = vars(out)["quantized"][act_quant]
        rebuilt = values.view(*scales.shape, -1) * scales[..., None]
        assert_rows_close(rebuilt.flatten(1), out.float(), 0.03)
