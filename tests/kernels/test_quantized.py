"""Quantized matmuls against the reference op, which expands the same weights in float32."""

from dataclasses import replace

import pytest
import torch

from support.gpu import DEVICE, HALVES, REAL, gpu_platform, ints, needs_gpu, needs_hopper, randn
from vllm.api import (
    ActivatedLinearOp,
    ActivationOp,
    ExpertsOp,
    NormOp,
    QuantizedLinearOp,
    QuantScheme,
)
from vllm.ops.base import OpBinder
from vllm.ops.hooks import KernelHooks
from vllm.plugins.hooks import load_hooks

HALF = HALVES[0]
SLOW = () if REAL else pytest.mark.slow  # In the interpreter.
# On a row's error, relative to its norm: for 16-bit types, and for activations in 8 bits.
LIMITS = {torch.bfloat16: 0.015, torch.float16: 0.003, "fp8": 0.06, "int8": 0.03}
TIES = 0.03  # For a reference that rounds activations too, but may break ties the other way.
_FP8 = QuantScheme(element="fp8", activations="fp8")
_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
SCHEMES = {
    "4 bits": QuantScheme(bits=4, group=128),
    "4 bits, reordered": QuantScheme(bits=4, group=32, offsets=True, reordered=True),
    "2 bits": QuantScheme(bits=2, group=16, offsets=True),
    "3 bits": QuantScheme(bits=3, offsets=True),
    "5 bits": QuantScheme(bits=5, group=32, offsets=True),
    "6 bits": QuantScheme(bits=6, group=16),
    "lookup": QuantScheme(element="lookup", bits=4, group=32, levels=_LEVELS),
    "8 bits": QuantScheme(group=32),
    "w8a8": QuantScheme(activations="int8"),
    "fp8": _FP8,
    "fp8 blocks": replace(_FP8, group=128),
    "fp8 on older cards": _FP8,
    "mxfp4": QuantScheme(element="fp4", bits=4, group=32),
    "nvfp4": QuantScheme(element="fp4", bits=4, group=16),
    "2x8": QuantScheme(element="codes", books=2, tables=2),
    "1x16": QuantScheme(element="codes", bits=16, books=1, tables=1),
}


def binder(name="", hopper=False):
    platform = gpu_platform(fp8="older" not in name)
    offers = (op for ops in load_hooks(KernelHooks).vllm_kernels(platform=platform) for op in ops)
    return OpBinder(platform, (op for op in offers if hopper or "Hopper" not in op.__name__))


def random_tensors(op):
    scheme, inputs, outputs = op.scheme, op.in_features, op.out_features
    weight = randn(outputs, inputs, scale=inputs**-0.5) * (0.5 + randn(outputs, 1).abs())
    if scheme.element != "codes":
        tensors = scheme.quantize(weight)
    else:
        kinds = op.tensors()
        codes = torch.randint(2**scheme.bits, kinds["weight"][0], device=DEVICE)
        tensors = {"weight": codes.to(kinds["weight"][1]), "scales": weight.std(1, keepdim=True)}
        tensors["codebooks"] = randn(*kinds["codebooks"][0], dtype=op.dtype)
        tensors["tables"] = ints([row * scheme.tables // outputs for row in range(outputs)])
    if scheme.reordered:
        tensors["order"] = torch.randperm(inputs, device=DEVICE).int()
    return tensors | ({"bias": randn(outputs, dtype=op.dtype)} if op.bias else {})


def exact(op):
    return replace(op, dtype=torch.float32, scheme=replace(op.scheme, activations=None))


def assert_close(actual, expected, limit):
    assert actual.shape == expected.shape
    error = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() <= limit, error


def check_linear(name, inputs, outputs, counts, dtype=HALF, activation=None, hopper=False):
    scheme, ops = SCHEMES[name], binder(name, hopper)
    op = QuantizedLinearOp(inputs, outputs, outputs % 3 == 0, dtype, scheme)
    kernel = linear = ops.bind(op)
    references, tensors = [exact(op), replace(op, dtype=torch.float32)], random_tensors(op)
    assert linear is not op
    linear.warm_up = lambda *arguments: None  # Only what is used here need compile.
    if activation:
        gated = ActivationOp(activation, activation == "silu", dtype)
        kernel = ops.bind(ActivatedLinearOp(linear, ops.bind(gated)))
        references = [ActivatedLinearOp(each, gated) for each in references]
    weights = kernel.prepare(tensors)
    for tokens in counts:
        x = randn(tokens, inputs, dtype=dtype) * (0.5 + randn(tokens, 1, dtype=dtype).abs())
        rounded = tokens > 1 and bool(scheme.activations) and "older" not in name
        expected = references[rounded](x.float(), tensors)
        limit = TIES if rounded else LIMITS[dtype]
        assert_close(kernel(x, weights), expected, limit * (2 if activation else 1))
    return linear, weights, tensors


@pytest.mark.parametrize("name", SCHEMES)
def test_each_scheme_on_few_tokens_and_as_an_embedding(name):
    inputs = 384 if SCHEMES[name].group == 128 else 288  # No whole number of steps.
    linear, weights, tensors = check_linear(name, inputs, 72, [1, 5])
    index = ints([71, 0, 9])
    expected = SCHEMES[name].dequantize(tensors)[index]
    assert_close(linear.row_reader(weights)(index), expected, LIMITS[HALF])


@pytest.mark.parametrize("name", ["4 bits", "fp8", *["fp8 blocks"] * REAL])
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("kernels", ["triton", pytest.param("hopper", marks=needs_hopper)])
def test_every_number_of_tokens(name, activation, kernels):
    sizes = (4096, 6144 + 32 * (name != "fp8 blocks")) if REAL else (128, 48)
    counts = [1, 2, 30, 100, 250, 300, 700, 1100, 2801] if REAL else [1, 20]
    linear, _, _ = check_linear(name, *sizes, counts, HALF, activation, kernels == "hopper")
    assert type(linear).__name__.lower().startswith(kernels)


@needs_gpu
@pytest.mark.parametrize("name", ["2x8", "1x16", "lookup", "3 bits", "6 bits", "w8a8", "nvfp4"])
def test_the_largest_tiles_fit(name):
    check_linear(name, 1024, 2**15, [16, 30, 60, 128, 700], HALF, "silu")


@needs_hopper
def test_groups_whose_rows_have_scales_of_their_own():
    op = QuantizedLinearOp(512, 256, False, HALF, SCHEMES["fp8 blocks"])
    kernel, tensors = binder(hopper=True).bind(op), random_tensors(op)
    tensors["scales"][200] *= 3
    weights = kernel.prepare(tensors)
    for tokens in 40, 1100:
        x = randn(tokens, 512, dtype=HALF)
        assert_close(kernel(x, weights), replace(op, dtype=torch.float32)(x.float(), tensors), TIES)


@pytest.mark.parametrize("name", ["4 bits", pytest.param("fp8", marks=SLOW)])
def test_past_the_largest_tiling(name):
    check_linear(name, 128, 16, [770])


@pytest.mark.parametrize("dtype", [pytest.param(each, marks=SLOW) for each in HALVES])
def test_levels_in_each_type(dtype):
    check_linear(
        "lookup", 4096 if REAL else 160, 96, [1, 40, 800] if REAL else [1, 3], dtype, "silu"
    )


def test_split_k():
    check_linear("4 bits", 14336 if REAL else 4096, 48, [1, 3, 3], torch.float16, "gelu")


@pytest.mark.parametrize("name", ["fp8", "fp8 blocks", "w8a8"])
def test_a_norm_quantizes_for_the_matmul_after_it(name):
    ops, op = binder(), QuantizedLinearOp(384, 72, True, HALF, SCHEMES[name])
    norm, linear, tensors = (
        ops.bind(NormOp(384, 1e-5, False, HALF)),
        ops.bind(op),
        random_tensors(op),
    )
    linear.warm_up = lambda *arguments: None
    weights = linear.prepare(tensors)
    x, _ = norm(randn(5, 384, dtype=HALF), None, 1 + randn(384, dtype=HALF, scale=0.2))
    expected = exact(op)(x.float(), tensors)
    x.zero_()  # The matmul reads only the copy.
    assert_close(linear(x, weights), expected, LIMITS[op.scheme.activations])


@pytest.mark.parametrize(
    ("name", "hopper"),
    [
        ("4 bits, reordered", False),
        *(pytest.param(name, False, marks=SLOW) for name in ("fp8 blocks", "2x8", "lookup")),
        *(pytest.param(name, True, marks=needs_hopper) for name in ("fp8 blocks", "fp8")),
    ],
)
def test_experts(name, hopper):
    ops, scheme, count = binder(hopper=hopper), SCHEMES[name], 3
    size = 640 if hopper else scheme.group or 32
    linears = [QuantizedLinearOp(size, parts * size, False, HALF, scheme) for parts in (2, 1)]
    stacks = []
    for op in linears:
        experts = [random_tensors(op) for _ in range(count)]
        stacks.append({kind: torch.stack([each[kind] for each in experts]) for kind in experts[0]})
    activation = ActivationOp("silu", True, HALF)
    gate_up = ActivatedLinearOp(exact(linears[0]), activation)
    reference = ExpertsOp(count, 2, gate_up, exact(linears[1]), 1)
    gate_up = ActivatedLinearOp(ops.bind(linears[0]), ops.bind(activation))
    kernel = ops.bind(ExpertsOp(count, 2, gate_up, ops.bind(linears[1]), 1))
    assert kernel.capturable
    assert type(kernel).__name__.startswith("Hopper") == hopper
    limit = 3 * LIMITS[scheme.activations or HALF]
    weights = kernel.prepare(*stacks)
    for tokens in [1, 18, 200] if REAL and name != "2x8" else [1, 18]:
        x, topk_weights = randn(tokens, size, dtype=HALF), randn(tokens, 2)
        ids = (randn(tokens, count) + ints([9, 0, 0])).topk(2).indices.int()
        ids[1::5, 1], topk_weights[1::5, 1] = -1, torch.nan
        expected = reference(x.float(), ids, topk_weights, reference.prepare(*stacks))
        assert_close(kernel(x, ids, topk_weights, weights), expected, limit)


@needs_hopper
@pytest.mark.parametrize(
    ("name", "size", "inner", "form", "dtype"),
    [
        ("mxfp4", 2880, 2880, "clamped_swiglu", HALF),
        ("mxfp4", 64, 192, "silu", torch.float16),
        ("nvfp4", 1024, 704, "relu2", HALF),
    ],
)
def test_fp4_experts_in_every_tile(name, size, inner, form, dtype):
    ops, count, gated = binder(hopper=True), 12, form != "relu2"
    shapes, stacks = ((size, (1 + gated) * inner), (inner, size)), []
    up, down = (QuantizedLinearOp(*each, form != "silu", dtype, SCHEMES[name]) for each in shapes)
    for op in up, down:
        experts = [random_tensors(op) for _ in range(count)]
        stacks.append({kind: torch.stack([each[kind] for each in experts]) for kind in experts[0]})
    activation = ActivationOp(form, gated, dtype)
    reference = ExpertsOp(count, 3, ActivatedLinearOp(exact(up), activation), exact(down), 1)
    gate_up = ActivatedLinearOp(ops.bind(up), ops.bind(activation))
    kernel = ops.bind(ExpertsOp(count, 3, gate_up, ops.bind(down), 1))
    assert type(kernel).__name__ == "HopperFP4Experts"
    weights, popularity = kernel.prepare(*stacks), torch.linspace(3, -3, count, device=DEVICE)
    for tokens in 1, 2, 19, 50, 150, 3001:
        x, topk_weights = randn(tokens, size, dtype=dtype), randn(tokens, 3)
        ids = (randn(tokens, count) + popularity).topk(3).indices.int()
        ids[1::5, 1], topk_weights[1::5, 1] = -1, torch.nan
        expected = reference(x.float(), ids, topk_weights, reference.prepare(*stacks))
        assert_close(kernel(x, ids, topk_weights, weights), expected, 2 * LIMITS[dtype])
