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
        delta,
        experts,
        gates,
        gather,
        grid_rope,
        linear,
        logits_processors,
        lora,
        multiply,
        norm,
        qk_norm,
        quantized,
        sampling,
        ssd,
        state,
    )

    return [
        activation.TritonActivation,
        cutoff.TritonCutoff,
        delta.TritonDeltaRule,
        gates.TritonGatedNorm,
        gates.TritonSigmoidGate,
        gates.TritonSplitGates,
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
        multiply.TritonMultiply,
        norm.TritonNorm,
        qk_norm.TritonWideQKNorm,
        quantized.TritonQuantizedActivatedLinear,
        quantized.TritonQuantizedExperts,
        quantized.TritonQuantizedLinear,
        sampling.TritonLogprobs,
        sampling.TritonSample,
        ssd.TritonSSD,
        state.TritonConvolution,
        state.TritonScan,
    ]
