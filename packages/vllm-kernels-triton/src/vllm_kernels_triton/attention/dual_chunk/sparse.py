"""Dual-chunk attention to the keys of a `SparsePattern`."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from vllm_kernels_triton.attention.dual_chunk.dense import key_range, kinds, no_keys
from vllm_kernels_triton.attention.tiles import attend_tiles

SPARSE_TILE = 64
_TILE = tl.constexpr(SPARSE_TILE)


def as_lists(marks: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """For each row: its first `most` marked places, and how many lie before each place."""
    before = F.pad(marks.cumsum(1, dtype=torch.int32), (1, 0))
    ranks = torch.arange(1, most + 1, dtype=torch.int32, device=marks.device).repeat(len(marks), 1)
    return torch.searchsorted(before, ranks, out_int32=True) - 1, before


@triton.jit
def _fold(
    state: tl.tuple,
    query: tl.tensor,
    places: tl.tensor,
    valid: tl.tensor,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tuple:
    """One step of `attend_tiles`, for keys at any `places`. `valid` may be None."""
    out, row_max, total = state
    mask = tl.arange(0, query.shape[1])[None, :] < DIM
    if valid is not None:
        mask &= valid[:, None]
    key, value = tl.load(places, mask, other=0), tl.load(places + BLOCK * DIM, mask, other=0)
    scores = tl.dot(query, key.T, input_precision="ieee")
    if valid is not None:
        scores = tl.where(valid[None, :], scores, float("-inf"))
    new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
    weights, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
    out = tl.dot(weights.to(value.dtype), value, out * rescale[:, None], input_precision="ieee")
    return out, new_max, total * rescale + tl.sum(weights, 1)


@triton.jit(do_not_specialize=["token", "row", "start", "end", "max_columns"])
def sparse_prefill(
    queries: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    bands: tl.tensor,
    bands_before: tl.tensor,
    columns: tl.tensor,
    columns_before: tl.tensor,
    out: tl.tensor,
    token: tl.int32,
    row: tl.int32,
    start: tl.int32,
    end: tl.int32,
    max_columns: tl.int32,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    CHUNK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """One request, from the batch's `token` on. A program takes one head of one tile of queries.

    A head's tiles run together, as neighbours read mostly the same keys.
    """
    tile, head = start // _TILE + tl.program_id(0), tl.program_id(1)
    kv_head, blocks = head // (HEADS // KV_HEADS), table + row.to(tl.int64) * TABLE_WIDTH
    tiles, edge = tl.cdiv(end, _TILE), tile * _TILE
    bands, bands_before = bands + head * tiles, bands_before + head * (tiles + 1)
    columns, columns_before = columns + head * max_columns, columns_before + head * (end + 1)

    positions, features = edge + tl.arange(0, _TILE), tl.arange(0, WIDTH)[None, :]
    mask = ((positions >= start) & (positions < end))[:, None] & (features < DIM)
    tokens, offsets = (token + positions - start).to(tl.int64)[:, None], tl.arange(0, KEYS)
    own = queries + (tokens * 3 * HEADS + head) * DIM + features
    state = attend_tiles(
        no_keys(_TILE, WIDTH), tl.load(own, mask, 0), positions,
        cache, None, blocks, kv_head, edge, tl.minimum(edge + _TILE, end), 0, end,
        KV_HEADS, DIM, BLOCK, KEYS, SCALE, 0, True, 0, None, 0,
    )  # fmt: skip
    cache += kv_head * (2 * BLOCK * DIM)
    page: tl.constexpr = KV_HEADS * 2 * BLOCK * DIM
    steps: tl.constexpr = _TILE // KEYS
    for back in range(kinds(edge, CHUNK)):
        query = tl.load(own + back * (HEADS * DIM), mask, 0)
        low, high = key_range(edge, back, CHUNK)
        high = tl.minimum(high, edge)
        nearest = tl.load(bands_before + tile + 1 - high // _TILE)
        furthest = tl.load(bands_before + tile + 1 - low // _TILE)
        for step in range(nearest * steps, furthest * steps):
            number = step // steps
            first = edge + step * KEYS - (tl.load(bands + number) + number) * _TILE
            if BLOCK % KEYS == 0:
                line = cache + tl.load(blocks + first // BLOCK).to(tl.int64) * page
                places = line + first % BLOCK * DIM + (offsets[:, None] * DIM + features)
            else:
                pages = tl.load(blocks + (first + offsets) // BLOCK).to(tl.int64)
                places = (
                    cache + (pages * page + (first + offsets) % BLOCK * DIM)[:, None] + features
                )
            state = _fold(state, query, places, None, DIM, BLOCK, SCALE)

        last = tl.load(columns_before + high)
        for done in range(tl.load(columns_before + low), last, KEYS):
            listed = done + offsets < last
            keys = tl.load(columns + done + offsets, listed, other=0)
            band = bands_before + tile - keys // _TILE
            valid = listed & (tl.load(band) == tl.load(band + 1))  # Else it has been counted.
            pages = tl.load(blocks + keys // BLOCK).to(tl.int64)
            gathered = cache + (pages * page + keys % BLOCK * DIM)[:, None] + features
            state = _fold(state, query, gathered, valid, DIM, BLOCK, SCALE)
    tl.store(out + (tokens * HEADS + head) * DIM + features, state[0] / state[2][:, None], mask)
