"""Sparse attention with an indexer. A step's launches depend only on its number of tokens."""

from vllm_kernels_triton.sparse.attention import TritonSparseAttention
from vllm_kernels_triton.sparse.index import TritonIndex
from vllm_kernels_triton.sparse.pages import TritonPool, TritonStore

__all__ = ["TritonIndex", "TritonPool", "TritonSparseAttention", "TritonStore"]
