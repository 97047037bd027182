"""From a step's raw queries and keys to normalized, rotated ones, and into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from vllm.api import AttentionSpec, AttentionWeights, BatchLayout
from vllm_kernels_triton.activation_quant import max_value
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.tuning import Tuning

_BLOCK_H, _LEAST_FEATURES = 8, 1024  # For a program.


@triton.jit
def load_heads(
    heads: tl.tensor,
    present: tl.tensor,
    norm: tl.tensor,
    rope: tl.tensor,
    position: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
) -> tl.tensor:
    """One token's heads, [n, WIDTH], from their addresses [n, 1]. `norm` and `rope` may be None.

    If `INTERLEAVED`, RoPE rotates neighbouring features together.
    """
    features = tl.arange(0, WIDTH)[None, :]
    inside = features < DIM
    x = tl.load(heads + features, present & inside, other=0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + EPS)
        x *= scale * tl.load(norm + features, inside, other=0)
    if rope is not None:
        half: tl.constexpr = ROTARY // 2
        rotary, partners = (
            features < ROTARY,
            (features ^ 1 if INTERLEAVED else features + half) % ROTARY,
        )
        other = tl.load(heads + partners, present & rotary, other=0).to(tl.float32)
        if norm is not None:
            other *= scale * tl.load(norm + partners)
        angles = (
            rope
            + position.to(tl.int64) * ROTARY
            + (features // 2 if INTERLEAVED else features) % half
        )
        cos, sin = tl.load(angles, rotary, other=1), tl.load(angles + half, rotary, other=0)
        x = x * cos + other * tl.where(
            features % 2 == 0 if INTERLEAVED else features < half, -sin, sin
        )
    return x.to(heads.dtype.element_ty)


@triton.jit
def normalized(x: tl.tensor, DIM: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    """An RMSNorm with no gains, on heads that are padded with zeros."""
    wide = x.to(tl.float32)
    return (wide * tl.rsqrt(tl.sum(wide * wide, 1, keep_dims=True) / DIM + EPS)).to(x.dtype)


@triton.jit
def as_cached(x: tl.tensor, cache: tl.tensor, scales: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """Keys (KIND 0) or values (1) in an 8-bit cache's type and units. `scales` may be None."""
    if scales is not None:
        most: tl.constexpr = max_value(cache.dtype.element_ty)
        x = tl.clamp(x.to(tl.float32) / tl.load(scales + KIND), -most, most)
        x = x.to(cache.dtype.element_ty)
    return x


@triton.jit
def rescaled(x: tl.tensor, scales: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A query takes on the keys' scale, and a result the values'."""
    if scales is not None:
        x = (x.to(tl.float32) * tl.load(scales + KIND)).to(x.dtype)
    return x


@triton.jit
def store_pair(
    cache: tl.tensor,
    slot: tl.tensor,
    heads: tl.tensor,
    mask: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    KV_HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    line = ((slot // BLOCK).to(tl.int64) * KV_HEADS + heads) * (2 * BLOCK) + slot % BLOCK
    places = cache + line * DIM + tl.arange(0, key.shape[1])[None, :]
    tl.store(places, key, mask)
    tl.store(places + BLOCK * DIM, value, mask)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK_H: tl.constexpr,
    KV_PARTS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `BLOCK_H` query heads of a token, or `BLOCK_H` of its KV heads, in place."""
    pdl_launch_dependents(PDL)
    query_tiles: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    kv_tiles: tl.constexpr = (KV_HEADS + BLOCK_H - 1) // BLOCK_H
    head_tiles: tl.constexpr = query_tiles + min(KV_PARTS, 1) * kv_tiles
    token, head_tile = tl.program_id(0) // head_tiles, tl.program_id(0) % head_tiles
    position, slot = tl.load(positions + token), tl.load(slots + token)
    pdl_wait(PDL)
    qkv += token.to(tl.int64) * ((HEADS + KV_PARTS * KV_HEADS) * DIM)
    features = tl.arange(0, WIDTH)[None, :]
    is_query = head_tile < query_tiles
    heads = (
        tl.where(is_query, head_tile, head_tile - query_tiles) * BLOCK_H
        + tl.arange(0, BLOCK_H)[:, None]
    )
    present = heads < tl.where(slot < 0, 0, tl.where(is_query, HEADS, KV_HEADS))
    mask = present & (features < DIM)
    starts = qkv + (heads + tl.where(is_query, 0, HEADS)) * DIM
    if is_query:
        x = load_heads(
            starts, present, q_norm, rope, position, DIM, WIDTH, ROTARY, INTERLEAVED, EPS
        )
    else:
        values = starts + (KV_PARTS - 1) * KV_HEADS * DIM + features
        if VALUE_NORM:
            value = normalized(tl.load(values, mask, other=0), DIM, EPS)
        else:
            value = tl.load(values, mask)
        x = load_heads(
            starts, present, k_norm, rope, position, DIM, WIDTH, ROTARY, INTERLEAVED, EPS
        )
        key, value = as_cached(x, cache, scales, 0), as_cached(value, cache, scales, 1)
        store_pair(cache, slot, heads, mask, key, value, KV_HEADS, BLOCK, DIM)
    tl.debug_barrier()  # Threads read each other's features.
    tl.store(starts + features, x, mask)


def store_step(
    spec: AttentionSpec,
    tuning: Tuning,
    qkv: Tensor,
    weights: AttentionWeights,
    cache: Tensor,
    layout: BatchLayout,
) -> None:
    """Write a step's keys and values to the cache. Its queries and keys are prepared in place."""
    parts = spec.kv_parts(qkv)
    kv_heads = spec.num_kv_heads if parts else 0
    width = max(16, triton.next_power_of_2(spec.head_dim))
    heads = max(_BLOCK_H, _LEAST_FEATURES // width)
    programs = triton.cdiv(spec.num_heads, heads) + triton.cdiv(kv_heads, heads)
    rotate_and_store[(len(qkv) * programs,)](
        qkv,
        cache,
        weights.rope,
        weights.q_norm,
        weights.k_norm,
        weights.cache_scales,
        weights.rope_rows if spec.rope_rows else layout.positions,
        layout.slots,
        HEADS=spec.num_heads,
        KV_HEADS=spec.num_kv_heads,
        DIM=spec.head_dim,
        WIDTH=width,
        BLOCK=spec.block_size,
        ROTARY=spec.rotary_dim,
        INTERLEAVED=spec.rotary_interleaved,
        EPS=spec.qk_norm_eps,
        BLOCK_H=heads,
        KV_PARTS=parts,
        VALUE_NORM=spec.value_norm,
        num_warps=max(2, width // 128),
        **tuning.launch,
    )
