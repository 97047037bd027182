"""Matmuls on packed weights, against the reference op, which dequantizes them to float32."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    ExpertsOp,
    QuantizedLinearOp,
    QuantScheme,
    pack_bits,
)
from vllm_cpu.quantized import CpuQuantizedLinear

BITS = 2, 3, 4, 5, 6, 8, "fp4", "lookup"
LEVELS = -128, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 127


def random_scheme(rng, bits):
    """With a number of inputs that suits it."""
    if bits == "fp4":
        group = rng.choice([16, 32])
        return QuantScheme(element="fp4", bits=4, group=group), group * rng.randint(1, 5)
    group = rng.choice([0, 16, 32, 32, 48, 128])
    offsets, reordered = rng.random() < 0.5, rng.random() < 0.3
    form = (
        {"element": "lookup", "bits": 4, "levels": LEVELS} if bits == "lookup" else {"bits": bits}
    )
    scheme = QuantScheme(**form, group=group, offsets=offsets, reordered=reordered)
    return scheme, (group or 24) * rng.randint(1, 5)


def random_codes(op):
    scheme, kinds, outputs = op.scheme, op.tensors(), op.out_features
    return {
        "weight": torch.randint(2**scheme.bits, kinds["weight"][0]).to(kinds["weight"][1]),
        "codebooks": torch.randn(kinds["codebooks"][0]).to(op.dtype),
        "tables": torch.randint(scheme.tables, (outputs,), dtype=torch.int32),
        "scales": torch.rand(outputs, 1) / (scheme.books * op.in_features) ** 0.5,
    }


def random_tensors(op):
    weight = (torch.randn(op.out_features, op.in_features) + 0.3) / op.in_features**0.5
    tensors = random_codes(op) if op.scheme.element == "codes" else op.scheme.quantize(weight)
    if op.scheme.reordered:
        tensors["order"] = torch.randperm(op.in_features).int()
    if op.bias:
        tensors["bias"] = torch.randn(op.out_features).to(op.dtype)
    return tensors


def as_rounded(x, order, dtype):
    """float32 `x` as the kernel sees it: as bytes with a scale for each 32, unless in float32."""
    x, size = x.float(), x.shape[1]
    if dtype == torch.float32:
        return x
    order = torch.arange(size) if order is None else order
    strips = F.pad(x[:, order], (0, -size % 32)).unflatten(1, (-1, 32))
    top = strips.abs().amax(2, keepdim=True)
    rounded = (strips * (torch.tensor(127.0) / top)).round() * top / 127
    return rounded.flatten(1)[:, order.argsort()]


def test_matmuls_are_right_and_the_same_in_any_batch(native, dtype):
    rng = random.Random(0)
    tolerance = max(torch.finfo(dtype).eps, 2e-4)
    for bits in BITS * 6:
        (scheme, inputs), gated = random_scheme(rng, bits), rng.random() < 0.4
        op = QuantizedLinearOp(inputs, 2 * rng.randint(1, 80), rng.random() < 0.5, dtype, scheme)
        kernel, tensors = native(op), random_tensors(op)
        x = torch.randn(rng.choice([1, 2, 5, 70, 200]), inputs).to(dtype)
        expected = replace(op, dtype=torch.float32)(
            as_rounded(x, tensors.get("order"), dtype), tensors
        )
        if gated:
            kernel = native(ActivatedLinearOp(kernel, native(ActivationOp("silu", True, dtype))))
            expected = ActivationOp("silu", True, torch.float32)(expected)
        weights = kernel.prepare(tensors)
        out = kernel(x, weights)
        torch.testing.assert_close(out.float(), expected, rtol=tolerance, atol=tolerance)
        assert torch.equal(kernel(x[-1:], weights), out[-1:])
        assert kernel(x[:0], weights).shape == (0, out.shape[1])


@pytest.mark.parametrize("group", [16, 32])
def test_the_largest_sums_are_exact(native, group):
    signs = torch.tensor([[1] * 4, [-1] * 4, [1, 1, -1, -1], [-1, -1, 1, 1], [1, -1, 1, -1]])
    x = 127 * signs.repeat(1, 16).half()
    for bits in BITS[:-2]:
        scheme = QuantScheme(bits=bits, group=group, offsets=True)
        op = QuantizedLinearOp(64, len(signs), False, torch.float16, scheme)
        scales = torch.full((len(signs), 64 // group), 2.0**-bits).half()
        weight = pack_bits((x > 0).to(torch.uint8) * (2**bits - 1), bits)
        tensors = {"weight": weight, "scales": scales, "offsets": scales / 2}
        kernel = native(op)
        assert torch.equal(kernel(x, kernel.prepare(tensors)), op(x, tensors))


def test_the_largest_sums_of_levels_are_exact(native):
    signs = torch.tensor([[1] * 4, [-1] * 4, [1, 1, -1, -1], [-1, -1, 1, 1], [1, -1, 1, -1]])
    x = 127 * signs.repeat(1, 16).half()
    scheme = QuantScheme(element="lookup", bits=4, group=32, levels=LEVELS)
    op = QuantizedLinearOp(64, len(signs), False, torch.float16, scheme)
    weight = pack_bits((x > 0).to(torch.uint8) * 15, 4)
    tensors, kernel = {"weight": weight, "scales": torch.full((5, 2), 2.0**-8).half()}, native(op)
    assert torch.equal(kernel(x, kernel.prepare(tensors)), op(x, tensors))


@pytest.mark.parametrize(("books", "bits"), [(2, 8), (1, 16), (8, 8), (4, 10)])
def test_codebooks_are_right_and_the_same_in_any_batch(native, dtype, books, bits):
    scheme = QuantScheme(element="codes", bits=bits, books=books, tables=2)
    tolerance = max(torch.finfo(dtype).eps, 1e-5)
    for inputs, tokens, gated in (8, 200, False), (552, 5, True), (1024, 1, False):
        op = QuantizedLinearOp(inputs, 70, gated, dtype, scheme)
        kernel, tensors, x = native(op), random_tensors(op), torch.randn(tokens, inputs).to(dtype)
        expected = replace(op, dtype=torch.float32)(x, tensors)
        if gated:
            kernel = native(ActivatedLinearOp(kernel, native(ActivationOp("silu", True, dtype))))
            expected = ActivationOp("silu", True, torch.float32)(expected)
        weights = kernel.prepare(tensors)
        out = kernel(x, weights)
        torch.testing.assert_close(out.float(), expected, rtol=tolerance, atol=tolerance)
        assert torch.equal(kernel(x[-1:], weights), out[-1:])
    index = torch.tensor([69, 0, 64])
    torch.testing.assert_close(kernel.row_reader(weights)(index), op.row_reader(tensors)(index))


def test_zeros_and_values_that_are_not_finite_stay_in_their_rows(native, dtype):
    op = QuantizedLinearOp(64, 9, False, dtype, QuantScheme(bits=4, group=32))
    kernel, x = native(op), torch.randn(5, 64).to(dtype)
    weights = kernel.prepare(random_tensors(op))
    x[0], x[1, 40], x[2, 3], x[3] = 0, torch.nan, torch.inf, torch.finfo(dtype).tiny
    out = kernel(x, weights)
    assert not out[0].any() and out[1].isnan().all() and not out[2].isfinite().any()
    assert out[3].abs().max() < 1e-3
    assert torch.equal(out[4:], kernel(x[4:], weights))


def test_an_embedding_reads_the_packed_rows(native, dtype):
    rng = random.Random(1)
    for bits in BITS * 2:
        scheme, inputs = random_scheme(rng, bits)
        op = QuantizedLinearOp(inputs, 130, False, dtype, scheme)
        kernel, tensors = native(op), random_tensors(op)
        index = torch.tensor([129, 0, 64, 63, 0])
        rows = kernel.row_reader(kernel.prepare(tensors))(index)
        assert torch.equal(rows, op.row_reader(tensors)(index))


@pytest.mark.parametrize(("inputs", "group"), [(256, 128), (48, 0), (40, 0)])
def test_fp8_weights_lose_less_than_the_scheme_s_own_rounding(native, inputs, group):
    scheme = QuantScheme(element="fp8", group=group, activations="fp8")
    op = QuantizedLinearOp(inputs, 70, True, torch.float16, scheme)
    kernel, tensors, x = native(op), random_tensors(op), torch.randn(9, inputs).half()
    exact = F.linear(x.float(), scheme.dequantize(tensors), tensors["bias"].float())
    error = (kernel(x, kernel.prepare(tensors)) - exact).norm()
    assert error < (op(x, tensors) - exact).norm() / 2


@pytest.mark.parametrize(
    ("scheme", "dtype", "reason"),
    [
        (QuantScheme(element="codes", books=3), torch.float16, "3 codebooks"),
        (QuantScheme(bits=7), torch.float16, "7 bits"),
        (QuantScheme(bits=4, group=8), torch.float16, "groups of 8"),
        (QuantScheme(activations="int8"), torch.float32, "float32 follows exactly"),
    ],
)
def test_other_schemes_are_left_to_the_reference(scheme, dtype, reason):
    assert reason in CpuQuantizedLinear(64, 64, False, dtype, scheme).refusal()


def experts_op(bind, count, size, inner, dtype, scheme):
    widen = bind(QuantizedLinearOp(size, 2 * inner, False, dtype, scheme))
    gate_up = bind(ActivatedLinearOp(widen, bind(ActivationOp("silu", True, dtype))))
    down = bind(QuantizedLinearOp(inner, size, False, dtype, scheme))
    return bind(ExpertsOp(count, 2, gate_up, down, 1024))


def stacked(op, count):
    matrices = [random_tensors(op) for _ in range(count)]
    return {kind: torch.stack([each[kind] for each in matrices]) for kind in matrices[0]}


def test_experts_are_right_and_the_same_in_any_batch(native, dtype):
    rng = random.Random(2)
    cases = [(*random_scheme(rng, bits), rng.randint(1, 9)) for bits in BITS]
    cases.append((QuantScheme(bits=4, group=16, reordered=True), 32, 600))
    cases.append((QuantScheme(element="codes", books=2, tables=2), 40, 7))
    if dtype != torch.float32:
        cases.append((QuantScheme(element="fp8"), 64, 5))
    for scheme, size, tokens in cases:
        count, inner = rng.randint(2, 5), (scheme.group or 8) * rng.randint(1, 3)
        kernel = experts_op(native, count, size, inner, dtype, scheme)
        reference = experts_op(lambda op: op, count, size, inner, torch.float32, scheme)
        stacks = stacked(kernel.gate_up.linear, count), stacked(kernel.down, count)
        weights, x = kernel.prepare(*stacks), torch.randn(tokens, size).to(dtype)
        topk_weights, ids = torch.randn(tokens, count).softmax(1).topk(2)
        out = kernel(x, ids.int(), topk_weights, weights)
        expected = reference(x.float(), ids, topk_weights, reference.prepare(*stacks))
        assert (out - expected).norm() < expected.norm() * (1e-4 if dtype.itemsize == 4 else 0.025)
        assert torch.equal(kernel(x[-1:], ids[-1:].int(), topk_weights[-1:], weights), out[-1:])
