"""Paged attention against the reference backend, run in float32."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.bidirectional import check_bidirectional
from support.gpu import (
    DEVICE,
    DTYPES,
    HALVES,
    HOPPER,
    REAL,
    assert_rows_close,
    costly,
    gpu_platform,
    needs_gpu,
    needs_hopper,
    randn,
)
from vllm.api import AttentionBackend, MLASpec, Retention, StepShape
from vllm.testing import AttentionRun as Run
from vllm.testing import AttentionSuite, attention, check_attention
from vllm_kernels_cuda.hopper import mla
from vllm_kernels_cuda.hopper.attention import HopperAttention, share_pages
from vllm_kernels_cuda.hopper.mla import HopperMLA
from vllm_kernels_triton.attention import TritonAttention
from vllm_kernels_triton.attention.mla import TritonMLA

_BASE, SPECS, STEPS = attention.PLAIN, attention.SPECS, attention.STEPS
if REAL:
    _rng = random.Random(0)
    STEPS = [[*step, *[0] * 40] for step in STEPS]
    STEPS += [[3000, *(_rng.randrange(1, 200) for _ in range(43))], [1] * 44, [1, *[0] * 43]]
else:  # The interpreter is slow. These still cross a block, a tile and the window.
    STEPS = (1, 20, 135), (1, 1, 1), (70, 0, 2), (0, 0, 1)


def random_weights(spec, rope):
    return attention.random_weights(spec, rope, DEVICE)


def check(spec, padded, offset=0, backend=TritonAttention, limit=None):
    check_attention(backend(spec, gpu_platform()), STEPS, padded, offset, limit)


class TestTriton(AttentionSuite):
    backend, dtypes, steps = "triton", DTYPES if REAL else [torch.float32], STEPS

    def pytest_generate_tests(self, metafunc):
        if "name" in metafunc.fixturenames:
            names = [pytest.param(x, marks=costly * (x != "plain")) for x in self.specs]
            metafunc.parametrize("name", names)
            metafunc.parametrize("dtype", self.dtypes, ids=str)

    @pytest.fixture
    def platform(self):
        return gpu_platform()


@pytest.mark.parametrize("dtype", HALVES)
def test_steps_padded_for_a_cuda_graph(dtype):
    check(replace(SPECS["normed"], dtype=dtype), padded=True)


@needs_gpu
def test_a_cache_past_32_bit_offsets():
    spec = replace(_BASE, dtype=torch.bfloat16)
    check(spec, padded=False, offset=2**32 // (2 * 2 * 64 * 128))


_LATENT = MLASpec(**vars(_BASE), latent_dim=512, value_dim=128)
_LATENT = replace(
    _LATENT, num_kv_heads=1, head_dim=192, rotary_dim=64, scale=0.08, qk_norm_eps=1e-6
)
LATENT_SPECS = {
    "few heads": replace(_LATENT, num_heads=3, latent_dim=32, rotary_dim=16, block_size=8),
    "real": replace(_LATENT, num_heads=16 if REAL else 2, rotary_interleaved=True, dtype=HALVES[0]),
}


@pytest.mark.parametrize("name", LATENT_SPECS)
def test_mla_steps_match_the_reference(name, monkeypatch):
    if not REAL:
        monkeypatch.setitem(globals(), "STEPS", [[1, 30, 140], [1, 1, 1], [9, 0, 1]])
    check(LATENT_SPECS[name], padded=name == "real", backend=TritonMLA)


def test_mla_heads_that_fill_several_programs(monkeypatch):
    if not REAL:
        monkeypatch.setitem(globals(), "STEPS", [[1, 5], [1, 1]])
    spec = replace(LATENT_SPECS["real"], num_heads=40)
    check(spec, padded=False, backend=TritonMLA)


@pytest.mark.parametrize("backend", [TritonMLA, pytest.param(HopperMLA, marks=needs_hopper)])
def test_latents_in_an_fp8_cache(backend, monkeypatch):
    if not REAL:
        monkeypatch.setitem(globals(), "STEPS", [[1, 5], [1, 1]])
    spec = replace(LATENT_SPECS["real"], cache_dtype=torch.float8_e4m3fn)
    check(spec, padded=False, backend=backend, limit=0.08)  # Lines are rounded to 16 bits first.


@needs_hopper
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("workspace", [160 * 2**20, 5 * 2**20, 2**20])
def test_prompts_on_expanded_latents(padded, workspace, monkeypatch):
    """With less room, requests take turns, then heads do, and then the longest isn't expanded."""
    monkeypatch.setattr(mla, "_WORKSPACE", workspace)
    spec = replace(LATENT_SPECS["real"], num_heads=5, block_size=16 if padded else 64)
    check(replace(spec, dtype=HALVES[padded]), padded, backend=HopperMLA)


HOPPER_SPECS = {
    "plain": _BASE,
    "normed": replace(SPECS["normed"], num_heads=14),
    "small": replace(_BASE, num_heads=2, head_dim=64, rotary_dim=0),
    "many heads": replace(_BASE, num_heads=20, num_kv_heads=20, head_dim=64, rotary_dim=0),
    "crowded": replace(SPECS["normed"], num_heads=20, num_kv_heads=1, head_dim=64, rotary_dim=64),
    "sinks": SPECS["sinks"],
    "sinks with no window": replace(SPECS["sinks"], retention=Retention(), num_heads=12),
    "chunked": SPECS["chunked"],
    "chunks of whole pages": replace(SPECS["chunked"], retention=Retention(128)),
    "wide": replace(SPECS["wide"], num_heads=12, num_kv_heads=2, rotary_dim=64, qk_norm_eps=1e-6),
    "wide window": replace(
        SPECS["wide"], num_heads=2, retention=Retention(1000), qk_norm_eps=1e-6, value_norm=True
    ),
    "partial RoPE": replace(_BASE, rotary_dim=96),
}


@needs_hopper
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", HOPPER_SPECS)
def test_hopper_steps_match_the_reference(name, dtype):
    spec = replace(HOPPER_SPECS[name], dtype=dtype)
    check(spec, padded=dtype == torch.float16, backend=HopperAttention)


@needs_hopper
def test_hopper_on_a_cache_past_32_bit_offsets():
    spec = replace(_BASE, dtype=torch.bfloat16)
    check(spec, padded=False, offset=2**32 // (2 * 2 * 64 * 128), backend=HopperAttention)


_UNTURNED = replace(_BASE, rotary_dim=0, num_heads=8, cache_dtype=torch.float8_e4m3fn)
FP8_SPECS = {
    "e4m3": _UNTURNED,
    "e5m2": replace(
        _UNTURNED, cache_dtype=torch.float8_e5m2, head_dim=64, num_heads=12, num_kv_heads=1
    ),
    "turned": replace(_UNTURNED, rotary_dim=128, qk_norm_eps=1e-6),
}
if REAL:
    FP8_SPECS["sinks"] = replace(_UNTURNED, retention=Retention(100), sinks=True)


@pytest.mark.parametrize(
    "backend", [TritonAttention, pytest.param(HopperAttention, marks=needs_hopper)]
)
@pytest.mark.parametrize("name", FP8_SPECS)
def test_an_fp8_cache(name, backend, monkeypatch):
    if not REAL:
        monkeypatch.setitem(globals(), "STEPS", [[1, 5], [1, 1]])
    spec = replace(FP8_SPECS[name], dtype=HALVES[-(name == "e5m2")])
    # A rotated key is rounded to 16 bits first, so some of its features then round the other way.
    check(spec, REAL and name == "turned", backend=backend, limit=0.08 if spec.rotary_dim else None)


def test_hopper_blocks_share_all_pages_evenly():
    rng = np.random.default_rng(0)
    for _ in range(300):
        pages, heads = (
            rng.integers(1, rng.choice([2, 9, 500]), rng.integers(40)),
            rng.choice([1, 8]),
        )
        cuts, requests = share_pages(pages, heads, 24, waves=3).T
        sizes, owners = np.diff(cuts), np.arange(len(pages)).repeat(pages * heads)
        busy = np.count_nonzero(sizes)
        assert (cuts[0], cuts[-1]) == (0, len(owners))
        assert (sizes[:busy] > 0).all()
        assert sizes.max() <= max(len(owners) / 24, 8) + 5
        assert (requests[:busy] == owners[cuts[:busy]]).all()


@pytest.mark.parametrize(
    ("padded", "options"),
    [
        (True, {}),
        pytest.param(False, {}, marks=costly),
        pytest.param(True, {"radius": 70}, marks=costly),
        pytest.param(False, {"bias_reach": 40}, marks=costly),
    ],
)
def test_bidirectional_attention(padded, options):
    spec = replace(_BASE, head_dim=32, rotary_dim=0, dtype=HALVES[0], bidirectional=True, **options)
    check_bidirectional(TritonAttention(spec, gpu_platform()), padded)
    check_bidirectional(AttentionBackend(spec, gpu_platform()), padded)


@pytest.mark.parametrize(
    ("backend", "name"),
    [(TritonAttention, "plain"), *[(HopperAttention, name) for name in HOPPER_SPECS] * HOPPER],
)
def test_a_step_that_verifies_draft_tokens(backend, name):
    spec = replace(HOPPER_SPECS[name], dtype=HALVES[0])
    # Some requests' tokens lie on both sides of a page's end, and the longest are split.
    requests = [(2, 5), (62, 5), (130, 1), *[(511, 2), (1279, 14), (64, 3)] * REAL]
    starts, counts = np.array(requests, np.int32).T
    rows = np.arange(len(requests), dtype=np.int32)
    table = 1 + np.arange(21 * len(rows), dtype=np.int32).reshape(-1, 21)
    ours = Run(backend(spec, gpu_platform()), table)
    reference = Run(AttentionBackend(replace(spec, dtype=torch.float32), gpu_platform()), table)
    angles = randn(21 * 64, spec.rotary_dim // 2, scale=3)
    rope = torch.cat([angles.cos(), angles.sin()], 1) if spec.rotary_dim else None
    weights, width = random_weights(spec, rope)
    exact = weights._make(each if each is None else each.float() for each in weights)
    steps = (
        (0 * starts, starts, StepShape(int(starts.sum()), False)),
        (starts, counts, StepShape(32 if REAL else 16, False, True)),
    )
    for step in steps:
        qkv = randn(step[2].tokens, width, dtype=spec.dtype)
        expected = reference.step(qkv.float(), exact, rows, *step)
        assert_rows_close(ours.step(qkv, weights, rows, *step), expected)
