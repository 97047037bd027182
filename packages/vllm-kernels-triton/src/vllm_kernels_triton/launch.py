"""How kernels start, and how their programs hand work on.

With programmatic dependent launch (PDL), a kernel starts while the one before it still runs. Until
`pdl_wait` it may read only weights and what the host staged, and write nothing. Every program must
call it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from vllm.api import Op, Platform
from vllm_kernels_triton.platform import GpuPlatform


class TritonOp(Op):
    priority = 10

    def setup(self, platform: Platform) -> None:
        assert isinstance(platform, GpuPlatform)
        self.device, self.tuning = platform.device, platform.tuning


def warps_for(elements: int, per_thread: int) -> int:
    return min(16, max(1, elements // (32 * per_thread)))


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Once all programs have called this, the next kernel may start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_wait()


@triton.jit
def prefetch_lines(places: tl.tensor) -> None:
    """Into an NVIDIA card's L2 cache. That is coherent, so this may come before `pdl_wait`."""
    assembly: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(assembly, "=r,l", [places], tl.int32, is_pure=False, pack=1)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of `programs` to call it, which then sees the others' stores.

    `counter` starts at zero, and is left so.
    """
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if last:
        tl.store(counter, 0)
    return last
