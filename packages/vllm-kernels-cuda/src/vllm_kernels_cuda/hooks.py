"""Offers this package's kernels to the cards that can run them."""

from vllm.api import Op, Platform, hookimpl, wants_batch_invariance
from vllm_kernels_cuda.platform import CudaPlatform


@hookimpl
def vllm_kernels(platform: Platform) -> list[type[Op]]:
    if not (isinstance(platform, CudaPlatform) and platform.is_hopper):
        return []
    return _invariant_kernels() if wants_batch_invariance() else _fastest_kernels()


def _invariant_kernels() -> list[type[Op]]:
    from vllm_kernels_cuda.hopper import invariant

    return [
        invariant.HopperInvariantActivatedLinear,
        invariant.HopperInvariantFP4Experts,
        invariant.HopperInvariantFP8Linear,
        invariant.HopperInvariantLinear,
    ]


def _fastest_kernels() -> list[type[Op]]:
    from vllm_kernels_cuda.hopper.chained import (
        HopperMultiply,
        HopperNorm,
        HopperRoute,
        HopperSigmoidGate,
    )
    from vllm_kernels_cuda.hopper.cutoff import HopperCutoff
    from vllm_kernels_cuda.hopper.encoder import HopperCrossAttention, HopperEncoderAttention
    from vllm_kernels_cuda.hopper.experts import HopperExperts, HopperQuantizedExperts
    from vllm_kernels_cuda.hopper.experts_fp4 import HopperFP4Experts
    from vllm_kernels_cuda.hopper.linear import (
        HopperActivatedLinear,
        HopperLinear,
        HopperScalarLinear,
    )
    from vllm_kernels_cuda.hopper.quantized import HopperQuantizedLinear

    return [
        HopperActivatedLinear,
        HopperCrossAttention,
        HopperCutoff,
        HopperEncoderAttention,
        HopperExperts,
        HopperFP4Experts,
        HopperLinear,
        HopperMultiply,
        HopperNorm,
        HopperQuantizedExperts,
        HopperQuantizedLinear,
        HopperRoute,
        HopperScalarLinear,
        HopperSigmoidGate,
    ]
