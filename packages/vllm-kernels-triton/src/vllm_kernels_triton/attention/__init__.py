"""Paged attention. A layer's cache is [blocks, KV heads, keys then values, block, head_dim]."""

from vllm_kernels_triton.attention.backend import TritonAttention

__all__ = ["TritonAttention"]
