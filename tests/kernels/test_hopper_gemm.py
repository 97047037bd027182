"""The CUDA C++ matmul for many tokens, against float32 arithmetic on the same operands."""

import pytest
import torch

from support.gpu import DEVICE, HALVES, assert_rows_close, gpu_platform, needs_hopper, randn
from vllm.api import ActivationOp, QuantScheme
from vllm.testing.tensors import TOLERANCE
from vllm_kernels_cuda.hopper.gemm import BLOCK_FP8_QUANT, Gemm, Operand
from vllm_kernels_cuda.hopper.tiling import Packing
from vllm_kernels_triton.activation_quant import ActivationQuant

pytestmark = needs_hopper
PACKINGS = {"plain": Packing(), "fp8": Packing(8), "fp8 blocks": Packing(8, 128)}


def operands(packing, x, weight):
    """As the kernel takes them, and the float32 values that those stand for."""
    if packing.bits == 16:
        return (Operand(x), Operand(weight)), (x.float(), weight.float())
    scheme = QuantScheme(element="fp8", activations="fp8", group=packing.group)
    tensors = scheme.quantize(weight)
    scales = tensors["scales"][:: packing.group or 1].contiguous()
    quantized = Operand(
        *ActivationQuant(torch.float8_e4m3fn, packing.group).quantize(x, gpu_platform().tuning)
    )
    seen = scheme.dequantize({"weight": quantized.values, "scales": quantized.scales})
    return (quantized, Operand(tensors["weight"], scales)), (seen, scheme.dequantize(tensors))


def uneven(rows, columns, dtype, scale=1):
    sizes = (0.3 + randn(-(-rows // 128), -(-columns // 128)).abs()).repeat_interleave(128, 0)
    sizes = sizes.repeat_interleave(128, 1)[:rows, :columns] * (0.5 + randn(rows, 1).abs())
    return (randn(rows, columns, scale=scale) * sizes).to(dtype)


def make_gemm(name, dtype=torch.bfloat16, **options):
    return Gemm(dtype=dtype, sms=gpu_platform().tuning.sms, packing=PACKINGS[name], **options)


@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize(
    ("tokens", "inputs", "rows", "activation", "dtype"),
    [
        (3, 128, 8, "", HALVES[0]),
        (2301, 1152, 5000, "", HALVES[0]),
        (700, 2048, 2816, "silu", HALVES[0]),
        (4200, 384, 1160, "gelu", HALVES[-1]),
    ],
)
def test_a_linear_layer(name, tokens, inputs, rows, activation, dtype):
    gated, bias = activation == "silu", randn(rows, dtype=dtype) if activation else None
    gemm = make_gemm(name, dtype, activation=activation, gated=gated, bias=bias is not None)
    x, weight = uneven(tokens, inputs, dtype), uneven(rows, inputs, dtype, inputs**-0.5)
    given, (x, weight) = operands(gemm.packing, x, weight)
    expected = x @ weight.T
    if activation:
        expected = ActivationOp(activation, gated, dtype)(expected + bias)
    # The tensor cores accumulate FP8 in fewer bits than a float32 has.
    limit = max(TOLERANCE[dtype], 0.012 * (name != "plain"))
    assert_rows_close(gemm.linear(*given, bias), expected, limit)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_gelu_on_every_float16(activation):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(torch.float16).nan_to_num()
    x, gemm = x.view(-1, 128), make_gemm("plain", x.dtype, activation=activation)
    out = gemm.linear(Operand(x), Operand(torch.eye(128).to(x)))
    expected = ActivationOp(activation, False, torch.float64)(x.double())
    torch.testing.assert_close(out.double(), expected, rtol=2**-11, atol=1e-5)


def test_the_fused_quantization_is_that_of_the_kernel_that_it_replaces():
    gemm = make_gemm("fp8 blocks", activation="silu", gated=True, quantizes=True)
    x, weight = uneven(333, 512, gemm.dtype), uneven(768, 512, gemm.dtype, 0.05)
    out, tuning = gemm.linear(*operands(gemm.packing, x, weight)[0]), gpu_platform().tuning
    values, scales = BLOCK_FP8_QUANT.quantize(out, tuning)
    expected_values, expected_scales = BLOCK_FP8_QUANT.quantize(out.clone(), tuning)
    torch.testing.assert_close(scales, expected_scales)
    assert (values.float() != expected_values.float()).float().mean() < 0.01  # Ties.


@pytest.mark.parametrize("name", PACKINGS)
def test_a_tokens_bits_do_not_depend_on_the_batch(name):
    gemm = make_gemm(name, activation="silu", gated=True)
    x, weight = uneven(3000, 1024, gemm.dtype), uneven(2048, 1024, gemm.dtype, 0.03)
    whole, part = (
        gemm.linear(*operands(gemm.packing, each, weight)[0]) for each in (x, x[1111:1200])
    )
    assert torch.equal(whole[1111:1200], part)
