"""AMD's platform, as far as it can be tried with no card. test_compile.py builds its kernels."""

from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("vllm_kernels_rocm")

from support.gpu import REAL, assert_rows_close
from support.rocm import rocm_platform
from vllm.api import NormOp, PluginError, QuantizedLinearOp, QuantScheme
from vllm.ops.base import OpBinder
from vllm.ops.hooks import KernelHooks
from vllm.plugins.choice import choose_platform
from vllm.plugins.hooks import load_hooks
from vllm.testing import attention, check_attention
from vllm_kernels_rocm.fnuz import FNUZ, FnuzAttention, FnuzLinear, halved
from vllm_kernels_rocm.platform import RocmPlatform
from vllm_kernels_rocm.tuning import tuning_for
from vllm_kernels_triton.quantized import tiling
from vllm_kernels_triton.quantized.layout import WeightFormat

interpreted = pytest.mark.skipif(REAL, reason="only the interpreter stands in for another card")
HALF = torch.float16


@pytest.mark.parametrize(
    ("cuda", "hip", "card", "chosen", "reason"),
    [
        ("13.0", None, "NVIDIA H100", "cuda", "built without ROCm"),
        ("13.0", None, None, "cpu", "built without ROCm"),
        (None, "7.1", None, "cpu", "no AMD GPU"),
        (None, "7.1", "gfx1100", "cpu", "one of gfx90a, gfx942, gfx950, and the GPU is gfx1100"),
        (None, "7.1", "gfx90a:sramecc+:xnack-", "rocm", None),
        (None, "7.1", "gfx942:sramecc+:xnack-", "rocm", None),
    ],
)
def test_which_platform_a_machine_gets(monkeypatch, cuda, hip, card, chosen, reason):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: card is not None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))  # gfx90a's is too.
    properties = SimpleNamespace(gcnArchName=card, name="A card", total_memory=2**36)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: properties)
    assert choose_platform() == chosen
    if reason:
        with pytest.raises(PluginError, match=reason):
            choose_platform("rocm")
    else:
        assert RocmPlatform.describe()["ROCm"] == f"7.1, {card[:6]}"


def test_every_e4m3_value_is_halved_exactly():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)
    numbers = ~values.float().isnan()
    assert torch.equal(2 * halved(values).float()[numbers], values.float()[numbers])


@pytest.mark.parametrize("shared_bytes", [tuning_for("gfx942", 1).shared_bytes, 90 * 1024])
def test_each_quantized_matmul_has_a_tiling_in_little_shared_memory(shared_bytes):
    schemes = [QuantScheme(bits=bits) for bits in range(2, 9)]
    schemes += [
        QuantScheme(element="fp8"),
        *(QuantScheme(element="codes", books=x) for x in (1, 8)),
    ]
    for scheme, size in product(schemes, tiling.SIZES):
        fmt = WeightFormat.from_scheme(scheme, tuning_for("gfx942", 304))
        stages = tiling.choose(fmt, 4096, 4096, size, 304, shared_bytes).stages
        assert stages == 1 if scheme.books > 1 else stages >= 2


def binder(name):
    platform = rocm_platform(name)()
    return OpBinder(
        platform, (x for xs in load_hooks(KernelHooks).vllm_kernels(platform=platform) for x in xs)
    )


@interpreted
@pytest.mark.parametrize(("name", "group"), [("gfx942", 0), ("gfx942", 128), ("gfx90a", 0)])
def test_fp8_matmuls(name, group):
    scheme, ops = QuantScheme(element="fp8", activations="fp8", group=group), binder(name)
    op = QuantizedLinearOp(256, 72, False, HALF, scheme)
    kernel, norm = ops.bind(op), ops.bind(NormOp(256, 1e-5, False, HALF))
    assert isinstance(kernel, FnuzLinear) == (name == "gfx942")
    kernel.warm_up = lambda *arguments: None
    weight = torch.randn(72, 256) / 16
    weight[:, ::9] = -0.0
    tensors = scheme.quantize(weight)
    weights = kernel.prepare(tensors)
    rounding = replace(op, dtype=torch.float32)
    exact = replace(rounding, scheme=replace(scheme, activations=None))
    x, _ = norm(torch.randn(5, 256).to(HALF), None, torch.ones(256, dtype=HALF))
    assert_rows_close(kernel(x[:1].clone(), weights), exact(x[:1].float(), tensors))
    if name == "gfx90a":  # It has no 8-bit floats, so it quantizes no activations.
        return assert_rows_close(kernel(x, weights), exact(x.float(), tensors))
    assert weights.packed.weight.dtype == FNUZ
    expected = rounding(x.float(), tensors)
    assert_rows_close(kernel(x.clone(), weights), expected, 0.005)
    assert_rows_close(kernel(x, weights), expected, 0.02)  # As the norm quantized it.


@interpreted
def test_an_fp8_cache_rounds_and_saturates_as_elsewhere():
    spec = replace(attention.PLAIN, dtype=HALF, rotary_dim=0, cache_dtype=torch.float8_e4m3fn)
    platform = rocm_platform("gfx942")()
    assert FnuzAttention.refusal(spec, platform) is None
    assert FnuzAttention.refusal(spec, rocm_platform("gfx950")())
    assert rocm_platform("gfx90a")().lacks(spec.cache_dtype)
    assert FnuzAttention(spec, platform).allocate(1).dtype == FNUZ
    check_attention(FnuzAttention(spec, platform), [[1, 70], [1, 1]])
