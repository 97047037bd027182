"""Attention within an encoder, and over what it has made."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from vllm.api import CrossAttentionOp, EncoderAttentionOp, Platform
from vllm_kernels_cuda.hopper.absorb import absorb_keys, merge_values
from vllm_kernels_cuda.hopper.attention import prefill_bytes
from vllm_kernels_cuda.hopper.kernel import SHARED_BYTES, TYPES, kernel, strided_map, tensor_map
from vllm_kernels_triton.launch import TritonOp
from vllm_kernels_triton.linear import TritonLinear

_QUERIES, _KEYS = 128, 64  # To a tile.
_MAX_HEADS, _MAX_SIZE = 24, 1280  # For shared memory.
_MAX_SPLITS = 32


class HopperEncoderAttention(TritonOp, EncoderAttentionOp):
    priority = 20

    def refusal(self) -> str | None:
        if self.dtype not in TYPES:
            return "it takes 16-bit types"
        return None if self.head_dim in (64, 128) else "it takes heads of 64 or 128"

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        self._kernel = kernel(
            "prefill_encoder",
            self.dtype,
            (128, self.head_dim),
            HEADS=self.heads,
            KV_HEADS=self.heads,
            DIM=self.head_dim,
            SCALE=f"{self.scale * math.log2(math.e)!r}f",
        )
        self._jobs = torch.zeros(1, dtype=torch.int32, device=self.device)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
    ) -> Tensor:
        if mask is not None:
            return super().__call__(query, key, value, mask)
        out, queries = query.new_empty(query.shape), query.flatten(0, 1)
        self._kernel.launch(
            (self.tuning.sms, 1, 1),
            threads=384,
            shared=prefill_bytes(self.head_dim),
            maps=[strided_map(queries, _QUERIES), *(strided_map(x, _KEYS) for x in (key, value))],
            tensors=[self._jobs, out],
            ints=list(query.shape[:2]),
        )
        return out


class HopperCrossAttention(TritonOp, CrossAttentionOp):
    priority = 20

    def refusal(self) -> str | None:
        size = self.kv_proj.in_features
        needs = {
            "weights in 16 bits": isinstance(self.kv_proj, TritonLinear),
            "heads of 64": self.kv_proj.out_features == 2 * 64 * self.heads,
            f"at most {_MAX_HEADS} heads": self.heads <= _MAX_HEADS,
            f"a multiple of 128 features, up to {_MAX_SIZE}": size % 128 == 0 and size <= _MAX_SIZE,
        }
        return next((f"it needs {need}" for need, met in needs.items() if not met), None)

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        size, self._rows = self.kv_proj.in_features, cdiv(self.heads, 8) * 8
        tile, others = 2 * _KEYS * size, 2 * self._rows * (size + _KEYS) + 1024
        stages = min((SHARED_BYTES - others) // tile, 4)
        self._shared = others + stages * tile
        sizes = {"HEADS": self.heads, "WIDTH": size, "LENGTH": self.length, "STAGES": stages}
        self._kernel = kernel("cross", self.kv_proj.dtype, (self._rows,), **sizes)

    def __call__(self, queries: Tensor, weights: Any, features: Tensor, slots: Tensor) -> Tensor:
        (weight, bias), tokens, tiles = weights, len(queries), cdiv(self.length, _KEYS)
        # With a half of the SMs the memory is nearly busy, so a last wave may be a small one.
        sms = self.tuning.sms
        wanted = sms // tokens if tokens <= sms else 1 + (tokens < 4 * sms)
        each = cdiv(tiles, min(wanted, _MAX_SPLITS))
        absorbed = absorb_keys(queries, weight, self.heads, self.tuning)
        sums = queries.new_empty(tokens, cdiv(tiles, each), *absorbed.shape[1:])
        lse = queries.new_empty(sums.shape[:3], dtype=torch.float32)
        self._kernel.launch(
            (tokens, sums.shape[1], 1),
            threads=512,
            shared=self._shared,
            maps=[
                tensor_map(absorbed.flatten(0, 1), self._rows),
                tensor_map(features, _KEYS),
                tensor_map(sums.flatten(0, 2), self.heads),
            ],
            tensors=[slots, lse],
            ints=[each],
        )
        return merge_values(sums, lse, slots, weight, bias, self.tuning)
