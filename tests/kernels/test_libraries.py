"""The backends on flash-attn and xFormers. With no GPU, only their kernels are stood in for."""

import sys
from dataclasses import replace

import pytest
import torch.nn.functional as F

from support import flash_attn
from support.checkpoints import checkpoint, random_prompts
from support.engines import greedy, start
from support.gpu import HALVES, REAL, Interpreted, gpu_platform
from support.oracle import oracle
from vllm.api import PluginError, Retention
from vllm.plugins.kinds import PLATFORMS
from vllm.testing import AttentionSuite, attention, check_attention
from vllm_kernels_cuda.libraries import xformers

SMALL = replace(attention.PLAIN, head_dim=32, rotary_dim=16)


def attend_as_xformers_would(query, key, value, attn_bias, *, scale):
    """The library checks the arguments, and says what its mask means."""
    from xformers.ops import fmha

    inputs = fmha.Inputs(query, key, value, attn_bias, scale=scale)
    inputs.validate_inputs()
    for op in fmha.flash.FwOp, fmha.cutlass.FwOp:
        reasons = op.not_supported_reasons(inputs)
        assert all("device=cpu" in x or "wasn't built" in x for x in reasons), reasons
    mask = attn_bias.materialize((query.shape[1], key.shape[1]))
    heads = (each.float().flatten(2, 3).transpose(1, 2) for each in (query, key, value))
    out = F.scaled_dot_product_attention(*heads, mask, scale=scale)
    return out.transpose(1, 2).reshape(query.shape).to(query.dtype)


@pytest.fixture
def library(request, monkeypatch):
    name = getattr(request.cls, "backend", None) or request.param
    if REAL or name == "xformers":
        pytest.importorskip(name)
    if not REAL and name == "xformers":
        target = "xformers.ops.fmha.memory_efficient_attention_forward"
        monkeypatch.setattr(target, attend_as_xformers_would)
    elif not REAL:
        monkeypatch.setitem(sys.modules, name, flash_attn)
    return name


class TestFlashAttn(AttentionSuite):
    backend, dtypes = "flash_attn", HALVES
    if not REAL:  # The interpreter stores each token by itself.
        steps = (1, 21, 3), (1, 1, 1), (2, 1, 0)
        specs = {"plain": SMALL, "window": replace(SMALL, retention=Retention(9), block_size=8)}

    @pytest.fixture
    def platform(self, library):
        return gpu_platform()

    def test_an_encoder(self, platform):
        backend = self.make(platform, SMALL, True, dtype=HALVES[0], bidirectional=True)
        check_attention(backend, [[5, 1, 9]])


class TestXFormers(TestFlashAttn):
    backend = "xformers"

    def test_long_requests_get_calls_of_their_own(self, platform, monkeypatch):
        backend = self.make(platform, SMALL, True, dtype=HALVES[0])
        monkeypatch.setattr(xformers, "_COPY_BYTES", 8 * backend.block_bytes() // SMALL.block_size)
        check_attention(backend, [[9, 1, 2, 3], [2, 2, 1, 2]])


@pytest.fixture
def device(monkeypatch):
    if REAL:
        return "cuda"
    monkeypatch.setitem(PLATFORMS._claims, "interpreted", [])
    PLATFORMS.register("interpreted", Interpreted)
    return "interpreted"


@pytest.mark.parametrize(
    "library", ["flash_attn", pytest.param("xformers", marks=pytest.mark.slow)], indirect=True
)
def test_a_model_with_upstreams_spelling(library, device, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", library.upper())
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "max_cudagraph_capture_size": 32}
    with start(checkpoint(), device=device, dtype="float16", **limits) as llm:
        assert f"Attention: {library}" in llm.llm_engine.info.kernels
        assert "Captured 2 graphs" in caplog.text  # Of one token and of two, but no prompts.
        for output in llm.generate(random_prompts(2, 9), greedy(2, logprobs=1), use_tqdm=False):
            oracle(checkpoint()).check(output, 0.03)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "needs the extra 'flash-attn' of vllm-kernels-cuda"),
        ({"dtype": "float32"}, "16-bit types"),
        ({"block_size": 64}, "block_size to be a multiple of 256, not 64"),
        ({"device": "cpu"}, "needs a GPU"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "Leave kv_cache_dtype unset"),
    ],
)
def test_a_refusal_names_its_cause(device, monkeypatch, arguments, cause):
    monkeypatch.setitem(sys.modules, "flash_attn", None)
    with pytest.raises(PluginError, match=cause):
        start(**{"device": device, "dtype": "float16"} | arguments, attention_backend="FLASH_ATTN")
