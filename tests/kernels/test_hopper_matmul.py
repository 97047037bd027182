"""The CUDA C++ matmul against the reference ops, run in float32."""

import random
from dataclasses import replace

import pytest
import torch

from support.gpu import (
    HALVES,
    assert_rows_close,
    gpu_platform,
    kernel_for,
    needs_hopper,
    randn,
)
from vllm.api import ActivationOp, LinearOp, QuantizedLinearOp, QuantScheme
from vllm.testing.tensors import TOLERANCE
from vllm_kernels_cuda.hopper.matmul import MatmulSpec
from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear
from vllm_kernels_cuda.hopper.tiling import Shape, candidates


@needs_hopper
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("shape", "activation", "tokens"),
    [
        (Shape(1000, 328, False), "", 3),
        (Shape(2048, 1048, True), "silu", 77),
        (Shape(64, 20000, False), "gelu", 192),
        (Shape(4104, 512, False), "relu", 250),
        (Shape(520, 8, True), "gelu_tanh", 16),
    ],
)
def test_sampled_tilings(dtype, shape, activation, tokens):
    matmuls = gpu_platform().matmuls
    weight, bias = (
        randn(shape.rows, shape.inputs, dtype=dtype, scale=0.03),
        randn(shape.rows, dtype=dtype),
    )
    options = list(candidates(shape, tokens, matmuls.sms))
    for number, tiling in enumerate(random.Random(str(dtype)).choices(options, k=8)):
        x, added = randn(tokens, shape.inputs, dtype=dtype), bias if number % 2 else None
        linear = LinearOp(shape.inputs, shape.rows, added is not None, dtype)
        expected = linear(x.float(), (weight.float(), bias.float() if linear.bias else None))
        if activation:
            expected = ActivationOp(activation, shape.gated, dtype)(expected)
        out = matmuls.multiply(MatmulSpec(shape, activation, dtype), tiling, x, weight, added)
        assert_rows_close(out, expected)


_FP8 = QuantScheme(element="fp8", activations="fp8")
QUANTIZED = {  # The scheme, the inputs, the rows, the activation and the tokens.
    "fp8-few": (_FP8, 1008, 328, "", 3),
    "fp8-gated": (_FP8, 2048, 1056, "silu", 250),
    "blocks-few": (replace(_FP8, group=128), 4736, 328, "", 3),
    "blocks-gated": (replace(_FP8, group=128), 2048, 1024, "silu", 250),
    "blocks-many": (replace(_FP8, group=128), 896, 576, "gelu", 501),
    "int4-few": (QuantScheme(bits=4, group=128), 4096, 328, "", 3),
    "int4-gated": (QuantScheme(bits=4, group=128), 1152, 1056, "silu", 250),
    "int4-offsets": (QuantScheme(bits=4, group=32, offsets=True), 992, 512, "gelu", 77),
    "int4-pairs": (QuantScheme(bits=4, group=64), 1344, 264, "", 700),
    "int4-wide": (QuantScheme(bits=4, group=256, offsets=True), 2816, 64, "silu", 16),
}


@needs_hopper
@pytest.mark.parametrize("name", QUANTIZED)
def test_sampled_tilings_of_quantized_weights(name):
    scheme, inputs, rows, activation, tokens = QUANTIZED[name]
    dtype = HALVES[tokens % 2]
    op = QuantizedLinearOp(inputs, rows, tokens < 100, dtype, scheme)
    kernel = kernel_for(op, HopperQuantizedLinear)
    activate = ActivationOp(activation, activation == "silu", dtype) if activation else None
    tensors = scheme.quantize(randn(rows, inputs, scale=0.02) * (0.5 + randn(rows, 1).abs()))
    tensors["bias"] = randn(rows, dtype=dtype) * op.bias
    weights = kernel.pack({kind: each[None] for kind, each in tensors.items()})
    matmul = kernel.matmul(activate)
    options = list(candidates(matmul.shape, tokens, gpu_platform().matmuls.sms))
    tilings = random.Random(name).choices(options, k=6)
    for tiling in tilings:
        matmul.kernel(tiling)  # They compile side by side.
    for tiling in tilings:
        x = randn(tokens, inputs, dtype=dtype) * (0.5 + randn(tokens, 1, dtype=dtype).abs())
        values, scales = kernel.inputs(x)
        seen = (
            values.float()
            if scales is None
            else scheme.dequantize({"weight": values, "scales": scales})
        )
        expected = torch.addmm(tensors["bias"].float(), seen, scheme.dequantize(tensors).T)
        out = kernel.tiled(x, weights, activate, tiling)
        # The tensor cores accumulate FP8 in fewer bits than a float32 has.
        limit = max(TOLERANCE[dtype], 0.012 if scheme.activations else 0)
        assert_rows_close(out, activate(expected) if activate else expected, limit)
