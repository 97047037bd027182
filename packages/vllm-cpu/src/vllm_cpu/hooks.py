"""Offers the native kernels to the CPU platform."""

from vllm.api import Op, Platform, hookimpl
from vllm_cpu.platform import CpuPlatform


@hookimpl
def vllm_kernels(platform: Platform) -> list[type[Op]]:
    if not isinstance(platform, CpuPlatform) or platform.runtime is None:
        return []
    from vllm_cpu import dense, experts, gates, lora, quantized, sampling, state

    return [
        dense.CpuActivatedLinear,
        dense.CpuActivation,
        dense.CpuGather,
        dense.CpuLinear,
        dense.CpuNorm,
        dense.CpuPendingTokens,
        dense.CpuScale,
        experts.CpuExperts,
        experts.CpuRoute,
        gates.CpuGatedNorm,
        gates.CpuMultiply,
        gates.CpuSigmoidGate,
        gates.CpuSplitGates,
        lora.CpuLora,
        quantized.CpuQuantizedLinear,
        sampling.CpuCutoff,
        sampling.CpuLogprobs,
        sampling.CpuMask,
        sampling.CpuPenalty,
        sampling.CpuSample,
        state.CpuConvolution,
        state.CpuDeltaRule,
        state.CpuDeltaScan,
        state.CpuSSD,
    ]
