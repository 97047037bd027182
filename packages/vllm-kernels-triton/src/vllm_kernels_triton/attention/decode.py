"""Decode attention. Long sequences are split along their keys, as in flash-decoding."""

from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from vllm_kernels_triton.attention.store import (
    as_cached,
    load_heads,
    normalized,
    rescaled,
    store_pair,
)
from vllm_kernels_triton.attention.tiles import (
    INITIAL_MAX,
    LOG2_E,
    add_sinks,
    attend_tiles,
    cap_scores,
)
from vllm_kernels_triton.launch import arrives_last, pdl_launch_dependents, pdl_wait

SPLIT_WORDS = tl.constexpr(8)


def plan_splits(
    tokens: np.ndarray,
    rows: np.ndarray,
    firsts: np.ndarray,
    positions: np.ndarray,
    keys: int,
    min_keys: int,
    extra: int,
) -> np.ndarray:
    """Cut each request's cached keys into splits, longest first: at most `extra` more in all.

    A split is (token, row, first key, end, position, its request's splits, their first partial,
    its own partial). Only requests with several splits number their partial results, so those stay
    below `2 * extra`.
    """
    tile_ranges = np.array([firsts, positions + (keys - 1)], np.int32) // keys
    requests, cuts = _split_tiles(tile_ranges.tobytes(), keys, min_keys, extra)
    splits = cuts.copy()
    columns = np.array([tokens, rows, firsts, positions, positions], np.int32)
    splits[:, :5] = columns.take(requests, axis=1).T
    np.maximum(splits[:, 2], cuts[:, 2], out=splits[:, 2])
    np.minimum(splits[:, 3], cuts[:, 3], out=splits[:, 3])
    return splits


@lru_cache(16)
def _split_tiles(
    ranges: bytes, keys: int, min_keys: int, extra: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each split's request, and its words as far as the requests' ranges of tiles settle them.

    Steps share the result until a request enters another tile.
    """
    first_tiles, end_tiles = np.frombuffer(ranges, np.int32).reshape(2, -1)
    tiles = end_tiles - first_tiles
    max_tiles = max(-(-min_keys // keys), -(-int(tiles.sum()) // extra))
    requests = np.arange(len(tiles))
    cuts = np.zeros((len(tiles), SPLIT_WORDS.value), np.int32)
    cuts[:, 2], cuts[:, 3], cuts[:, 5] = first_tiles * keys, end_tiles * keys, 1
    if tiles.max(initial=0) > max_tiles:
        num_splits = np.maximum(-(-tiles // max_tiles), 1)
        numbered = num_splits * (num_splits > 1)
        cuts[:, 5], cuts[:, 6] = num_splits, numbered.cumsum() - numbered
        requests, cuts = requests.repeat(num_splits), cuts.repeat(num_splits, axis=0)
        partial = np.arange(len(cuts)) - (num_splits.cumsum() - num_splits)[requests]
        first_tiles, tiles, num_splits = first_tiles[requests], tiles[requests], cuts[:, 5]
        cuts[:, 2] = (first_tiles + tiles * partial // num_splits) * keys
        cuts[:, 3] = (first_tiles + tiles * (partial + 1) // num_splits) * keys
        cuts[:, 7] = cuts[:, 6] + partial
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
    ROTARY: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    slopes: tl.tensor,
    sinks: tl.tensor,
    rope_rows: tl.tensor,
    KV_PARTS: tl.constexpr,
    VALUE_NORM: tl.constexpr,
    FROM_CACHE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program takes one split for one KV head. Given `slots`, it also stores the new token.

    If `FROM_CACHE`, the new token's key and value are there already, and may be nowhere else.
    """
    pdl_launch_dependents(PDL)
    split, head = splits + tl.program_id(0) // KV_HEADS * SPLIT_WORDS, tl.program_id(0) % KV_HEADS
    token, row = tl.load(split).to(tl.int64), tl.load(split + 1).to(tl.int64)
    first, end, position = tl.load(split + 2), tl.load(split + 3), tl.load(split + 4)
    num_splits, first_partial, partial = tl.load(split + 5), tl.load(split + 6), tl.load(split + 7)
    pdl_wait(PDL)
    if num_splits == 0:
        return
    rope_row = position
    if rope_rows is not None:
        rope_row = tl.load(rope_rows + token)

    group: tl.constexpr = HEADS // KV_HEADS
    members = tl.arange(0, max(16, GROUP_WIDTH))[:, None]
    features = tl.arange(0, WIDTH)[None, :]
    qkv += token * ((HEADS + KV_PARTS * KV_HEADS) * DIM)
    queries = qkv + (head * group + members) * DIM
    query = load_heads(
        queries, members < group, q_norm, rope, rope_row, DIM, WIDTH, ROTARY, INTERLEAVED, EPS
    )

    # The last split starts from the new token, which the cache may not have yet.
    is_last = end + tl.zeros([1, 1], tl.int32) == position
    if FROM_CACHE:
        block = tl.load(table + row * TABLE_WIDTH + position // BLOCK).to(tl.int64)
        own = cache + ((block * KV_HEADS + head) * (2 * BLOCK) + position % BLOCK) * DIM + features
        key = tl.load(own, is_last & (features < DIM), other=0.0)
        value = tl.load(own + BLOCK * DIM, is_last & (features < DIM), other=0.0)
    else:
        own = qkv + (HEADS + head + tl.zeros([1, 1], tl.int32)) * DIM
        key = load_heads(own, is_last, k_norm, rope, rope_row, DIM, WIDTH, ROTARY, INTERLEAVED, EPS)
        values = own + (KV_PARTS - 1) * KV_HEADS * DIM + features
        value = tl.load(values, is_last & (features < DIM), other=0)
        if VALUE_NORM:
            value = normalized(value, DIM, EPS)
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
        tl.where(is_last.reshape(1), score, INITIAL_MAX),
        is_last.reshape(1).to(tl.float32).broadcast_to(score.shape),
    )
    if sinks is not None:
        sink = tl.load(sinks + head * group + members, is_last & (members < group), float("-inf"))
        state = add_sinks(state, sink.reshape(score.shape) * LOG2_E)
    result, row_max, total = attend_tiles(
        state, query, None, cache, None, table + row * TABLE_WIDTH, head,
        first // KEYS * KEYS, end, first, end,
        KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, True, CAP, slopes, position,
    )  # fmt: skip
    result = rescaled(result / total[:, None], scales, 1)

    store_split(
        result, row_max, total, out, partial_outs, partial_lse, counters,
        token, head, members, features, num_splits, first_partial, partial,
        HEADS, KV_HEADS, GROUP_WIDTH, DIM, WIDTH,
    )  # fmt: skip


@triton.jit
def store_split(
    result: tl.tensor,
    row_max: tl.tensor,
    total: tl.tensor,
    out: tl.tensor,
    partial_outs: tl.tensor,
    partial_lse: tl.tensor,
    counters: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    members: tl.tensor,
    features: tl.tensor,
    num_splits: tl.tensor,
    first_partial: tl.tensor,
    partial: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """A request's only split writes the result. Else the last to finish merges the partials."""
    group: tl.constexpr = HEADS // KV_HEADS
    out += (token * HEADS + head * group) * DIM
    if num_splits == 1:
        tl.store(out + members * DIM + features, result, (members < group) & (features < DIM))
    else:
        lines = partial * HEADS + head * group + members
        tl.store(partial_outs + lines * WIDTH + features, result, members < group)
        tl.store(partial_lse + lines, (row_max + tl.log2(total))[:, None], members < group)
        if arrives_last(counters + first_partial * KV_HEADS + head, num_splits):
            line = first_partial * HEADS + head * group
            _merge(
                partial_outs + line * WIDTH, partial_lse + line, out, num_splits,
                HEADS, group, GROUP_WIDTH, DIM, WIDTH,
            )  # fmt: skip


@triton.jit
def _merge(
    outs: tl.tensor,
    partial_lse: tl.tensor,
    out: tl.tensor,
    num_splits: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    run: tl.constexpr = max(1, 32 // GROUP_WIDTH)
    members, features = tl.arange(0, GROUP_WIDTH), tl.arange(0, WIDTH)
    result = tl.zeros([GROUP_WIDTH, WIDTH], tl.float32)
    row_max, total = (
        tl.full([GROUP_WIDTH], INITIAL_MAX, tl.float32),
        tl.zeros([GROUP_WIDTH], tl.float32),
    )
    for done in tl.range(0, num_splits, run, num_stages=1):
        partial = done + tl.arange(0, run)[:, None]
        lines, mask = (
            partial * HEADS + members[None, :],
            (partial < num_splits) & (members < GROUP)[None, :],
        )
        lses = tl.load(partial_lse + lines, mask, other=float("-inf"), cache_modifier=".cg")
        places = outs + lines[:, :, None] * WIDTH + features[None, None, :]
        values = tl.load(places, mask[:, :, None], other=0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(lses, 0))
        weights, rescale = tl.exp2(lses - new_max[None, :]), tl.exp2(row_max - new_max)
        result = result * rescale[:, None] + tl.sum(values * weights[:, :, None], 0)
        row_max, total = new_max, total * rescale + tl.sum(weights, 0)
    mask = (members < GROUP)[:, None] & (features < DIM)[None, :]
    tl.store(out + members[:, None] * DIM + features[None, :], result / total[:, None], mask)
