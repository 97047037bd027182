"""Attention in the latents' space. A line of the cache is a latent, then the end of its key."""

import triton
import triton.language as tl

from vllm_kernels_triton.attention.decode import PIECE_WORDS
from vllm_kernels_triton.attention.store import as_cached, load_heads, rescaled
from vllm_kernels_triton.attention.tiles import NO_PEAK
from vllm_kernels_triton.launch import await_inputs, start_next

SPLIT_WORDS = tl.constexpr(3)
_MERGED = tl.constexpr(4096)  # Numbers that a program merges at a time.


@triton.jit
def store_latents(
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
    PAIRED: tl.constexpr,
    EPS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    start_next(EARLY)
    token = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64)
    position, slot = tl.load(positions + token), tl.load(slots + token).to(tl.int64)
    await_inputs(EARLY)
    own, real = qkv + token * (QUERIES_SIZE + LATENT + ROTARY) + QUERIES_SIZE, slot >= 0
    latent = load_heads(own, real, norm, None, position, LATENT, LATENT, 0, False, EPS)
    end = load_heads(own + LATENT, real, None, rope, position, ROTARY, ROTARY, ROTARY, PAIRED, 0)
    line = cache + slot * (LATENT + ROTARY)
    tl.store(line + tl.arange(0, LATENT)[None, :], as_cached(latent, cache, scales, 0), real)
    tl.store(line + LATENT + tl.arange(0, ROTARY)[None, :], as_cached(end, cache, scales, 0), real)


@triton.jit
def attend_latents(
    qkv: tl.tensor,
    heads: tl.tensor,
    cache: tl.tensor,
    scales: tl.tensor,
    rope: tl.tensor,
    table: tl.tensor,
    pieces: tl.tensor,
    part_outs: tl.tensor,
    part_weights: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRED: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes `ROWS` query heads of a piece's tokens: those from its position to its end.

    `heads`, [tokens, HEADS, LATENT], brings the queries and takes the results. They are too few to
    fill the left side of a matrix unit, so both products are transposed.
    """
    start_next(EARLY)
    programs: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    piece = pieces + tl.program_id(0) // programs * PIECE_WORDS
    token, row = tl.load(piece).to(tl.int64), tl.load(piece + 1).to(tl.int64)
    first, end, position = tl.load(piece + 2), tl.load(piece + 3), tl.load(piece + 4)
    parts, part = tl.load(piece + 5), tl.load(piece + 7)
    await_inputs(EARLY)
    if parts == 0:
        return

    members = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    steps, present = members // HEADS, members < tl.maximum(end - position, 1) * HEADS
    features, lines = tl.arange(0, LATENT)[None, :], (token * HEADS + members)[:, None]
    query = tl.load(heads + lines * LATENT + features, present[:, None], other=0)
    ends = qkv + (token + steps) * (HEADS * DIM + LATENT + ROTARY) + (members % HEADS + 1) * DIM
    positions = position + tl.where(present, steps, 0)
    query_end = load_heads(
        (ends - ROTARY)[:, None], present[:, None], None, rope, positions[:, None],
        ROTARY, ROTARY, ROTARY, PAIRED, 0,
    )  # fmt: skip
    query, query_end = rescaled(query, scales, 0), rescaled(query_end, scales, 0)

    result = tl.zeros([LATENT, ROWS], tl.float32)
    peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    for tile in range(first, end, KEYS):
        keys = tile + tl.arange(0, KEYS)[:, None]
        if BLOCK % KEYS == 0:
            page = tl.load(table + row * COLUMNS + tile // BLOCK)
        else:
            page = tl.load(table + row * COLUMNS + keys // BLOCK, keys < end, other=0)
        line = cache + (page.to(tl.int64) * BLOCK + keys % BLOCK) * (LATENT + ROTARY)
        latents = tl.load(line + features, keys < end, other=0.0).to(query.dtype)
        key_ends = tl.load(line + LATENT + tl.arange(0, ROTARY)[None, :], keys < end, other=0.0)
        scores = tl.dot(key_ends.to(query.dtype), query_end.T, input_precision="ieee")
        scores = tl.dot(latents, query.T, scores, input_precision="ieee") * SCALE
        scores = tl.where(keys <= positions[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp2(scores - higher[None, :]), tl.exp2(peak - higher)
        peak, total = higher, total * fade + tl.sum(weights, 0)
        result *= fade[None, :]
        result = tl.dot(latents.T, weights.to(latents.dtype), result, input_precision="ieee")
    result = rescaled(result / total[None, :], scales, 0).T

    if parts == 1:
        tl.store(heads + lines * LATENT + features, result, present[:, None])
    else:
        places = part * HEADS + members
        tl.store(part_outs + places[:, None] * LATENT + features, result, present[:, None])
        tl.store(part_weights + places, peak + tl.log2(total), present)


@triton.jit
def merge_latents(
    splits: tl.tensor,
    part_outs: tl.tensor,
    part_weights: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    WIDTH: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A request that was split is (token, parts, first part). A program takes WIDTH of a head."""
    start_next(EARLY)
    split, head = splits + tl.program_id(0) * SPLIT_WORDS, tl.program_id(1)
    token, parts, first = tl.load(split).to(tl.int64), tl.load(split + 1), tl.load(split + 2)
    await_inputs(EARLY)
    if parts == 0:
        return
    features, result = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH), tl.zeros([WIDTH], tl.float32)
    peak, total = tl.full([1], NO_PEAK, tl.float32), tl.zeros([1], tl.float32)
    for done in range(0, parts, _MERGED // WIDTH):
        part = done + tl.arange(0, _MERGED // WIDTH)[:, None]
        places = (first + part) * HEADS + head
        logs = tl.load(part_weights + places, part < parts, other=float("-inf"))
        values = tl.load(part_outs + places * LATENT + features[None, :], part < parts, other=0)
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - higher), tl.exp2(peak - higher)
        result = result * fade + tl.sum(values * weights, 0)
        peak, total = higher, total * fade + tl.sum(weights, 0)
    tl.store(out + (token * HEADS + head) * LATENT + features, result / total)
