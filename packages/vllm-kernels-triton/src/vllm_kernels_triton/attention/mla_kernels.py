"""The kernels of absorbed MLA. A token's cache entry is its latent, then its key's RoPE part."""

import triton
import triton.language as tl

from vllm_kernels_triton.attention.decode import SPLIT_WORDS
from vllm_kernels_triton.attention.store import as_cached, load_heads, rescaled
from vllm_kernels_triton.attention.tiles import INITIAL_MAX
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait

MERGE_WORDS = tl.constexpr(3)
_MERGED = tl.constexpr(4096)  # Numbers that a program merges at a time.


@triton.jit
def mla_store(
    qkv: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor,
    norm: tl.tensor,
    scales: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    QUERIES_SIZE: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    token = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    pdl_wait(PDL)
    own, real = qkv + token * (QUERIES_SIZE + LATENT + ROTARY) + QUERIES_SIZE, slot >= 0
    latent = load_heads(own, real, norm, None, position, LATENT, LATENT, 0, False, EPS)
    end = load_heads(
        own + LATENT, real, None, rope, position, ROTARY, ROTARY, ROTARY, INTERLEAVED, 0
    )
    line = cache + slot * (LATENT + ROTARY)
    tl.store(line + tl.arange(0, LATENT)[None, :], as_cached(latent, cache, scales, 0), real)
    tl.store(line + LATENT + tl.arange(0, ROTARY)[None, :], as_cached(end, cache, scales, 0), real)


@triton.jit
def mla_attention(
    qkv: tl.tensor,
    heads: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    rope: tl.tensor,
    table: tl.tensor,
    splits: tl.tensor,
    partial_outs: tl.tensor,
    partial_lse: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes `ROWS` query heads of a split's tokens: those from its position to its end.

    `heads`, [tokens, HEADS, LATENT], brings the queries and takes the results. They are too few to
    fill the left side of an MMA, so both matmuls are transposed.
    """
    pdl_launch_dependents(PDL)
    programs: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    split = splits + tl.program_id(0) // programs * SPLIT_WORDS
    token, row = tl.load(split).to(tl.int64), tl.load(split + 1).to(tl.int64)
    first, end, position = tl.load(split + 2), tl.load(split + 3), tl.load(split + 4)
    num_splits, partial = tl.load(split + 5), tl.load(split + 7)
    pdl_wait(PDL)
    if num_splits == 0:
        return

    members = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    steps, present = members // HEADS, members < tl.maximum(end - position, 1) * HEADS
    features, lines = tl.arange(0, LATENT)[None, :], (token * HEADS + members)[:, None]
    query = tl.load(heads + lines * LATENT + features, present[:, None], other=0)
    ends = qkv + (token + steps) * (HEADS * DIM + LATENT + ROTARY) + (members % HEADS + 1) * DIM
    positions = position + tl.where(present, steps, 0)
    q_rope = load_heads(
        (ends - ROTARY)[:, None], present[:, None], None, rope, positions[:, None],
        ROTARY, ROTARY, ROTARY, INTERLEAVED, 0,
    )  # fmt: skip
    query, q_rope = rescaled(query, scales, 0), rescaled(q_rope, scales, 0)

    result = tl.zeros([LATENT, ROWS], tl.float32)
    row_max, total = tl.full([ROWS], INITIAL_MAX, tl.float32), tl.zeros([ROWS], tl.float32)
    for tile in range(first, end, KEYS):
        keys = tile + tl.arange(0, KEYS)[:, None]
        if BLOCK % KEYS == 0:
            page = tl.load(table + row * TABLE_WIDTH + tile // BLOCK)
        else:
            page = tl.load(table + row * TABLE_WIDTH + keys // BLOCK, keys < end, other=0)
        line = cache + (page.to(tl.int64) * BLOCK + keys % BLOCK) * (LATENT + ROTARY)
        latents = tl.load(line + features, keys < end, other=0.0).to(query.dtype)
        k_rope = tl.load(line + LATENT + tl.arange(0, ROTARY)[None, :], keys < end, other=0.0)
        scores = tl.dot(k_rope.to(query.dtype), q_rope.T, input_precision="ieee")
        scores = tl.dot(latents, query.T, scores, input_precision="ieee") * SCALE
        scores = tl.where(keys <= positions[None, :], scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        weights, rescale = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(weights, 0)
        result *= rescale[None, :]
        result = tl.dot(latents.T, weights.to(latents.dtype), result, input_precision="ieee")
    result = rescaled(result / total[None, :], scales, 0).T

    if num_splits == 1:
        tl.store(heads + lines * LATENT + features, result, present[:, None])
    else:
        places = partial * HEADS + members
        tl.store(partial_outs + places[:, None] * LATENT + features, result, present[:, None])
        tl.store(partial_lse + places, row_max + tl.log2(total), present)


@triton.jit
def mla_merge(
    merges: tl.tensor,
    partial_outs: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A merge is (token, splits, first partial). A program takes WIDTH of a head."""
    pdl_launch_dependents(PDL)
    merge, head = merges + tl.program_id(0) * MERGE_WORDS, tl.program_id(1)
    token, num_splits, first = tl.load(merge).to(tl.int64), tl.load(merge + 1), tl.load(merge + 2)
    pdl_wait(PDL)
    if num_splits == 0:
        return
    features, result = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    row_max, total = tl.full([1], INITIAL_MAX, tl.float32), tl.zeros([1], tl.float32)
    for done in range(0, num_splits, _MERGED // WIDTH):
        partial = done + tl.arange(0, _MERGED // WIDTH)[:, None]
        places = (first + partial) * HEADS + head
        lses = tl.load(partial_lse + places, partial < num_splits, other=float("-inf"))
        values = tl.load(
            partial_outs + places * LATENT + features[None, :], partial < num_splits, other=0
        )
        new_max = tl.maximum(row_max, tl.max(lses, 0))
        weights, rescale = tl.exp2(lses - new_max), tl.exp2(row_max - new_max)
        result = result * rescale + tl.sum(values * weights, 0)
        row_max, total = new_max, total * rescale + tl.sum(weights, 0)
    tl.store(out + (token * HEADS + head) * LATENT + features, result / total)
