"""Attention for requests that bring one token. Long sequences are split to balance the load."""

from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from vllm_kernels_triton.attention.store import as_cached, load_heads, rescaled, store_pair
from vllm_kernels_triton.attention.tiles import NO_PEAK, attend_tiles, cap_scores
from vllm_kernels_triton.launch import arrives_last, await_inputs, start_next

PIECE_WORDS = tl.constexpr(8)


def plan_pieces(
    tokens: np.ndarray,
    rows: np.ndarray,
    firsts: np.ndarray,
    positions: np.ndarray,
    keys: int,
    least: int,
    extra: int,
) -> np.ndarray:
    """Cut each request's cached keys into pieces, longest first: at most `extra` more in all.

    A piece is (token, row, first key, end, position, parts, first part, part). Only split requests
    number their parts, so those stay below `2 * extra`.
    """
    tile_ranges = np.array([firsts, positions + (keys - 1)], np.int32) // keys
    requests, cuts = _cut_tiles(tile_ranges.tobytes(), keys, least, extra)
    pieces = cuts.copy()
    columns = np.array([tokens, rows, firsts, positions, positions], np.int32)
    pieces[:, :5] = columns.take(requests, axis=1).T
    np.maximum(pieces[:, 2], cuts[:, 2], out=pieces[:, 2])
    np.minimum(pieces[:, 3], cuts[:, 3], out=pieces[:, 3])
    return pieces


@lru_cache(16)
def _cut_tiles(ranges: bytes, keys: int, least: int, extra: int) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's request, and its words as far as the requests' ranges of tiles settle them.

    Steps share the result until a request enters another tile.
    """
    first_tiles, end_tiles = np.frombuffer(ranges, np.int32).reshape(2, -1)
    tiles = end_tiles - first_tiles
    most = max(-(-least // keys), -(-int(tiles.sum()) // extra))
    requests = np.arange(len(tiles))
    cuts = np.zeros((len(tiles), PIECE_WORDS.value), np.int32)
    cuts[:, 2], cuts[:, 3], cuts[:, 5] = first_tiles * keys, end_tiles * keys, 1
    if tiles.max(initial=0) > most:
        parts = np.maximum(-(-tiles // most), 1)
        numbered = parts * (parts > 1)
        cuts[:, 5], cuts[:, 6] = parts, numbered.cumsum() - numbered
        requests, cuts = requests.repeat(parts), cuts.repeat(parts, axis=0)
        part = np.arange(len(cuts)) - (parts.cumsum() - parts)[requests]
        first_tiles, tiles, parts = first_tiles[requests], tiles[requests], cuts[:, 5]
        cuts[:, 2] = (first_tiles + tiles * part // parts) * keys
        cuts[:, 3] = (first_tiles + tiles * (part + 1) // parts) * keys
        cuts[:, 7] = cuts[:, 6] + part
    order = (cuts[:, 2] - cuts[:, 3]).argsort()
    return requests[order], cuts.take(order, axis=0)


@triton.jit
def decode(
    qkv: tl.tensor,
    cache: tl.tensor,
    rope: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    pieces: tl.tensor,
    part_outs: tl.tensor,
    part_weights: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROTARY: tl.constexpr,
    PAIRED: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    slopes: tl.tensor,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one piece for one key head. Given `slots`, it also stores the new token."""
    start_next(EARLY)
    piece, head = pieces + tl.program_id(0) // KV_HEADS * PIECE_WORDS, tl.program_id(0) % KV_HEADS
    token, row = tl.load(piece).to(tl.int64), tl.load(piece + 1).to(tl.int64)
    first, end, position = tl.load(piece + 2), tl.load(piece + 3), tl.load(piece + 4)
    parts, first_part, part = tl.load(piece + 5), tl.load(piece + 6), tl.load(piece + 7)
    await_inputs(EARLY)
    if parts == 0:
        return

    group: tl.constexpr = HEADS // KV_HEADS
    members = tl.arange(0, max(16, GROUP_WIDTH))[:, None]
    features = tl.arange(0, WIDTH)[None, :]
    qkv += token * ((HEADS + 2 * KV_HEADS) * DIM)
    queries = qkv + (head * group + members) * DIM
    query = load_heads(
        queries, members < group, q_norm, rope, position, DIM, WIDTH, ROTARY, PAIRED, EPS
    )

    # The last piece starts from the new token, which the cache may not have yet.
    is_last = end + tl.zeros([1, 1], tl.int32) == position
    own = qkv + (HEADS + head + tl.zeros([1, 1], tl.int32)) * DIM
    key = load_heads(own, is_last, k_norm, rope, position, DIM, WIDTH, ROTARY, PAIRED, EPS)
    value = tl.load(own + KV_HEADS * DIM + features, is_last & (features < DIM), other=0)
    key, value = as_cached(key, cache, scales, 0), as_cached(value, cache, scales, 1)
    query = rescaled(query, scales, 0)
    if slots is not None:
        slot = tl.load(slots + token)
        store_pair(cache, slot, head, is_last & (features < DIM), key, value, KV_HEADS, BLOCK, DIM)
    score = cap_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), CAP) * SCALE
    if slopes is not None:
        slopes = tl.load(slopes + head * group + members, members < group, other=0)
    state = (
        value.to(tl.float32).broadcast_to(query.shape),
        tl.where(is_last.reshape(1), score, NO_PEAK),
        is_last.reshape(1).to(tl.float32).broadcast_to(score.shape),
    )
    result, peak, total = attend_tiles(
        state, query, None, cache, None, table + row * COLUMNS, head,
        first // KEYS * KEYS, end, first, end,
        KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, True, CAP, slopes, position,
    )  # fmt: skip
    result = rescaled(result / total[:, None], scales, 1)

    out += (token * HEADS + head * group) * DIM
    if parts == 1:
        tl.store(out + members * DIM + features, result, (members < group) & (features < DIM))
    else:
        lines = part * HEADS + head * group + members
        tl.store(part_outs + lines * WIDTH + features, result, members < group)
        tl.store(part_weights + lines, (peak + tl.log2(total))[:, None], members < group)
        if arrives_last(counters + first_part * KV_HEADS + head, parts):
            line = first_part * HEADS + head * group
            _merge(
                part_outs + line * WIDTH, part_weights + line, out, parts,
                HEADS, group, GROUP_WIDTH, DIM, WIDTH,
            )  # fmt: skip


@triton.jit
def _merge(
    outs: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    run: tl.constexpr = max(1, 32 // GROUP_WIDTH)
    members, features = tl.arange(0, GROUP_WIDTH), tl.arange(0, WIDTH)
    result = tl.zeros([GROUP_WIDTH, WIDTH], tl.float32)
    peak, total = tl.full([GROUP_WIDTH], NO_PEAK, tl.float32), tl.zeros([GROUP_WIDTH], tl.float32)
    for done in tl.range(0, parts, run, num_stages=1):
        part = done + tl.arange(0, run)[:, None]
        lines, mask = part * HEADS + members[None, :], (part < parts) & (members < GROUP)[None, :]
        logs = tl.load(log_weights + lines, mask, other=float("-inf"), cache_modifier=".cg")
        places = outs + lines[:, :, None] * WIDTH + features[None, None, :]
        values = tl.load(places, mask[:, :, None], other=0, cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(logs, 0))
        weights, fade = tl.exp2(logs - higher[None, :]), tl.exp2(peak - higher)
        result = result * fade[:, None] + tl.sum(values * weights[:, :, None], 0)
        peak, total = higher, total * fade + tl.sum(weights, 0)
    mask = (members < GROUP)[:, None] & (features < DIM)[None, :]
    tl.store(out + members[:, None] * DIM + features[None, :], result / total[:, None], mask)
