"""Prefill attention: for requests with several tokens, over whatever the cache already holds."""

import numpy as np
import triton
import triton.language as tl

from vllm_kernels_triton.attention.store import rescaled
from vllm_kernels_triton.attention.tiles import INITIAL_MAX, LOG2_E, add_sinks, attend_tiles
from vllm_kernels_triton.launch import pdl_wait

Q_TILE_WORDS = tl.constexpr(4)


def plan_q_tiles(
    tokens: np.ndarray, rows: np.ndarray, starts: np.ndarray, counts: np.ndarray, queries: int
) -> np.ndarray:
    """Cut requests into query tiles of (token, row, position, count).

    Requests stay together, to share their keys in the GPU's cache. The longest go first.
    """
    order = np.argsort(-starts - counts)
    requests = np.stack([tokens, rows, starts, counts], axis=1)[order]
    sizes = -(-requests[:, 3] // queries)
    q_tiles = requests.repeat(sizes, axis=0)
    done = (sizes.cumsum().repeat(sizes) - 1 - np.arange(len(q_tiles))) * queries
    q_tiles[:, 0] += done
    q_tiles[:, 2] += done
    q_tiles[:, 3] = np.minimum(q_tiles[:, 3] - done, queries)
    return q_tiles


@triton.jit
def prefill(
    qkv: tl.tensor,
    cache: tl.tensor,
    descriptor: tl.tensor_descriptor,
    scales: tl.tensor,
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
    WINDOW: tl.constexpr,
    BIDIRECTIONAL: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    slopes: tl.tensor,
    sinks: tl.tensor,
    CHUNKED: tl.constexpr,
    KV_PARTS: tl.constexpr,
    token_positions: tl.tensor,
    RADIUS: tl.constexpr,
    bias: tl.tensor,
    REACH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one query head of one tile, or of several if the grid is too small."""
    pdl_wait(PDL)
    head = tl.program_id(0)
    if slopes is not None:
        slopes = tl.load(slopes + head)
    if bias is not None:
        bias += head * (2 * REACH + 1)
    members, features = tl.arange(0, QUERIES), tl.arange(0, WIDTH)[None, :]
    for number in range(tl.program_id(1), tl.load(q_tile_count), tl.num_programs(1)):
        q_tile = q_tiles + number * Q_TILE_WORDS
        token, row = tl.load(q_tile).to(tl.int64), tl.load(q_tile + 1).to(tl.int64)
        start, count = tl.load(q_tile + 2), tl.load(q_tile + 3)
        mask = (members < count)[:, None] & (features < DIM)
        stride: tl.constexpr = (HEADS + KV_PARTS * KV_HEADS) * DIM
        queries = qkv + token * stride + head * DIM + (members[:, None] * stride + features)
        query = rescaled(tl.load(queries, mask, other=0), scales, 0)
        state = (
            tl.zeros([QUERIES, WIDTH], tl.float32),
            tl.full([QUERIES], INITIAL_MAX, tl.float32),
            tl.zeros([QUERIES], tl.float32),
        )
        if sinks is not None:
            sink = tl.load(sinks + head) * LOG2_E + tl.zeros([QUERIES], tl.float32)
            if slopes is not None:  # They count from the tile's first query.
                sink += slopes * SCALE * members
            state = add_sinks(state, sink)
        if BIDIRECTIONAL:  # Each query sees what the request's last does.
            positions, end = tl.zeros_like(members) + (start - 1), start
        else:
            positions, end = start + members, start + count
        blocks, kv_head = table + row * TABLE_WIDTH, head // (HEADS // KV_HEADS)
        # Every query sees all of the tiles from `inner` to `edge`, so they need no mask.
        first, inner, edge = 0, 0, start // KEYS * KEYS
        if RADIUS is not None:  # Every tile needs a mask.
            own = tl.load(token_positions + token)
            positions, first = own + members, tl.maximum(own - RADIUS, 0)
            end = tl.minimum(own + count + RADIUS, end)
            edge = first // KEYS * KEYS
            inner = edge
        if WINDOW:
            if CHUNKED:
                first, common = start // WINDOW * WINDOW, (end - 1) // WINDOW * WINDOW
            else:
                first, common = tl.maximum(start + 1 - WINDOW, 0), tl.maximum(end - WINDOW, 0)
            inner = tl.minimum(tl.cdiv(common, KEYS) * KEYS, edge)
            state = attend_tiles(
                state, query, positions, cache, None, blocks, kv_head,
                first // KEYS * KEYS, inner, first, end,
                KV_HEADS, DIM, BLOCK, KEYS, SCALE, WINDOW, True, CAP, slopes, start, CHUNKED,
            )  # fmt: skip
        state = attend_tiles(
            state, query, positions, cache, descriptor, blocks, kv_head, inner, edge, first, end,
            KV_HEADS, DIM, BLOCK, KEYS, SCALE, WINDOW, False, CAP, slopes, start,
        )  # fmt: skip
        result, _, total = attend_tiles(
            state, query, positions, cache, None, blocks, kv_head, edge, end, first, end,
            KV_HEADS, DIM, BLOCK, KEYS, SCALE, WINDOW, True, CAP, slopes, start, CHUNKED,
            RADIUS, bias, REACH,
        )  # fmt: skip
        places = out + (token * HEADS + head) * DIM + (members[:, None] * (HEADS * DIM) + features)
        tl.store(places, rescaled(result / total[:, None], scales, 1), mask)
