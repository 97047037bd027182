"""Kernels on activations against their reference ops, which run in float32."""

import random

import pytest
import torch

from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    GatherOp,
    LinearOp,
    NormOp,
    PendingTokensOp,
    ScaleOp,
)
from vllm_cpu import _native

ACTIVATIONS = [each.name for each in _native.Activation if each.name != "none"]
EDGES = [1, 2, 3, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129]


def size(rng, most):
    return rng.choice(EDGES) if rng.random() < 0.4 else rng.randint(1, most)


def floats(*tensors):
    return [None if each is None else each.float().clone() for each in tensors]


def random_linear(inputs, outputs, bias, dtype):
    op = LinearOp(inputs, outputs, bias, dtype)
    tensors = {name: torch.randn(shape) for name, (shape, _) in op.tensors().items()}
    tensors["weight"] /= inputs**0.5
    return op, {name: tensor.to(dtype) for name, tensor in tensors.items()}


def test_linear(native, dtype, assert_close):
    rng = random.Random(0)
    shapes = [(size(rng, 30), size(rng, 700), size(rng, 200)) for _ in range(40)]
    for tokens, inputs, outputs in [*shapes, (0, 8, 8), (401, 1101, 70), (1, 2500, 600)]:
        op, tensors = random_linear(inputs, outputs, rng.random() < 0.5, dtype)
        kernel, x = native(op), torch.randn(tokens, inputs).to(dtype)
        expected = op(x.float(), floats(*op.prepare(tensors)))
        assert_close(kernel(x, kernel.prepare(tensors)), expected)


@pytest.mark.parametrize("gated", [False, True])
def test_activated_linear(native, dtype, assert_close, gated):
    rng = random.Random(1)
    for name in ACTIVATIONS * 5:
        inputs, outputs = size(rng, 200), size(rng, 150) * (1 + gated)
        linear, tensors = random_linear(inputs, outputs, rng.random() < 0.5, dtype)
        activation = ActivationOp(name, gated, dtype)
        kernel = native(ActivatedLinearOp(native(linear), native(activation)))
        x = torch.randn(size(rng, 30), inputs).to(dtype)
        expected = activation(linear(x.float(), floats(*linear.prepare(tensors))))
        assert_close(kernel(x, kernel.prepare(tensors)), expected)


def test_a_matmul_has_the_same_bits_in_any_batch(native, dtype):
    op, tensors = random_linear(1101, 150, True, dtype)
    kernel, x = native(op), torch.randn(200, 1101).to(dtype)
    weights = kernel.prepare(tensors)
    parts = x.split([1, 2, 3, 4, 5, 6, 7, 16, 25, 131])
    assert torch.equal(torch.cat([kernel(part, weights) for part in parts]), kernel(x, weights))


@pytest.mark.parametrize("gated", [False, True])
def test_activation(native, dtype, assert_close, gated):
    rng = random.Random(2)
    for name in ACTIVATIONS * 5:
        op = ActivationOp(name, gated, dtype)
        x = (3 * torch.randn(size(rng, 40), size(rng, 600) * (1 + gated))).to(dtype)
        assert_close(native(op)(x), op(x.float()))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_of_extremes(native, dtype, assert_close, name):
    op = ActivationOp(name, False, dtype)
    x = torch.tensor([[0, 1e-6, 20, 87.5, 88.5, 100, 6e4]]).to(dtype)
    x = torch.cat([x, -x])
    expected = op(x.float())
    expected[expected > torch.finfo(dtype).max] = torch.inf  # A square may overflow.
    assert_close(native(op)(x), expected)
    assert native(op)(torch.full_like(x, torch.nan)).isnan().all()


@pytest.mark.parametrize("centered", [False, True])
def test_norm(native, dtype, assert_close, centered):
    rng = random.Random(3)
    for _ in range(30):
        op = NormOp(size(rng, 1000), 1e-5, centered, dtype)
        x, residual = (torch.randn(2, size(rng, 40), op.size) + 0.5).to(dtype)
        weight, bias = torch.randn(2, op.size).to(dtype)
        residual, bias = residual if rng.random() < 0.7 else None, bias if centered else None
        expected_total = x.clone() if residual is None else x + residual
        out, total = native(op)(x, residual, weight, bias)
        assert torch.equal(total, expected_total)
        assert_close(out, op(*floats(total, None, weight, bias))[0], roundings=2)


def test_every_half_is_read_and_rounded_as_pytorch_does(native):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16)[None]
    op = NormOp(2**16, 1e-5, False, torch.float16)
    for other in x, x.roll(1), x.roll(1500):
        total = native(op)(x, other.clone(), x[0])[1]
        torch.testing.assert_close(total, x + other, rtol=0, atol=0, equal_nan=True)


def test_gather_from_a_table_and_from_a_packed_weight(native, dtype):
    rng = random.Random(4)
    for _ in range(15):
        op, tensors = random_linear(size(rng, 400), size(rng, 300), False, dtype)
        table, kernel = tensors["weight"], native(op)
        index = torch.randint(len(table), (size(rng, 100),), dtype=torch.int32)
        assert torch.equal(native(GatherOp(op.in_features, dtype))(table, index), table[index])
        assert torch.equal(kernel.row_reader(kernel.prepare(tensors))(index), table[index])


def test_scale(native, dtype):
    op, x = ScaleOp(2.7, dtype), torch.randn(70, 333).to(dtype)
    assert torch.equal(native(op)(x), op(x))


def test_pending_tokens(native):
    ids, latest = torch.randint(-8, 8, (50,)).int(), torch.randint(99, (8,)).int()
    op = PendingTokensOp()
    assert torch.equal(native(op)(ids, latest), op(ids, latest))


def test_slices_and_extra_axes(native, dtype, assert_close):
    op, tensors = random_linear(20, 9, True, dtype)
    kernel, x = native(op), torch.randn(5, 3, 40).to(dtype)[..., 7:27]
    assert_close(kernel(x, kernel.prepare(tensors)), op(x.float(), floats(*op.prepare(tensors))))
    norm, weight = NormOp(20, 1e-5, False, dtype), tensors["weight"][0]
    out, total = native(norm)(x, x.flip(0), weight)
    assert torch.equal(total, x + x.flip(0))
    assert_close(out, norm(total.float(), None, weight.float())[0])
