"""Attention over the paged KV cache: the interface of a backend, and the reference one."""

from dataclasses import MISSING, dataclass, fields
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.cache.spec import Retention
from vllm.ops.dense import rms_norm
from vllm.ops.staging import Staging
from vllm.platform import Platform, StepShape

_MASK_ELEMENTS = 1 << 22  # Bounds the reference's scores, for each head.


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """A field with a default is an option, which only backends that list it are asked to serve."""

    reference: ClassVar[str] = "reference"  # The backend of last resort.

    num_heads: int
    num_kv_heads: int
    head_dim: int
    scale: float
    retention: Retention
    qk_norm_eps: float | None  # If set, each head's query and key get an RMSNorm before RoPE.
    rotary_dim: int  # RoPE pairs feature i of a head with i + rotary_dim / 2. 0 is none.
    dtype: torch.dtype
    block_size: int
    max_num_seqs: int
    rotary_interleaved: bool = False  # RoPE pairs feature 2i with 2i + 1 instead.
    soft_cap: float = 0.0  # If set, a scaled score s becomes soft_cap * tanh(s / soft_cap).
    # If set, each head's scores then lose its slope times the key's distance from the query.
    alibi_slopes: tuple[float, ...] = ()
    # If set, the cache holds this 8-bit float type: keys and values, divided by their scales.
    cache_dtype: torch.dtype | None = None
    # A token sees those after it too. Each request then comes whole, with no window and no slopes.
    bidirectional: bool = False
    radius: int | None = None  # If bidirectional: it sees no key that is farther away than this.
    # If bidirectional: scaled scores gain a learned bias, by head and by the key's offset from the
    # query. Offsets are clamped to this many either way.
    bias_reach: int = 0
    # Each head has one more score in its softmax, a learned one, whose value is zero.
    sinks: bool = False
    # The window doesn't slide. Positions form chunks of its size, and a token sees only its own.
    chunked: bool = False
    value_norm: bool = False  # Each head's value gets an RMSNorm with `qk_norm_eps` and no gains.
    # A token brings no values. Its keys, from before their norm and RoPE, serve as those too.
    keys_as_values: bool = False
    # Later layers read this one's cache. They call `forward` with it, and with only their queries.
    shared_cache: bool = False
    # A token is rotated by the row of the RoPE table that `AttentionWeights.rope_rows` gives it.
    rope_rows: bool = False
    readable: bool = False  # The layer also reads the cache itself, through the backend's `read`.

    def kv_parts(self, qkv: Tensor) -> int:
        """What follows the queries: 2 for keys and values, 1 for keys, or 0 for nothing."""
        return (qkv.shape[1] // self.head_dim - self.num_heads) // self.num_kv_heads

    def first_visible(self, positions: np.ndarray) -> np.ndarray:
        """The earliest key that a query at each of `positions` sees."""
        if (window := self.retention.window) is None:
            return np.zeros_like(positions)
        if self.chunked:
            return positions - positions % window
        return np.maximum(positions + 1 - window, 0)

    def options(self) -> list[str]:
        """Those that are in use."""
        optional = (field for field in fields(self) if field.default is not MISSING)
        return [field.name for field in optional if getattr(self, field.name) != field.default]


class AttentionWeights(NamedTuple):
    """One layer's constants, each None where the spec has no use for it."""

    rope: Tensor | None  # float32 [positions, rotary_dim]: cosines, then sines.
    q_norm: Tensor | None  # [head_dim]
    k_norm: Tensor | None
    cache_scales: Tensor | None = None  # float32 [2]: of keys, and of values.
    sinks: Tensor | None = None  # float32 [heads]
    relative_bias: Tensor | None = None  # float32 [heads, 2 * bias_reach + 1]
    rope_rows: Tensor | None = None  # int32 [tokens], contiguous. It differs from step to step.


@dataclass(slots=True)
class BatchLayout:
    """Where a step's tokens belong, for one cache group. Arrays are int32.

    Request `i` brings the next `counts[i]` tokens of the batch, at positions from `starts[i]` on.
    Its blocks are `table[rows[i]]`. Whatever follows the last request is padding.
    """

    shape: StepShape
    rows: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    table: np.ndarray
    device_table: Tensor
    positions: Tensor  # [shape.tokens]
    slots: Tensor  # [shape.tokens]: block * block_size + offset, or -1 for padding.

    def by_token(self) -> "BatchLayout":
        """As if each token were a request. All keys must then be stored before any is read."""
        rows = self.rows.repeat(self.counts)
        ends = self.counts.cumsum(dtype=np.int32)
        shifts = (self.starts + self.counts - ends).repeat(self.counts)
        return BatchLayout(
            shape=self.shape,
            rows=rows,
            starts=np.arange(rows.size, dtype=np.int32) + shifts,
            counts=np.ones(rows.size, np.int32),
            table=self.table,
            device_table=self.device_table,
            positions=self.positions,
            slots=self.slots,
        )


class AttentionBackend:
    """Serves all of an engine's layers that have one spec. This class is the reference.

    A block's unwritten slots may hold anything, NaN included, and so may blocks behind a window.
    """

    # Whether `forward` can be captured: it must then depend on a step only through its shape and
    # through tensors that `plan` staged.
    capturable: ClassVar[bool] = False
    captures_prefill: ClassVar[bool] = True  # If not, only `decode_only` and `verifying` steps.
    block_size: ClassVar[int | None] = None  # The default, where the user asks for this backend.
    # The spec's options that it implements. A subclass doesn't inherit them, but lists its own.
    options: ClassVar[tuple[str, ...]] = (
        "rotary_interleaved",
        "soft_cap",
        "alibi_slopes",
        "cache_dtype",
        "bidirectional",
        "radius",
        "bias_reach",
        "sinks",
        "chunked",
        "value_norm",
        "keys_as_values",
        "shared_cache",
        "rope_rows",
        "readable",
    )

    def __init__(self, spec: AttentionSpec, platform: Platform) -> None:
        self.spec = spec
        self.platform = platform

    def __init_subclass__(cls) -> None:
        cls.options = vars(cls).get("options", ())

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        """Why this backend can't serve `spec`, if it can't."""
        return None

    def block_bytes(self) -> int:
        """One block of one layer."""
        spec = self.spec
        size = (spec.cache_dtype or spec.dtype).itemsize
        return 2 * spec.num_kv_heads * spec.block_size * spec.head_dim * size

    def allocate(self, num_blocks: int) -> Tensor:
        """One layer's cache."""
        spec = self.spec
        shape = (num_blocks, spec.num_kv_heads, 2, spec.block_size, spec.head_dim)
        return torch.empty(shape, dtype=spec.cache_dtype or spec.dtype, device=self.platform.device)

    def staging_words(self, max_tokens: int) -> int:
        """The most that `plan` stages."""
        return 0

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        """Once a step, work out on the host what each layer's `forward` needs."""
        return layout

    def forward(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Any) -> Tensor:
        """From each token's queries, keys and values, side by side, to [tokens, heads * head_dim].

        A request may read keys that another stores in the same step, though never those of a
        request that brings a single token. `qkv` may be overwritten.
        """
        query = self.store(qkv, weights, cache, plan)
        learned = self.spec.sinks or self.spec.bias_reach
        attend = partial(self._attend, weights=weights) if learned else self.attend
        if weights.cache_scales is None:
            return attend(query, cache, plan)
        key_scale, value_scale = weights.cache_scales
        return (attend(query.float() * key_scale, cache, plan) * value_scale).to(qkv.dtype)

    def store(self, qkv: Tensor, weights: AttentionWeights, cache: Tensor, plan: Any) -> Tensor:
        """Normalize, rotate, and write the cache. Returns queries, [tokens, heads, head_dim]."""
        spec = self.spec
        rows = weights.rope_rows if spec.rope_rows else plan.positions
        prepared = partial(prepare_heads, spec, weights.rope, rows)
        heads = [spec.num_heads, *[spec.num_kv_heads] * spec.kv_parts(qkv)]
        query, *parts = qkv.unflatten(1, (-1, spec.head_dim)).split(heads, dim=1)
        query = prepared(query, weights.q_norm)
        if not parts:
            return query
        key, value = prepared(parts[0], weights.k_norm), parts[-1]
        if spec.value_norm:
            value = F.rms_norm(value.float(), (spec.head_dim,), eps=spec.qk_norm_eps).to(qkv.dtype)
        slots = plan.slots.clamp(min=0)  # Padding goes to the null block.
        pairs = torch.stack([key, value], dim=2)
        if weights.cache_scales is not None:
            limit = torch.finfo(cache.dtype).max
            pairs = (pairs / weights.cache_scales[:, None]).clamp_(-limit, limit).to(cache.dtype)
        cache[slots // spec.block_size, :, :, slots % spec.block_size] = pairs
        return query

    def read(self, cache: Tensor, blocks: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in some slots, each [*blocks.shape, KV heads, head_dim].

        `cache` may be cut down to some of the KV heads, along its second axis. An 8-bit cache's
        results are still to be multiplied by its scales.
        """
        key, value = cache[blocks, :, :, offsets].to(self.spec.dtype).unbind(-2)
        return key, value

    def attend(self, query: Tensor, cache: Tensor, plan: Any) -> Tensor:
        return self._attend(query, cache, plan, AttentionWeights(None, None, None))

    def _attend(self, query: Tensor, cache: Tensor, plan: Any, weights: AttentionWeights) -> Tensor:
        out = torch.zeros_like(query, memory_format=torch.contiguous_format)
        offset = 0
        for row, start, count in np.stack([plan.rows, plan.starts, plan.counts], 1).tolist():
            step = max(1, _MASK_ELEMENTS // (start + count))
            for done in range(0, count, step):
                part = slice(offset + done, offset + min(done + step, count))
                blocks, end = plan.device_table[row], start + min(done + step, count)
                end = start + count if self.spec.bidirectional else end
                out[part] = self._attend_run(query[part], cache, blocks, start + done, end, weights)
            offset += count
        return out.flatten(1)

    def _attend_run(
        self,
        query: Tensor,
        cache: Tensor,
        blocks: Tensor,
        start: int,
        end: int,
        weights: AttentionWeights,
    ) -> Tensor:
        """Attention for consecutive tokens of one request, over its keys before `end`."""
        spec, size = self.spec, self.spec.block_size
        firsts = spec.first_visible(np.arange(start, start + len(query)))
        first = int(firsts[0])
        pages = cache.index_select(0, blocks[first // size : -(-end // size)]).to(query.dtype)
        pairs = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)  # [2, kv heads, tokens, head_dim]
        pairs = pairs[:, None, :, first % size : first % size + end - first]
        key, value = pairs[0], pairs[-1]
        mask, biased = None, spec.soft_cap or spec.alibi_slopes or spec.sinks or spec.bias_reach
        if len(query) > 1 or biased or spec.radius is not None:
            positions = torch.arange(first, end, device=query.device)
            distance = positions[start - first :][: len(query), None] - positions
            visible = (distance >= 0) | spec.bidirectional
            if spec.radius is not None:
                visible &= distance.abs() <= spec.radius
            mask = visible & (positions >= torch.as_tensor(firsts, device=query.device)[:, None])
            if biased:
                return self._attend_with_bias(query, key[0], value[0], mask, distance, weights)
        return F.scaled_dot_product_attention(
            query.transpose(0, 1)[None], key, value, mask, scale=spec.scale, enable_gqa=True
        )[0].transpose(0, 1)

    def _attend_with_bias(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor,
        distance: Tensor,
        weights: AttentionWeights,
    ) -> Tensor:
        spec = self.spec
        grouped = query.unflatten(1, (spec.num_kv_heads, -1)).float()
        scores = torch.einsum("qhgd,hkd->hgqk", grouped, key.float()) * spec.scale
        if spec.soft_cap:
            scores = (scores / spec.soft_cap).tanh() * spec.soft_cap
        if spec.alibi_slopes:
            slopes = scores.new_tensor(spec.alibi_slopes).view(spec.num_kv_heads, -1, 1, 1)
            scores -= slopes * distance
        if weights.relative_bias is not None:
            columns = spec.bias_reach - distance.clamp(-spec.bias_reach, spec.bias_reach)
            scores += weights.relative_bias[:, columns].view_as(scores)
        shares = scores.masked_fill_(~mask, -torch.inf).softmax(-1)
        if weights.sinks is not None:  # The keys' share of the whole weight.
            totals = scores.logsumexp(-1, keepdim=True)
            shares *= (totals - weights.sinks.view(spec.num_kv_heads, -1, 1, 1)).sigmoid()
        return torch.einsum("hgqk,hkd->qhgd", shares, value.float()).flatten(1, 2).to(query.dtype)


def prepare_heads(
    spec: AttentionSpec, rope: Tensor | None, rows: Tensor | None, x: Tensor, gains: Tensor | None
) -> Tensor:
    """The norm and RoPE of queries or keys, [tokens, heads, head_dim], by `rows` of the table."""
    if spec.qk_norm_eps and gains is not None:
        x = rms_norm(x, gains, spec.qk_norm_eps)
    if rope is None:
        return x
    cos, sin = rope[rows, None].chunk(2, dim=-1)
    return rotate(x, cos, sin, spec.rotary_interleaved)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """RoPE on the first features of `x`, two for each angle."""
    half = cos.shape[-1]
    rotary, rest = x.float().split([2 * half, x.shape[-1] - 2 * half], dim=-1)
    axis = -1 if interleaved else -2
    low, high = rotary.unflatten(-1, (half, 2) if interleaved else (2, half)).unbind(axis)
    rotated = torch.stack([low * cos - high * sin, high * cos + low * sin], axis).flatten(-2)
    return torch.cat([rotated, rest], -1).to(x.dtype)
