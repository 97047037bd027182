"""Dual-chunk attention to every key.

`queries` is [tokens, 3, heads, head_dim]: for keys 0 chunks back, 1, and 2 or more.
"""

import triton
import triton.language as tl

from vllm_kernels_triton.attention.decode import SPLIT_WORDS, store_split
from vllm_kernels_triton.attention.prefill import Q_TILE_WORDS
from vllm_kernels_triton.attention.store import load_heads
from vllm_kernels_triton.attention.tiles import INITIAL_MAX, attend_tiles
from vllm_kernels_triton.launch import pdl_launch_dependents, pdl_wait

HEADS_PER_PROGRAM = tl.constexpr(8)


@triton.jit
def key_range(position: tl.tensor, back: tl.tensor, CHUNK: tl.constexpr) -> tl.tuple:
    """The keys that are `back` chunks before a query's, as if that chunk were whole."""
    first = (position // CHUNK - back) * CHUNK
    return tl.where(back == 2, 0, first), first + CHUNK


@triton.jit
def kinds(position: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """How many of a query's three forms have any keys."""
    return tl.minimum(position // CHUNK + 1, 3)


@triton.jit
def no_keys(QUERIES: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    row_max, total = tl.full([QUERIES], INITIAL_MAX, tl.float32), tl.zeros([QUERIES], tl.float32)
    return tl.zeros([QUERIES, WIDTH], tl.float32), row_max, total


@triton.jit
def rotate_queries(
    qkv: tl.tensor,
    rope: tl.tensor,
    positions: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTARY: tl.constexpr,
    REACH: tl.constexpr,
    CHUNK: tl.constexpr,
    TRAINED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Scales and further rotates queries that are already rotated for their own chunk."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM)[:, None]
    features, position = tl.arange(0, WIDTH)[None, :], tl.load(positions + token)
    sources, gain = qkv + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM, 1.0
    if TRAINED:
        gain = 1 + 0.1 * tl.log(tl.maximum((position + 1) / TRAINED, 1.0))
    for back in range(kinds(position, CHUNK)):
        further = tl.minimum(back * CHUNK, REACH - 1 - position % CHUNK)
        x = load_heads(sources, heads < HEADS, None, rope, further, DIM, WIDTH, ROTARY, False, 0)
        places = queries + ((token * 3 + back) * HEADS + heads) * DIM + features
        tl.store(places, x.to(tl.float32) * gain, (heads < HEADS) & (features < DIM))


@triton.jit
def chunked_decode(
    queries: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    splits: tl.tensor,
    partial_outs: tl.tensor,
    partial_lse: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `decode`, but the new token is in the cache, and a split gives its sequence's length."""
    pdl_launch_dependents(PDL)
    split, head = splits + tl.program_id(0) // KV_HEADS * SPLIT_WORDS, tl.program_id(0) % KV_HEADS
    token, row = tl.load(split).to(tl.int64), tl.load(split + 1).to(tl.int64)
    first, end, position = tl.load(split + 2), tl.load(split + 3), tl.load(split + 4) - 1
    num_splits, first_partial, partial = tl.load(split + 5), tl.load(split + 6), tl.load(split + 7)
    pdl_wait(PDL)
    if num_splits == 0:
        return

    group: tl.constexpr = HEADS // KV_HEADS
    members, features = tl.arange(0, max(16, GROUP_WIDTH))[:, None], tl.arange(0, WIDTH)[None, :]
    mask, cells = (members < group) & (features < DIM), members * DIM + features
    state = no_keys(max(16, GROUP_WIDTH), WIDTH)
    for back in range(kinds(position, CHUNK)):
        query = tl.load(
            queries + ((token * 3 + back) * HEADS + head * group) * DIM + cells, mask, 0
        )
        low, high = key_range(position, back, CHUNK)
        low, high = tl.maximum(low, first), tl.minimum(high, end)
        state = attend_tiles(
            state, query, None, cache, None, table + row * TABLE_WIDTH, head, low, high, low, high,
            KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, True, 0, None, 0,
        )  # fmt: skip
    result, row_max, total = state
    result /= total[:, None]

    store_split(
        result, row_max, total, out, partial_outs, partial_lse, counters,
        token, head, members, features, num_splits, first_partial, partial,
        HEADS, KV_HEADS, GROUP_WIDTH, DIM, WIDTH,
    )  # fmt: skip


@triton.jit
def chunked_prefill(
    queries: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    q_tiles: tl.tensor,
    q_tile_count: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """As `prefill`. No query tile crosses the end of a chunk."""
    pdl_wait(PDL)
    head, kv_head = tl.program_id(0), tl.program_id(0) // (HEADS // KV_HEADS)
    members, features = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    for number in range(tl.program_id(1), tl.load(q_tile_count), tl.num_programs(1)):
        q_tile = q_tiles + number * Q_TILE_WORDS
        token, row = tl.load(q_tile).to(tl.int64), tl.load(q_tile + 1).to(tl.int64)
        start, count = tl.load(q_tile + 2), tl.load(q_tile + 3)
        mask, blocks = (members < count)[:, None] & (features < DIM), table + row * TABLE_WIDTH
        own = queries + (token * 3 * HEADS + head) * DIM
        cells = members[:, None] * (3 * HEADS * DIM) + features
        edge, end = start // KEYS * KEYS, start + count
        state = attend_tiles(
            no_keys(QUERIES, WIDTH), tl.load(own + cells, mask, 0), start + members,
            cache, None, blocks, kv_head, edge, end, 0, end,
            KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, True, 0, None, 0,
        )  # fmt: skip
        for back in range(kinds(start, CHUNK)):
            low, high = key_range(start, back, CHUNK)
            state = attend_tiles(
                state, tl.load(own + back * (HEADS * DIM) + cells, mask, 0), None,
                cache, None, blocks, kv_head, low, tl.minimum(high, edge), 0, end,
                KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, False, 0, None, 0,
            )  # fmt: skip
        places = out + (token * HEADS + head) * DIM + (members[:, None] * (HEADS * DIM) + features)
        tl.store(places, state[0] / state[2][:, None], mask)
