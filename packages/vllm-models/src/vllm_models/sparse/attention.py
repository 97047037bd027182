"""Attention to the entries that an indexer chose."""

from typing import Any

import torch
from torch import Tensor

from vllm.api import (
    Batch,
    BuildContext,
    MLAAttention,
    SigmoidGateOp,
    SparseAttentionOp,
    SplitGatesOp,
)
from vllm_models.sparse.cache import KeepsEntries
from vllm_models.sparse.indexer import head_norm


def by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[tokens, heads, in] times [heads, in, out], with no copies."""
    out = x.new_empty(*x.shape[:2], matrices.shape[2])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


class SparseMLA(KeepsEntries, MLAAttention):
    """A choice is of `span` tokens in a row. Those past the last whole span are always seen."""

    def __init__(self, span: int = 1, **options: Any) -> None:
        super().__init__(**options)
        assert self.rope
        self.span, self._norm = span, [options["norm"]]  # In a list, to be no submodule.
        self._latent, self._rotary = options["norm"].size, self.rope.dim

    def entry_size(self) -> int:
        return self._latent + self._rotary

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self._normalize = head_norm(context, self._latent, self._norm[0], None)
        self._rotate = head_norm(context, self._rotary, None, self.rope)
        sizes = self.num_heads, 1, self._latent, self.scale, context.dtype
        self.op = context.ops.bind(SparseAttentionOp(*sizes, self._rotary, span=self.span))

    def forward(self, qkv: Tensor, batch: Batch, chosen: Tensor | None = None) -> Tensor:
        weights, plain = self.weights, self.head_dim - self._rotary
        sizes = [self.num_heads * self.head_dim, self._latent, self._rotary]
        queries, latent, k_pe = qkv.split(sizes, dim=1)
        queries = queries.unflatten(1, (self.num_heads, -1))
        q_pe = key_end = None
        if self._rotary:
            q_pe = self._rotate(queries[..., plain:], None, weights.rope, batch.positions)
            key_end = self._rotate(k_pe[:, None], None, weights.rope, batch.positions)[:, 0]
        pages = self.store(batch, self._normalize(latent[:, None], weights.norm)[:, 0], key_end)
        absorbed = by_head(queries[..., :plain], weights.keys)
        mixed = self.op(absorbed, q_pe, pages, chosen, pages if self.span > 1 else None)
        return by_head(mixed, weights.values.mT).flatten(1)


class SparseGatedAttention(KeepsEntries):
    """As `GatedAttention`, with norms and RoPE. `span` is as in `SparseMLA`."""

    def __init__(self, *sizes: int, span: int, **options: Any) -> None:
        super().__init__(*sizes, **options)
        self.span = span

    def input_parts(self) -> Any:
        queries, *others = super().input_parts()
        return queries._replace(width=2 * queries.width), *others

    def entry_size(self) -> int:
        return 2 * self.num_kv_heads * self.head_dim

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        assert self.qk_norms
        self._prepare = head_norm(context, self.head_dim, self.qk_norms[0], self.rope)
        self._split = context.ops.bind(SplitGatesOp(self.num_heads, self.head_dim, context.dtype))
        self._gate = context.ops.bind(SigmoidGateOp(self.num_heads * self.head_dim, context.dtype))
        sizes = self.num_heads, self.num_kv_heads, self.head_dim, self.scale, context.dtype
        self.op = context.ops.bind(SparseAttentionOp(*sizes, own_values=True, span=self.span))

    def forward(self, qkv: Tensor, batch: Batch, chosen: Tensor | None = None) -> Tensor:
        (qkv, gates), weights = self._split(qkv), self.weights
        heads = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, self.head_dim)).split(heads, dim=1)
        queries = self._prepare(queries, weights.q_norm, weights.rope, batch.positions)
        keys = self._prepare(keys, weights.k_norm, weights.rope, batch.positions)
        pages = self.store(batch, keys.flatten(1), values.flatten(1))
        return self._gate(self.op(queries, None, pages, chosen, pages).flatten(1), gates)
