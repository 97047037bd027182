"""Kernel settings for each generation of card."""

import math

from vllm_kernels_triton.tuning import (
    DecodeTiling,
    ExpertTiling,
    MLATiling,
    PrefillTiling,
    Tuning,
)


def tuning_for(capability: tuple[int, int], sms: int) -> Tuning:
    if capability[0] != 9:  # None of these has been timed.
        has_large_sms = capability == (8, 0) or capability[0] == 10  # A100; B200 and B300.
        return Tuning(
            sms=sms,
            ptx=True,
            fp8=capability >= (8, 9),
            shared_bytes=(150 if has_large_sms else 90) * 1024,
            pdl=capability[0] > 9,
        )
    return Tuning(
        sms=sms,
        ptx=True,
        fp8=True,
        shared_bytes=200 * 1024,
        pdl=True,
        decode=DecodeTiling(keys=32, warps=1, stages=5, programs_per_sm=6),
        prefill=PrefillTiling(queries=64, keys=64, warps=4, stages=5),
        wide_heads={
            1024: (
                DecodeTiling(keys=32, warps=4, stages=3, programs_per_sm=1, min_split_keys=64),
                PrefillTiling(queries=64, keys=32, warps=8, stages=2),
            )
        },
        mla=MLATiling(rows=32, keys=64, warps=4, stages=2),
        mla_few_heads=MLATiling(rows=16, keys=32, warps=4, stages=5, programs_per_sm=1),
        experts={
            8: (ExpertTiling(16, 64, 128, 4, 4), ExpertTiling(16, 64, 128, 4, 3)),
            20: (ExpertTiling(32, 64, 128, 4, 4), ExpertTiling(32, 64, 128, 4, 3)),
            64: (ExpertTiling(64, 128, 64, 4, 4), ExpertTiling(64, 128, 64, 4, 3)),
            math.inf: (ExpertTiling(128, 256, 64, 8, 4), ExpertTiling(128, 128, 64, 8, 3)),
        },
    )
