"""Kernel settings for each generation of card.

They follow from the hardware's sizes, and are chosen so that the compiler needs no more shared
memory or registers than a card has. None has been timed.
"""

import math

from vllm_kernels_triton.tuning import (
    DecodeTiling,
    ExpertTiling,
    MLATiling,
    PrefillTiling,
    Tuning,
)

ARCHITECTURES = "gfx90a", "gfx942", "gfx950"  # MI200, MI300 and MI350.


def tuning_for(architecture: str, sms: int) -> Tuning:
    """A wave has 64 threads, where the kernels count on 32, and a CU runs four at a time."""
    return Tuning(
        sms=sms,
        fp8=architecture != "gfx90a",
        shared_bytes=60 * 1024,  # gfx950 has more, but larger tiles outgrow its registers.
        decode=DecodeTiling(keys=32, warps=2, stages=2, programs_per_sm=4),
        prefill=PrefillTiling(queries=128, keys=32, warps=4, stages=2),
        mla=MLATiling(rows=16, keys=32, warps=4, stages=1),
        gemv_elements=16384,
        gemv_thread_elements=128,  # So 64 for each of a wave's threads, in four waves.
        quantized_gemv_warps=8,
        experts={
            12: (ExpertTiling(16, 64, 128, 4, 2), ExpertTiling(16, 64, 128, 4, 2)),
            64: (ExpertTiling(64, 128, 64, 4, 2), ExpertTiling(64, 128, 64, 4, 2)),
            math.inf: (ExpertTiling(128, 128, 64, 4, 2), ExpertTiling(128, 128, 64, 4, 2)),
        },
    )
