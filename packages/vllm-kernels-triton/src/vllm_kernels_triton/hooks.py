"""Offers this package's kernels to every GPU platform."""

from vllm.api import Op, Platform, hookimpl, wants_batch_invariance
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
        heads,
        hyper,
        invariant,
        linear,
        logits_processors,
        lora,
        multiply,
        norm,
        qk_norm,
        quantized,
        sampling,
        sparse,
        ssd,
        state,
    )

    by_token: list[type[Op]] = [  # Each token gets the same arithmetic in any batch.
        activation.TritonActivation,
        cutoff.TritonCutoff,
        gates.TritonGatedNorm,
        gates.TritonSigmoidGate,
        gates.TritonSplitGates,
        logits_processors.TritonMask,
        logits_processors.TritonPenalty,
        gather.TritonGather,
        gather.TritonPendingTokens,
        grid_rope.TritonGridRope,
        multiply.TritonMultiply,
        norm.TritonNorm,
        qk_norm.TritonWideQKNorm,
        quantized.TritonQuantizedActivatedLinear,
        sampling.TritonSample,
    ]
    if wants_batch_invariance():
        return [
            *by_token,
            invariant.InvariantActivatedLinear,
            invariant.InvariantExperts,
            invariant.InvariantLinear,
            invariant.InvariantLogprobs,
            invariant.InvariantQuantizedExperts,
            invariant.InvariantQuantizedLinear,
            invariant.InvariantRoute,
            invariant.InvariantScale,
        ]
    return [
        *by_token,
        delta.TritonDeltaRule,
        delta.TritonDeltaScan,
        delta.TritonKDA,
        experts.TritonExperts,
        experts.TritonRoute,
        experts.TritonSoftplusRoute,
        heads.TritonHeadNorm,
        hyper.TritonHyperGate,
        hyper.TritonHyperJoin,
        hyper.TritonHyperMix,
        linear.TritonActivatedLinear,
        linear.TritonLinear,
        lora.TritonLora,
        quantized.TritonQuantizedExperts,
        quantized.TritonQuantizedLinear,
        sampling.TritonLogprobs,
        sparse.TritonIndex,
        sparse.TritonPool,
        sparse.TritonSparseAttention,
        sparse.TritonStore,
        ssd.TritonSSD,
        state.TritonConvolution,
        state.TritonScan,
    ]
