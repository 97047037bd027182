"""Offers this package's kernels to every GPU platform."""

from vllm.api import Op, Platform, hookimpl
from vllm_kernels_triton.platform import GpuPlatform


@hookimpl
def vllm_kernels(platform: Platform) -> list[type[Op]]:
    if not isinstance(platform, GpuPlatform):
        return []
    from vllm_kernels_triton import (
        activation,
        cutoff,
        experts,
        gather,
        grid_rope,
        linear,
        logits_processors,
        lora,
        norm,
        quantized,
        sampling,
        state,
    )

    return [
        activation.TritonActivation,
        cutoff.TritonCutoff,
        logits_processors.TritonMask,
        logits_processors.TritonPenalty,
        experts.TritonExperts,
        experts.TritonRoute,
        gather.TritonGather,
        gather.TritonPendingTokens,
        grid_rope.TritonGridRope,
        linear.TritonActivatedLinear,
        linear.TritonLinear,
        lora.TritonLora,
        norm.TritonNorm,
        quantized.TritonQuantizedActivatedLinear,
        quantized.TritonQuantizedExperts,
        quantized.TritonQuantizedLinear,
        sampling.TritonLogprobs,
        sampling.TritonSample,
        state.TritonConvolution,
        state.TritonScan,
    ]
