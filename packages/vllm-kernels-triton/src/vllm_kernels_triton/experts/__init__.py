"""A mixture of experts, with no help from the host.

A *pair* is one of a token's choices, numbered `token * top_k + place`.
"""

from vllm_kernels_triton.experts.op import TritonExperts
from vllm_kernels_triton.experts.route import TritonRoute, TritonSoftplusRoute

__all__ = ["TritonExperts", "TritonRoute", "TritonSoftplusRoute"]
