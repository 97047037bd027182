"""Attention over an encoder's output."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from vllm import checks
from vllm.cache.spec import Retention
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.layers.cache_scales import CacheScales, cache_dtype
from vllm.layers.linear import Linear
from vllm.ops.attention import AttentionSpec, AttentionWeights
from vllm.ops.dense import LinearOp
from vllm.ops.encoder import CrossAttentionOp


class CrossAttention(Layer):
    """From queries to [tokens, heads * head_dim]. Each sees all `length` features of its input.

    `kv_proj` makes keys and values, side by side, of those features. The caller keeps it as a
    submodule, under the checkpoint's names.

    If the device has a kernel for `CrossAttentionOp`, the layer is `absorbed`: a slot holds an
    input's features, once for all layers. Otherwise its KV fills the blocks of a slot, and to a
    backend with `shared_cache` each query is a request of its own, at that slot's last position.
    """

    cache: Tensor

    def __init__(self, num_heads: int, head_dim: int, length: int, kv_proj: Linear) -> None:
        super().__init__()
        self.num_heads, self.head_dim, self.length = num_heads, head_dim, length
        self._kv_proj = (kv_proj,)  # In a tuple, to be no submodule.

    def bind(self, context: BuildContext, name: str) -> None:
        config = context.config
        if (ranks := config.parallel_config.world_size) > 1:
            expected = "1 for an encoder-decoder model. data_parallel_size works"
            checks.refuse("tensor_parallel_size times pipeline_parallel_size", ranks, expected)
        if config.speculative_config:
            method = config.speculative_config.method
            checks.refuse("speculative_config", method, "unset for an encoder-decoder model")
        linear = self._kv_proj[0].op
        assert isinstance(linear, LinearOp)
        op = CrossAttentionOp(linear, self.num_heads, self.length)
        self._op = context.ops.bind(op, "cached keys and values")
        self.absorbed, self._cache_scales = self._op is not op, CacheScales(context, name)
        if not self.absorbed:
            return self._bind_backends(context)
        self._first = context.shared(CrossAttention, lambda: (self,))
        shape, device = (1, self.length, linear.in_features), context.platform.device
        self.cache = torch.empty(shape, dtype=context.dtype, device=device)
        self.slot_bytes = self.cache.nbytes if self._first[0] is self else 0

    def _bind_backends(self, context: BuildContext) -> None:
        config = context.config
        spec = AttentionSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_heads,
            head_dim=self.head_dim,
            scale=self.head_dim**-0.5,
            retention=Retention(),
            qk_norm_eps=None,
            rotary_dim=0,
            dtype=context.dtype,
            block_size=config.cache_config.block_size,
            max_num_seqs=config.step_tokens,
            cache_dtype=cache_dtype(context),
            shared_cache=True,
        )
        self.backend = context.attention_backend(spec)
        # A backend stores only as it attends, so this one, with the same layout, attends to little.
        storing = replace(spec, retention=Retention(1))
        self.writer = context.shared(storing, lambda: type(self.backend)(storing, context.platform))
        self.slot_blocks = -(-self.length // spec.block_size)
        self.slot_bytes = self.slot_blocks * self.backend.block_bytes()

    def prepare(self) -> None:
        self._weights = AttentionWeights(None, None, None, self._cache_scales.tensor())

    def refresh(self) -> None:
        self._cache_scales.tensor()

    def allocate(self, slots: int) -> None:
        """Besides the null block or slot, which dummy steps read. The first layer goes first."""
        if not self.absorbed:
            self.cache = self.backend.allocate(1 + slots * self.slot_blocks)
        elif self._first[0] is self:
            self.cache = self.cache.new_empty(1 + slots, *self.cache.shape[1:])
        else:
            self.cache = self._first[0].cache
        self.cache[0].view(torch.uint8).zero_()

    def store(self, features: Tensor, qkv: Tensor, plan: Any) -> None:
        """`qkv` is room for queries, keys and values. `plan` is `writer`'s."""
        qkv[:, self.num_heads * self.head_dim :] = self._kv_proj[0](features)
        self.writer.forward(qkv, self._weights, self.cache, plan)

    def forward(self, queries: Tensor, batch: Batch) -> Tensor:
        if self.absorbed:
            assert batch.cross_slots is not None
            return self._op(queries, self._kv_proj[0].weights, self.cache, batch.cross_slots)
        return self.backend.forward(queries, self._weights, self.cache, batch.plans[self.backend])
