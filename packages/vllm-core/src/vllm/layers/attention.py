"""Self-attention over the cache."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vllm.cache.spec import Retention
from vllm.config import EngineConfig
from vllm.layers.base import BuildContext, Layer
from vllm.layers.batch import Batch
from vllm.layers.cache_scales import CacheScales, cache_dtype
from vllm.layers.norm import RMSNorm
from vllm.layers.relative_bias import RelativeBias
from vllm.layers.rope import MRope, Rope
from vllm.ops.attention import AttentionSpec, AttentionWeights
from vllm.ops.image_attention import ImageAttention
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Shard, Sharding, Split


class Attention(Layer):
    """From queries, keys and values side by side, to [tokens, heads * head_dim].

    `qk_norms` are applied to each head's query and key before `rope`. The caller keeps them as
    submodules, under the checkpoint's names. `sinks` are read from the tensor of that name in the
    module that holds this one. With `bidirectional_images`, an image's token sees all of that image
    that isn't behind its window. `AttentionSpec` describes the other options.

    If a parallel linear layer names it as its `heads`, ranks shard those before `bind`. From then
    on, `num_heads` and `num_kv_heads` count one rank's, and `heads` and `kv_heads` say which.
    """

    cache: Tensor  # Set by the runner.
    heads: Shard | None = None
    kv_heads: Shard | None = None
    shared_cache = False  # Whether a `SharedAttention` reads it.

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        rope: Rope | None = None,
        qk_norms: tuple[RMSNorm, RMSNorm] | None = None,
        soft_cap: float | None = None,
        alibi_slopes: Sequence[float] = (),
        bidirectional: bool = False,
        radius: int | None = None,
        relative_bias: RelativeBias | None = None,
        sinks: bool = False,
        chunked: bool = False,
        value_norm: bool = False,
        keys_as_values: bool = False,
        bidirectional_images: bool = False,
    ) -> None:
        super().__init__()
        if num_heads % num_kv_heads:
            raise ValueError(f"{num_heads} heads can't share {num_kv_heads} KV heads evenly.")
        if value_norm and not qk_norms:
            raise ValueError("value_norm takes its epsilon from qk_norms, and there are none.")
        if not bidirectional and (radius is not None or relative_bias):
            raise ValueError("Only bidirectional attention takes a radius or a relative_bias.")
        if bidirectional_images and (soft_cap or alibi_slopes or sinks or chunked):
            raise ValueError("bidirectional_images takes no soft cap, slopes, sinks or chunks.")
        self.bidirectional_images = bidirectional_images
        self.radius, self._biases = radius, [relative_bias] if relative_bias else []  # No module.
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.scale = head_dim**-0.5 if scale is None else scale
        self.window, self.rope, self.qk_norms = window, rope, qk_norms
        self.soft_cap, self.alibi_slopes, self.bidirectional = soft_cap, alibi_slopes, bidirectional
        self.sinks, self.chunked = sinks, chunked
        self.value_norm, self.keys_as_values = value_norm, keys_as_values

    def input_parts(self) -> tuple[Part, ...]:
        queries, keys = Part(self.num_heads, self.head_dim), Part(self.num_kv_heads, self.head_dim)
        return (queries, keys) if self.keys_as_values else (queries, keys, keys)

    def output_part(self) -> Part:
        return Part(self.num_heads, self.head_dim)

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return x.new_empty(len(x), math.prod(self.output_part()))

    def divides(self, ranks: int) -> bool:
        """With fewer KV heads than ranks, several keep the same one."""
        keys = self.num_kv_heads
        return self.num_heads % ranks == 0 and max(keys, ranks) % min(keys, ranks) == 0

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        qkv = Split(self.input_parts(), group).shard()
        output = Split((self.output_part(),), group).shard()
        self.split_heads(group)
        return Sharding(inputs={0: qkv}, output=output)

    def split_heads(self, group: Group) -> None:
        self.heads = Split((Part(self.num_heads, 1),), group).shard()
        self.kv_heads = Split((Part(self.num_kv_heads, 1),), group).shard()
        self.num_heads, self.num_kv_heads = self.heads.local_size, self.kv_heads.local_size
        self.alibi_slopes = self.alibi_slopes[self.heads.spans[0].start :][: self.num_heads]

    def spec(self, context: BuildContext) -> AttentionSpec:
        config, rope = context.config, self.rope
        length = config.model_config.max_model_len
        window = self.window if self.window and self.window < length else None
        limits = config.media_config.limit_mm_per_prompt
        return AttentionSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            scale=self.scale,
            retention=Retention(window),
            qk_norm_eps=self.qk_norms[0].eps if self.qk_norms else None,
            rotary_dim=rope.dim if rope else 0,
            dtype=context.dtype,
            block_size=config.cache_config.block_size,
            max_num_seqs=config.scheduler_config.max_num_seqs,
            rotary_interleaved=bool(rope and rope.interleaved),
            soft_cap=self.soft_cap or 0.0,
            alibi_slopes=tuple(self.alibi_slopes),
            cache_dtype=cache_dtype(context),
            bidirectional=self.bidirectional,
            radius=self.radius,
            bias_reach=self._biases[0].reach if self._biases else 0,
            sinks=self.sinks,
            chunked=self.chunked and window is not None,
            value_norm=self.value_norm,
            keys_as_values=self.keys_as_values,
            shared_cache=self.shared_cache,
            rope_rows=isinstance(rope, MRope) and limits["image"] + limits["video"] > 0,
            readable=self.bidirectional_images and limits["image"] > 0,
        )

    def bind(self, context: BuildContext, name: str) -> None:
        self.backend = context.attention_backend(self.spec(context))
        self._cache_scales = CacheScales(context, name)
        self._table = self._sinks = None
        if self.sinks:
            room = context.allocate((self.num_heads,), torch.float32)
            self._sinks = context.expect(f"{name.rpartition('.')[0]}.sinks", room, shard=self.heads)
        if rope := self.rope:
            tabulate = partial(rope.table, device=context.platform.device)
            add = partial(context.rope_tables.add, tabulate, rope.config, rope.layer_type)
            self._table = context.shared(rope.key, add)
        if isinstance(rope, MRope):
            self._axes = torch.tensor(rope.axes * 2, device=context.platform.device)

    def prepare(self) -> None:
        gains = [norm.weight for norm in self.qk_norms] if self.qk_norms else [None, None]
        scales = self._cache_scales.tensor()
        self.weights: Any = AttentionWeights(
            self._table, gains[0], gains[1], scales, self._sinks, self._relative_bias()
        )

    def refresh(self) -> None:
        self._cache_scales.tensor()
        if self._biases:
            self.weights.relative_bias.copy_(self._relative_bias())

    def _relative_bias(self) -> Tensor | None:
        first = self.heads.spans[0].start if self.heads else 0
        return self._biases[0].table()[first:][: self.num_heads] if self._biases else None

    def forward(self, qkv: Tensor, batch: Batch) -> Tensor:
        return self._attend(qkv, self.weights, batch)

    def _attend(self, qkv: Tensor, weights: Any, batch: Batch) -> Tensor:
        backend = self.backend
        if isinstance(self.rope, MRope) and backend.spec.rope_rows:
            table, rows = self.rope.look_up(weights.rope, self._axes, batch)
            weights = weights._replace(rope=table, rope_rows=rows)
        forward = backend.forward
        if batch.inputs and self.bidirectional_images:
            images = ((each.first, each.end - each.first) for each in batch.inputs)
            plan = partial(ImageAttention, backend, batch.layouts[backend], images)
            forward = batch.derive(backend, plan).forward
        return forward(qkv, weights, self.cache, batch.plans[backend])


class SharedAttention(Layer):
    """From queries alone, over the keys and values that the earlier layer `source` has cached.

    It has that layer's heads and options, and its own `q_norm` if that one has norms. The linear
    layers around it are sharded by its `parts`.
    """

    parallel = True

    def __init__(self, source: Attention, q_norm: RMSNorm | None = None) -> None:
        super().__init__()
        if source.sinks or (q_norm is None) != (source.qk_norms is None):
            raise ValueError(
                "The source must have no sinks, and qk_norms just if there's a q_norm."
            )
        source.shared_cache = True
        self._others = source, q_norm  # In a tuple, to be no submodules.
        self.parts = (source.output_part(),)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        heads = Split(self.parts, group).shard()
        return Sharding(inputs={0: heads}, output=heads)

    def prepare(self) -> None:
        source, q_norm = self._others
        self.weights = source.weights._replace(q_norm=q_norm.weight if q_norm else None)

    refresh = Layer.refresh

    def forward(self, queries: Tensor, batch: Batch) -> Tensor:
        return self._others[0]._attend(queries, self.weights, batch)
