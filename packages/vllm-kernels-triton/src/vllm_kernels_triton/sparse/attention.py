"""Attention to chosen entries. Each token has its own, so decodes and prompts share one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import Pages, SparseAttentionOp
from vllm_kernels_triton.attention.tiles import INITIAL_MAX, LOG2_E
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.sparse.pages import entry_numbers, seen_tokens

_DIMS = 16, 32, 64, 128, 256, 512
_MAX_SPLITS = tl.constexpr(16)
_TINY = tl.constexpr(1e-30)  # The total weight of no keys.


@triton.jit
def _attend_entries(
    state: tl.tuple,
    query: tl.tensor,
    extra: tl.tensor,
    keys: tl.tensor,
    blocks: tl.tensor,
    chosen: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    values_offset: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    KEYS: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tuple:
    """Fold entries into an online softmax: `start` to `stop`, of the `chosen` or else of all.

    Heads are too few to fill the left side of an MMA, so both matmuls are transposed.
    """
    result, row_max, total = state
    features = tl.arange(0, query.shape[1])[None, :]
    for first in range(start, stop, KEYS):
        entries = first + tl.arange(0, KEYS)[:, None]
        live = entries < stop
        if chosen is not None:
            entries = tl.load(chosen + entries // SPAN, live, other=0) * SPAN + entries % SPAN
        line = keys + entry_numbers(blocks, entries, live, BLOCK, RATIO) * SIZE
        value = tl.load(line + features, live, other=0.0).to(query.dtype)
        if extra is None:
            scores = tl.dot(value, query.T, input_precision="ieee")
        else:
            rest = line + query.shape[1] + tl.arange(0, extra.shape[1])[None, :]
            ends = tl.load(rest, live, other=0.0).to(query.dtype)
            scores = tl.dot(ends, extra.T, input_precision="ieee")
            scores = tl.dot(value, query.T, scores, input_precision="ieee")
        if values_offset is not None:
            value = tl.load(line + values_offset + features, live, other=0.0).to(query.dtype)
        scores = tl.where(live, scores * SCALE, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 0))
        weights, rescale = tl.exp2(scores - new_max[None, :]), tl.exp2(row_max - new_max)
        row_max, total = new_max, total * rescale + tl.sum(weights, 0)
        result *= rescale[None, :]
        result = tl.dot(value.T, weights.to(value.dtype), result, input_precision="ieee")
    return result, row_max, total


@triton.jit
def _sparse_attention(
    queries: tl.tensor,
    extras: tl.tensor,
    cache: tl.tensor,
    table: tl.tensor,
    chosen: tl.tensor,
    recent_cache: tl.tensor,
    recent_table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,
    OWN_VALUES: tl.constexpr,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    SPAN: tl.constexpr,
    TOP_K: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is `ROWS` heads of a token, splits of its entries. With splits there is an `lse`."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    group: tl.constexpr = HEADS // KV_HEADS
    programs: tl.constexpr = (group + ROWS - 1) // ROWS
    size: tl.constexpr = KV_HEADS * (DIM + EXTRA + DIM * OWN_VALUES)
    token = (tl.program_id(0) // (programs * KV_HEADS)).to(tl.int64)
    kv_head, split = tl.program_id(0) // programs % KV_HEADS, tl.program_id(1)
    members = tl.program_id(0) % programs * ROWS + tl.arange(0, ROWS)
    heads, present = kv_head * group + members, members < group
    lines, features = (token * HEADS + heads)[:, None], tl.arange(0, DIM)[None, :]
    query = tl.load(queries + lines * DIM + features, present[:, None], other=0)
    extra, values_offset, own = None, None, None
    if EXTRA:
        places = extras + lines * EXTRA + tl.arange(0, EXTRA)[None, :]
        extra = tl.load(places, present[:, None], other=0)
    if OWN_VALUES:
        values_offset = KV_HEADS * (DIM + EXTRA) - kv_head * EXTRA
    row_max, total = tl.full([ROWS], INITIAL_MAX, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        counted = members < tl.where(split == 0, group, 0)
        row_max = tl.load(sinks + heads, counted, other=INITIAL_MAX) * LOG2_E
        total = counted.to(tl.float32)
    state = tl.zeros([DIM, ROWS], tl.float32), row_max, total
    length, offset = seen_tokens(positions, slots, token), kv_head * (DIM + EXTRA)
    row = tl.load(rows + token).to(tl.int64) * TABLE_WIDTH

    if cache is not None:
        count = length // (RATIO * SPAN)
        if chosen is not None:
            count, own = tl.minimum(count, TOP_K), chosen + token * TOP_K
        share = tl.cdiv(tl.cdiv(count * SPAN, KEYS), tl.num_programs(1)) * KEYS
        start, stop = split * share, tl.minimum((split + 1) * share, count * SPAN)
        state = _attend_entries(
            state, query, extra, cache + offset, table + row, own, start, stop, values_offset,
            size, BLOCK, RATIO, SPAN, KEYS, SCALE,
        )  # fmt: skip
    if recent_cache is not None:
        start = tl.maximum(length - WINDOW, 0) if WINDOW else length // SPAN * SPAN
        stop = tl.where(split == tl.num_programs(1) - 1, length, start)
        state = _attend_entries(
            state, query, extra, recent_cache + offset, recent_table + row, None, start, stop,
            values_offset, size, BLOCK, 1, 1, KEYS, SCALE,
        )  # fmt: skip

    result, row_max, total = state
    total = tl.maximum(total, _TINY, tl.PropagateNan.ALL)
    parts = (token * HEADS + heads) * tl.num_programs(1) + split
    tl.store(out + parts[:, None] * DIM + features, (result / total[None, :]).T, present[:, None])
    if lse is not None:
        tl.store(lse + parts, row_max + tl.log2(total), present)


@triton.jit(do_not_specialize=["splits"])
def _merge_splits(
    partial: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    splits: tl.int32,
    DIM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    line, features = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    parts = tl.arange(0, _MAX_SPLITS)[:, None]
    logs = tl.load(lse + line * splits + parts, parts < splits, other=float("-inf"))
    places = partial + (line * splits + parts) * DIM + features[None, :]
    values, weights = tl.load(places, parts < splits, other=0), tl.exp2(logs - tl.max(logs))
    tl.store(out + line * DIM + features, tl.sum(values * weights, 0) / tl.sum(weights))


class TritonSparseAttention(TritonOp, SparseAttentionOp):
    capturable = True

    def refusal(self) -> str | None:
        known = self.dim in _DIMS and self.extra_dim in (0, *_DIMS[:3])
        fits = self.dim * (1 + self.own_values) <= _DIMS[-1]
        return None if known and fits else f"it takes keys and values of {_DIMS} features in all"

    def __call__(
        self,
        queries: Tensor,
        extra: Tensor | None,
        pages: Pages | None,
        chosen: Tensor | None,
        recent: Pages | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        step, tiling, tokens = pages or recent, self.tuning.mla, len(queries)
        assert step is not None
        shrink, group = (self.dtype.itemsize // 2) ** 2, self.heads // self.kv_heads
        rows = max(16, min(tiling.rows // shrink, triton.next_power_of_2(group)))
        keys = max(16, tiling.keys // shrink)
        programs = tokens * self.kv_heads * triton.cdiv(group, rows)
        wanted = int(self.tuning.sms * tiling.programs_per_sm) // programs if pages else 1
        splits = max(1, min(_MAX_SPLITS.value, wanted))
        out = partial = queries.new_empty(queries.shape)
        lse = None
        if splits > 1:
            lse = queries.new_empty(tokens, self.heads, splits, dtype=torch.float32)
            partial = lse.new_empty(*lse.shape, self.dim)
        _sparse_attention[programs, splits](
            queries.contiguous(),
            None if extra is None else extra.contiguous(),
            *(pages[:2] if pages else (None, None)),
            chosen,
            *(recent[:2] if recent else (None, None)),
            step.rows,
            step.positions,
            step.slots,
            sinks,
            partial,
            lse,
            HEADS=self.heads,
            KV_HEADS=self.kv_heads,
            DIM=self.dim,
            EXTRA=self.extra_dim,
            OWN_VALUES=int(self.own_values),
            SCALE=self.scale * LOG2_E.value,
            TABLE_WIDTH=step.table.shape[1],
            BLOCK=step.block_size,
            RATIO=step.ratio,
            SPAN=self.span,
            TOP_K=0 if chosen is None else chosen.shape[1],
            WINDOW=self.window,
            ROWS=rows,
            KEYS=keys,
            num_warps=max(tiling.warps, warps_for(rows * self.dim, per_thread=64)),
            num_stages=tiling.stages,
            **self.tuning.launch,
        )
        if splits > 1:
            _merge_splits[(tokens * self.heads,)](
                partial, lse, out, splits, self.dim, **self.tuning.launch
            )
        return out
