"""The indexer: scores every entry for each token, reading each once, and then keeps the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import IndexOp, Pages
from vllm_kernels_triton.launch import TritonOp, pdl_launch_dependents, pdl_wait, warps_for
from vllm_kernels_triton.sparse.pages import entry_numbers, seen_tokens
from vllm_kernels_triton.sparse.top_k import choose_entries

_DIMS = 16, 32, 64, 128, 256
_MAX_HEADS, _MAX_TOP_K = 128, 4096
_TILE_BYTES = 2**14
_PROGRAMS_PER_SM = 12  # A few waves, so that requests of unlike lengths even out.


@triton.jit(do_not_specialize=["first_token"])
def _score_entries(
    cache: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    weights: tl.tensor,
    scores: tl.tensor,
    first_token: tl.int32,
    TABLE_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    RATIO: tl.constexpr,
    WEIGHTS_STRIDE: tl.constexpr,
    PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DIM: tl.constexpr,
    TOP_K: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """The grid is tokens, equal shares of a token's entries. A prompt's tokens share L2's copy."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)
    line = tl.program_id(0).to(tl.int64)
    token = first_token + line
    count = seen_tokens(positions, slots, token) // RATIO
    share = tl.cdiv(tl.cdiv(count, KEYS), tl.num_programs(1)) * KEYS
    start = tl.program_id(1) * share
    if (count > TOP_K) & (start < count):
        heads, features = tl.arange(0, COLUMNS), tl.arange(0, DIM)[None, :]
        own = queries + (token * HEADS + heads[:, None]) * DIM + features
        query = tl.load(own, heads[:, None] < HEADS, other=0)
        if weights is not None:
            factors = tl.load(weights + token * WEIGHTS_STRIDE + heads, heads < HEADS, other=0)
            factors = factors.to(tl.float32)
        blocks = table + tl.load(rows + token).to(tl.int64) * TABLE_WIDTH
        for first in range(start, tl.minimum(start + share, count), KEYS):
            entries = first + tl.arange(0, KEYS)
            live = entries[:, None] < count
            numbers = entry_numbers(blocks, entries[:, None], live, BLOCK, RATIO)
            keys = tl.load(cache + numbers * DIM + features, live, other=0.0).to(query.dtype)
            by_head = tl.maximum(tl.dot(keys, query.T, input_precision="ieee"), 0)
            if weights is not None:
                by_head *= factors[None, :]
            tl.store(scores + line * PITCH + entries, tl.sum(by_head, 1), entries < count)


class TritonIndex(TritonOp, IndexOp):
    capturable = True
    _lanes = 4096  # Of the top-k's tiles, unless it needs more or a row has fewer.
    _max_scores = 2**26  # At once. A step with more takes some of its tokens at a time.

    def refusal(self) -> str | None:
        if self.dim not in _DIMS or self.heads > _MAX_HEADS or self.top_k > _MAX_TOP_K:
            return f"it takes {_MAX_HEADS} heads of {_DIMS} features, and a top_k of {_MAX_TOP_K}"
        return None

    def __call__(self, queries: Tensor, weights: Tensor | None, pages: Pages) -> Tensor:
        tokens, most = len(queries), max(1, pages.table.shape[1] * pages.block_size // pages.ratio)
        lanes = triton.next_power_of_2(max(2 * self.top_k, min(self._lanes, most)))
        pitch = triton.cdiv(most, lanes) * lanes
        step = min(tokens, max(1, self._max_scores // (pitch + 2 * lanes)))
        scores = queries.new_empty(step, pitch, dtype=torch.float32)
        room = queries.new_empty(step, lanes, dtype=torch.int64)
        out = queries.new_empty(tokens, self.top_k, dtype=torch.int32)
        keys = max(16, min(64, 2 * _TILE_BYTES // (self.dim * self.dtype.itemsize**2 // 2)))
        stages = self.tuning.shared_bytes // (2 * keys * self.dim * self.dtype.itemsize)
        for first in range(0, tokens, step):
            count = min(step, tokens - first)
            shares = max(1, _PROGRAMS_PER_SM * self.tuning.sms // count)
            _score_entries[count, min(shares, triton.cdiv(most, 4 * keys))](
                *pages[:5],
                queries.contiguous(),
                weights,
                scores,
                first,
                TABLE_WIDTH=pages.table.shape[1],
                BLOCK=pages.block_size,
                RATIO=pages.ratio,
                WEIGHTS_STRIDE=0 if weights is None else weights.stride(0),
                PITCH=pitch,
                HEADS=self.heads,
                COLUMNS=max(16, triton.next_power_of_2(self.heads)),
                DIM=self.dim,
                TOP_K=self.top_k,
                KEYS=keys,
                num_stages=max(1, min(5, stages)),
                **self.tuning.launch,
            )
            choose_entries[(count,)](
                scores,
                room,
                pages.positions,
                pages.slots,
                out,
                first,
                PITCH=pitch,
                RATIO=pages.ratio,
                TOP_K=self.top_k,
                LANES=lanes,
                num_warps=warps_for(lanes, per_thread=8),
                **self.tuning.launch,
            )
        return out
