"""The kernels build for cards that may not be here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import vllm_kernels_triton

# Bytes of shared memory that one program may have.
LIMITS = {f"cuda:{sm}": 1024 * (227 if sm in (90, 100) else 99) for sm in (86, 89, 90, 100, 120)}
AMD = {"hip:gfx90a": 64 * 1024, "hip:gfx942": 64 * 1024, "hip:gfx950": 160 * 1024}


def build(*words):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "support.compile_kernels", *words]
    return list(map(json.loads, subprocess.check_output(command, env=env).splitlines()))


def every_kernel():
    """The package's Triton functions that something launches."""
    source = "".join(x.read_text() for x in Path(vllm_kernels_triton.__path__[0]).rglob("*.py"))
    functions = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in functions if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(["cuda:86"], id="cuda:86", marks=pytest.mark.thorough),
        *(
            pytest.param(["--once", x], id=f"one shape each, {x}", marks=pytest.mark.thorough)
            for x in ("cuda:89", "cuda:100", "cuda:120")
        ),
        *(pytest.param([x], id=x, marks=pytest.mark.slow) for x in list(LIMITS)[1:]),
    ],
)
def test_builds_and_fits_in_shared_memory(words):
    built = build(*words)
    names = {kernel["name"] for kernel in built}
    assert {"decode", "prefill", "_cutoff"} <= names
    assert names == every_kernel() or words[-1] in ("cuda:86", "cuda:90")
    assert max(kernel["shared"] for kernel in built) <= LIMITS[words[-1]]


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(
            ["--once", "hip:gfx90a", "hip:gfx942"], id="one shape each", marks=pytest.mark.thorough
        ),
        *(pytest.param([target], id=target, marks=pytest.mark.slow) for target in AMD),
    ],
)
def test_every_kernel_builds_for_amd(words):
    pytest.importorskip("vllm_kernels_rocm")
    everything = build(*words)
    for target in AMD.keys() & words:
        built = [kernel for kernel in everything if kernel["target"] == target]
        assert {kernel["name"] for kernel in built} == every_kernel()
        for kernel in built:
            assert kernel["wavefront_size"] == 64 and kernel["threads"] <= 1024, kernel
            assert kernel["shared"] <= AMD[target] and not kernel["vgpr_spill_count"], kernel
            # A quantized matmul on one token reads its integers as denormal floats.
            assert kernel["amdhsa_float_denorm_mode_32"] == 3, kernel
        mfma = {each for kernel in built for each in kernel["mfma"]}
        assert any("bf16" in each for each in mfma)
        assert any(re.search("fp8|f8f6f4", each) for each in mfma) == (target != "hip:gfx90a")
