"""The gated delta rule: token by token for decoding, and in chunks on tensor cores for prompts."""

from vllm_kernels_triton.delta.kda import TritonKDA
from vllm_kernels_triton.delta.op import TritonDeltaRule, TritonDeltaScan

__all__ = ["TritonDeltaRule", "TritonDeltaScan", "TritonKDA"]
