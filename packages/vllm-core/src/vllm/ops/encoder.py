"""Attention within an encoder, and over what it has made."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from vllm.ops.base import Op
from vllm.ops.dense import LinearOp

# Not cuDNN's, which compiles for each new size.
SDPA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(eq=False)
class EncoderAttentionOp(Op):
    """Each run of tokens, such as an image's, attends to all of itself, and nothing is cached.

    The inputs and the result are [runs, length, heads * head_dim]. An input's tokens are evenly
    spaced, as in a slice of a matrix's columns. `mask` is [runs, 1, 1, length], true for real keys.
    """

    heads: int
    head_dim: int
    scale: float
    dtype: torch.dtype

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        return _attend(self.heads, query, key, value, mask, self.scale)


@dataclass(eq=False)
class CrossAttentionOp(Op):
    """Each query attends to the keys and values that `kv_proj`, which is bound, makes of features.

    `features` is [slots, length, size], and `slots` has each query's, in int32. Slot 0 is for
    padding, whose results are only finite. A kernel absorbs `kv_proj` into the queries and the
    results, as in MLA, and so reads the features in place of twice as many keys and values.
    """

    kv_proj: LinearOp
    heads: int
    length: int

    def prepare(self, tensors: dict[str, Tensor]) -> Any:
        return self.kv_proj.prepare(tensors)

    def __call__(self, queries: Tensor, weights: Any, features: Tensor, slots: Tensor) -> Tensor:
        made = self.kv_proj(features[slots].flatten(0, 1), weights).unflatten(0, (len(slots), -1))
        key, value = made.chunk(2, dim=2)
        return _attend(self.heads, queries[:, None], key, value, None, None)[:, 0]


def _attend(
    heads: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    query, key, value = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (query, key, value))
    with sdpa_kernel(SDPA_KERNELS):
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return out.transpose(1, 2).flatten(2)
