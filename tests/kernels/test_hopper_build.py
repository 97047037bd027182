"""The CUDA C++ kernels build with no GPU, and their tiling table survives bad files."""

import json

import pytest
import torch

from vllm.api import AttentionSpec, MLASpec, Retention, Routing
from vllm_kernels_cuda.hopper import chain
from vllm_kernels_cuda.hopper.attention import HopperAttention, InvariantAttention
from vllm_kernels_cuda.hopper.encoder import HopperCrossAttention, HopperEncoderAttention
from vllm_kernels_cuda.hopper.gemm import Gemm
from vllm_kernels_cuda.hopper.kernel import SHARED_BYTES, kernel
from vllm_kernels_cuda.hopper.matmul import MatmulSpec
from vllm_kernels_cuda.hopper.mla import HopperMLA
from vllm_kernels_cuda.hopper.table import TilingTable
from vllm_kernels_cuda.hopper.tiling import SIZES, Packing, Shape, Tiling, candidates
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_cuda.tuning import tuning_for
from vllm_kernels_triton.linear import TritonLinear

SHAPE = Shape(3584, 4608, False)
_PACKINGS = Packing(8), Packing(8, 128), Packing(4, 32, True)
_FP4 = {"TOKENS": 32, "GROUP": 16, "ACTIVATION": "silu", "GATED": 1}
FP8, BLOCKS, INT4 = (SHAPE._replace(packing=each) for each in _PACKINGS)


@pytest.fixture(autouse=True)
def _empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))


@pytest.fixture
def platform():
    platform = CudaPlatform.__new__(CudaPlatform)
    platform.device, platform.tuning = torch.device("cpu"), tuning_for((9, 0), 132)
    return platform


def assert_built(*kernels):
    assert {each.binary.result()[:4] for each in kernels} == {b"\x7fELF"}


_WINDOWED = {"retention": Retention(128), "sinks": True, "value_norm": True, "rotary_dim": 64}
_WINDOWED |= {"rope_rows": True}


@pytest.mark.parametrize(
    ("backend", "options"),
    [
        (HopperAttention, _WINDOWED | {"head_dim": 256}),
        (HopperAttention, _WINDOWED | {"cache_dtype": torch.float8_e4m3fn}),
        pytest.param(InvariantAttention, _WINDOWED, marks=pytest.mark.thorough),
    ],
    ids=["wide", "fp8", "invariant"],
)
def test_attention_builds(backend, options, platform):
    sizes = {"num_heads": 28, "num_kv_heads": 4, "head_dim": 128, "rotary_dim": 128}
    rest = {"scale": 0.1, "qk_norm_eps": 1e-6, "block_size": 64, "max_num_seqs": 4}
    spec = AttentionSpec(**sizes | rest | options, dtype=torch.bfloat16)
    attention = backend(spec, platform)
    assert_built(
        attention._prefill_kernel, attention._verify_kernel, *attention._decode_kernels.values()
    )


def test_attention_on_expanded_latents_builds(platform):
    sizes = {"num_heads": 16, "num_kv_heads": 1, "head_dim": 192, "rotary_dim": 64}
    rest = {"scale": 0.1, "qk_norm_eps": 1e-6, "block_size": 64, "max_num_seqs": 4}
    rest |= {"latent_dim": 512, "value_dim": 128}
    spec = MLASpec(**sizes, **rest, retention=Retention(), dtype=torch.bfloat16)
    attention = HopperMLA(spec, platform)
    assert_built(attention._prefill_kernel, attention._gemm.kernel())


def test_the_other_kernels_build():
    gated = {"dtype": torch.bfloat16, "sms": 132, "activation": "silu", "gated": True}
    assert_built(
        Gemm(**gated, packing=BLOCKS.packing, gathers=True, quantizes=True).kernel(),
        Gemm(**gated, packing=FP8.packing, bias=True).kernel(),
        kernel("cutoff", torch.float16, (), VOCAB=32000),
        chain.chain_kernel(torch.bfloat16, Routing(experts=40, top_k=6), fp4=True),
        kernel("experts_fp4", torch.bfloat16, (32,), **_FP4, SHARED_BYTES=SHARED_BYTES),
    )


def test_the_encoders_kernels_build(platform):
    linear = TritonLinear(1280, 2560, True, torch.float16)
    ops = HopperCrossAttention(linear, 20, 1500), HopperEncoderAttention(20, 64, 0.1, linear.dtype)
    for op in ops:
        op.setup(platform)
    assert_built(*(op._kernel for op in ops))


def test_matmuls_build():
    matmuls = {
        MatmulSpec(Shape(64, 64, True), "silu", torch.bfloat16): Tiling(256, 192, 2, 4, 3),
        MatmulSpec(SHAPE, "", torch.float16): Tiling(64, 16, 1, 1, 3),
        MatmulSpec(FP8, "", torch.bfloat16): Tiling(128, 32, 1, 2, 3),
        MatmulSpec(BLOCKS, "", torch.bfloat16): Tiling(128, 144, 2, 2, 3),
        MatmulSpec(INT4, "gelu", torch.float16): Tiling(128, 32, 2, 1, 3),
    }
    assert_built(*(matmul.kernel(tiling) for matmul, tiling in matmuls.items()))


@pytest.mark.parametrize(
    "shape", [SHAPE, FP8, BLOCKS, INT4, Shape(8, 8, True), Shape(29568, 152064, False)]
)
def test_every_candidate_fits_the_card(shape):
    for size in shape.packing.sizes:
        options = list(candidates(shape, size, 114))
        assert max(tiling.shared_bytes(shape.packing) for tiling in options) <= SHARED_BYTES


def test_the_saved_format_stays_readable():
    table = TilingTable("Some Card", 132)
    table.path.parent.mkdir()
    keys = {
        "3584 to 4608": SHAPE,
        "3584 to 4608 gated": SHAPE._replace(gated=True),
        "3584 to 4608, 8 bits": FP8,
        "3584 to 4608, 8 bits by block": BLOCKS,
        "3584 to 4608, 4 bits": INT4,
    }
    rows = {key: {"16": [256, 16, 2, 1, 3], "32": None} for key in keys}
    rows["3584 to 4608, 4 bits"]["16"][-1] = 5
    table.path.write_text(json.dumps(rows))
    for key, shape in keys.items():
        tilings = TilingTable("Some Card", 132).tilings(shape)
        stages = rows[key]["16"][-1]
        assert tilings[16] == Tiling(rows=256, tokens=16, splits=2, cluster=1, stages=stages)
        assert tilings[32] is None


def test_saved_tilings_come_back():
    tilings = {size: next(candidates(SHAPE, size, 132)) for size in SIZES} | {32: None}
    TilingTable("Some Card", 132).save(SHAPE, tilings)
    assert TilingTable("Some Card", 132).tilings(SHAPE) == tilings


@pytest.mark.parametrize(
    "text",
    ["", "[1]", '{"3584 to 4608": {"16": [1]}}', '{"3584 to 4608": {"16": [64, 16, 99, 1, 0]}}'],
)
def test_a_bad_file_gives_way_to_estimates(text):
    table = TilingTable("Some Card", 132)
    table.path.parent.mkdir()
    table.path.write_text(text)
    assert TilingTable("Some Card", 132).tilings(SHAPE) == table.tilings(SHAPE)
