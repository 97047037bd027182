"""The Triton kernels' platform: a real GPU if there is one, or else the interpreter."""

from dataclasses import fields, replace

import pytest
import torch

from vllm.api import Platform
from vllm.testing import assert_rows_close as assert_rows_close
from vllm_kernels_cuda.platform import CudaPlatform
from vllm_kernels_triton.platform import GpuPlatform
from vllm_kernels_triton.tuning import Tuning

REAL = torch.cuda.is_available()
DEVICE = "cuda" if REAL else "cpu"
# The interpreter's bfloat16 arithmetic is wrong.
HALVES = [torch.bfloat16, torch.float16] if REAL else [torch.float16]
DTYPES = [*HALVES, torch.float32]

costly = [] if REAL else [pytest.mark.thorough]  # Marks for what takes the interpreter long.
needs_gpu = pytest.mark.skipif(not REAL, reason="needs a GPU")
HOPPER = REAL and torch.cuda.get_device_capability() == (9, 0)
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")


class Interpreted(GpuPlatform):
    """A replay runs the step again, which still reads only what was staged for it."""

    upload, download, close = Platform.upload, Platform.download, Platform.close
    tuning = Tuning(sms=2)

    def __init__(self):
        self.device = torch.device("cpu")

    @classmethod
    def defaults(cls, serving):
        return Platform.defaults(serving)

    @classmethod
    def auto_dtype(cls, checkpoint_dtype):
        return checkpoint_dtype

    def free_memory(self):
        return None

    def cache_budget(self, config, run_largest_step):
        return 2**24

    def capture(self, step):
        return step


def mend_interpreters_fp8(monkeypatch):
    """Triton's own rounding to 8 bits drops the carry into the exponent, and is slow."""
    from triton.runtime import interpreter

    theirs = interpreter._convert_float
    types = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    types |= {"fp8e4b8": torch.float8_e4m3fnuz, "fp16": torch.float16, "fp32": torch.float32}

    def convert(values, source, target, rounding):
        if not {source.name, target.name} <= types.keys():
            return theirs(values, source, target, rounding)
        given = torch.frombuffer(bytearray(values.tobytes()), dtype=types[source.name])
        raw = given.to(types[target.name]).view(torch.uint8).numpy()
        return raw.view(f"uint{target.primitive_bitwidth}").reshape(values.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert)


def gpu_platform(**tuning):
    platform = CudaPlatform() if REAL else Interpreted()
    platform.tuning = replace(platform.tuning, **tuning)
    return platform


def kernel_for(op, kernel_class, **tuning):
    kernel = kernel_class(**{field.name: getattr(op, field.name) for field in fields(op)})
    assert kernel.refusal() is None
    kernel.setup(gpu_platform(**tuning))
    return kernel


def randn(*shape, dtype=torch.float32, scale=1):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def floats(values):
    return torch.tensor(values, dtype=torch.float32, device=DEVICE)
