"""The canonical packing, and rounding to it."""

import numpy as np
import pytest
import torch

from vllm.api import QuantizedLinearOp, QuantScheme, pack_bits, unpack_bits
from vllm.ops.scheme import common_scheme


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("bits", range(1, 9))
def test_values_are_packed_as_a_stream_of_bits(bits):
    values = np.random.default_rng(bits).integers(2**bits, size=(3, 5, 40), dtype=np.uint8)
    stream = np.unpackbits(values[..., None], axis=-1, count=bits, bitorder="little")
    expected = np.packbits(stream.reshape(3, 5, -1), axis=-1, bitorder="little")
    packed = pack_bits(torch.from_numpy(values), bits)
    assert np.array_equal(packed, expected)
    assert np.array_equal(unpack_bits(packed, bits), values)


@pytest.mark.parametrize("offsets", [False, True])
@pytest.mark.parametrize("group", [0, 32])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_rounding_errs_by_half_a_step(bits, group, offsets):
    scheme, weight = QuantScheme(bits=bits, group=group, offsets=offsets), randn(6, 96)
    weight[1], weight[2] = 0, weight[2].abs()
    tensors = scheme.quantize(weight)
    assert scheme.tensors(96, 6, torch.float32) == {
        kind: (each.shape, each.dtype) for kind, each in tensors.items()
    }
    error = (scheme.dequantize(tensors) - weight).abs().view(6, -1, group or 96).amax(2)
    assert (error <= 0.5 * tensors["scales"].abs() + 3e-3).all()
    assert tensors["scales"].abs().max() <= 2 * weight.abs().max() / (2**bits - 1) + 1e-3


LOOKUP = QuantScheme(element="lookup", bits=4, group=32, levels=(-128, *range(-70, 70, 10), 127))


def test_a_lookup_rounds_to_the_nearest_level():
    weight = randn(6, 32)
    tensors = LOOKUP.quantize(weight)
    choices = tensors["scales"][..., None] * torch.tensor(LOOKUP.levels).float()
    error = (LOOKUP.dequantize(tensors) - weight).abs()
    torch.testing.assert_close(error, (choices - weight[..., None]).abs().amin(2))


@pytest.mark.parametrize("other", [QuantScheme(bits=6, group=16), LOOKUP])
def test_a_common_scheme_loses_nothing(other):
    schemes = [QuantScheme(bits=4, group=32, offsets=True), other]
    common = common_scheme(schemes)
    for scheme in schemes:
        tensors = scheme.quantize(randn(4, 64))
        widened = scheme.widen(tensors, common, 64)
        assert torch.equal(common.dequantize(widened), scheme.dequantize(tensors))
    assert common_scheme([schemes[0], QuantScheme(element="fp8")]) is None


def test_the_reference_follows_the_order_and_reads_rows():
    scheme, weight, x = QuantScheme(group=32, reordered=True), randn(8, 64), randn(3, 64)
    order = torch.randperm(64).int()
    tensors = scheme.quantize(weight[:, order]) | {"order": order, "bias": randn(8)}
    op = QuantizedLinearOp(64, 8, True, torch.float32, scheme)
    weights = op.prepare(tensors)
    torch.testing.assert_close(op(x, weights), x @ weight.T + randn(8), atol=0.2, rtol=0)
    rows = op.row_reader(weights)(torch.tensor([5, 0], dtype=torch.int32))
    torch.testing.assert_close(rows, weight[[5, 0]], atol=0.02, rtol=0)


E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize(
    "scales",
    [
        torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
        2.0 ** torch.arange(-32, 1),
        2.0 ** torch.arange(90, 120),
        torch.zeros(2),
    ],
    ids=["e4m3", "small powers", "large powers", "zeros"],
)
def test_fp4_holds_each_value_at_each_scale(scales):
    scheme = QuantScheme(element="fp4", bits=4, group=16)
    weight = pack_bits(torch.arange(16, dtype=torch.uint8).repeat(1, len(scales)), 4)
    found = scheme.dequantize({"weight": weight, **scheme.scale_tensors(scales[None])})
    assert torch.equal(found.view(-1, 16), scales[:, None] * E2M1)


def test_fp4_rounds_to_the_nearest_value():
    scheme, weight = QuantScheme(element="fp4", bits=4, group=32), randn(6, 96)
    weight[1], weight[:, ::32] = 0, 6
    weight[2, 1:8] = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    tensors = scheme.quantize(weight)
    forms = {kind: (each.shape, each.dtype) for kind, each in tensors.items()}
    assert scheme.tensors(96, 6, torch.float32) == forms
    found = scheme.dequantize(tensors)
    assert torch.equal((found - weight).abs(), (weight[..., None] - E2M1).abs().amin(2))
    assert found[2, 1:8].tolist() == [0, 1, 1, 2, 2, 4, 4]
