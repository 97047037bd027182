"""The loop over cached keys that decode and prefill share."""

import math

import triton
import triton.language as tl

# Where a running maximum starts. It is finite, so that a row that has seen no key yet stays clean.
INITIAL_MAX = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def cap_scores(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """`CAP * tanh(scores / CAP)`, if there is a cap."""
    if CAP > 0:
        scores = tl.sigmoid(scores * (2 / CAP)) * (2 * CAP) - CAP
    return scores


@triton.jit
def add_sinks(state: tl.tuple, sinks: tl.tensor) -> tl.tuple:
    """Give each query of an online softmax one more score, in base 2, whose value is zero."""
    out, row_max, total = state
    new_max = tl.maximum(row_max, sinks)
    rescale = tl.exp2(row_max - new_max)
    return out * rescale[:, None], new_max, total * rescale + tl.exp2(sinks - new_max)


@triton.jit
def attend_tiles(
    state: tl.tuple,
    query: tl.tensor,
    positions: tl.tensor,
    cache: tl.tensor,
    descriptor: tl.tensor_descriptor,
    blocks: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    MASKED: tl.constexpr,
    CAP: tl.constexpr,
    slopes: tl.tensor,
    origin: tl.tensor,
    CHUNKED: tl.constexpr = False,
    RADIUS: tl.constexpr = None,
    bias: tl.tensor = None,
    REACH: tl.constexpr = 0,
) -> tl.tuple:
    """Fold the tiles from `start`, a multiple of `KEYS`, to `stop` into an online softmax.

    `state` is each query's weighted values, highest score and total weight, in base 2. If `MASKED`,
    only keys from `first` to `end` are read, and `positions`, unless None, limit each query's view.
    `CAP`, and `slopes` by the distance from `origin`, act on the scores before `SCALE` does.
    With a `RADIUS`, a query sees that far both ways, and `bias` is by offsets of up to `REACH`.
    """
    out, row_max, total = state
    offsets, features = tl.arange(0, KEYS), tl.arange(0, query.shape[1])[None, :]
    for tile in range(start, stop, KEYS):
        keys = tile + offsets
        valid = (keys >= first) & (keys < end) if MASKED else tl.full([KEYS], True, tl.int1)
        if BLOCK % KEYS == 0:
            page = tl.load(blocks + tile // BLOCK).to(tl.int64) * KV_HEADS + head
            line = page * (2 * BLOCK) + tile % BLOCK
            places = cache + line * DIM + (offsets[:, None] * DIM + features)
        else:
            pages = tl.load(blocks + keys // BLOCK, valid, other=0).to(tl.int64) * KV_HEADS + head
            places = cache + (pages * (2 * BLOCK) + keys % BLOCK)[:, None] * DIM + features
        if descriptor is not None and not MASKED:
            key = descriptor.load([line.to(tl.int32), 0])
            value = descriptor.load([line.to(tl.int32) + BLOCK, 0])
        else:
            mask = valid[:, None] & (features < DIM)
            key, value = (
                tl.load(places, mask, other=0.0),
                tl.load(places + BLOCK * DIM, mask, other=0.0),
            )
        key, value = key.to(query.dtype), value.to(query.dtype)

        scores = cap_scores(tl.dot(query, key.T, input_precision="ieee"), CAP)
        if slopes is not None:
            scores += slopes * (keys - origin)[None, :]
        if bias is not None:
            clamped = tl.minimum(tl.maximum(keys[None, :] - positions[:, None], -REACH), REACH)
            scores += tl.load(bias + REACH + clamped) * (LOG2_E / SCALE)
        if MASKED:
            seen = valid[None, :]
            if RADIUS is not None:
                seen = seen & (tl.abs(keys[None, :] - positions[:, None]) <= RADIUS)
            elif positions is not None:
                seen = keys[None, :] <= positions[:, None]
                if CHUNKED:
                    seen &= keys[None, :] >= (positions // WINDOW * WINDOW)[:, None]
                elif WINDOW:
                    seen &= keys[None, :] > positions[:, None] - WINDOW
            scores = tl.where(seen, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * SCALE)
        weights, rescale = tl.exp2(scores * SCALE - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(weights, 1)
        out = tl.dot(weights.to(value.dtype), value, out * rescale[:, None], input_precision="ieee")
    return out, row_max, total
