"""LoRA deltas in two launches, however many adapters a step has.

A program takes a tile of tokens that share an adapter, so the grids depend only on the step's
shape, and each adapter's factors are read once for each tile. Tiles are a grid's last axis, so
that the spare ones start last.
"""

from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from vllm.api import LORA_TILE, LoraOp, LoraRouting, LoraWeights, Platform
from vllm_kernels_triton.activation import TritonActivation, activate, multiplier
from vllm_kernels_triton.launch import TritonOp, arrives_last, pdl_launch_dependents, pdl_wait
from vllm_kernels_triton.platform import GpuPlatform

_TILE = tl.constexpr(LORA_TILE)
_SPLITS = 16  # With few tiles, the inputs are shared among up to this many programs,
_PROGRAMS_PER_SM = 8  # until there are about this many. Half of the tiles may be spare.
_COLUMNS = 128
_WARPS = 4


@triton.jit
def _read_tile(tiles: tl.tensor, order: tl.tensor, ranks: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its slot, that slot's rank, and its tokens as a column, with -1 past their end."""
    tile = tiles + 3 * tl.program_id(2)
    slot, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    rank = tl.load(ranks + slot, (slot >= 0) & (count > 0), other=0)
    places = tl.arange(0, _TILE)[:, None]
    tokens = tl.load(order + first + places, places < count, other=-1)
    return slot.to(tl.int64), rank, tokens.to(tl.int64)


@triton.jit
def lora_shrink(
    x: tl.tensor,
    down: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    inner: tl.tensor,
    partials: tl.tensor,
    counters: tl.tensor,
    INPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    LOOKUP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`inner` is [tokens, PARTS * RANK]. Up to `SPLITS` programs fill `STEP` of its columns."""
    pdl_launch_dependents(PDL)
    slot, rank, tokens = _read_tile(tiles, order, ranks)
    pdl_wait(PDL)
    if tl.program_id(1) * STEP % RANK >= rank:
        return
    split, splits = tl.program_id(0), tl.num_programs(0)
    rows = tl.program_id(1) * STEP + tl.arange(0, STEP)
    factors = down + (slot * (PARTS * RANK) + rows) * INPUTS
    if LOOKUP:
        total = tl.load(factors[None, :] + tl.load(x + tokens, tokens >= 0, other=0)).to(tl.float32)
    else:
        total = tl.zeros((_TILE, STEP), tl.float32)
        for done in range(split * BLOCK_K, INPUTS, splits * BLOCK_K):
            k = tl.multiple_of(done, BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
            inputs = tl.load(x + tokens * INPUTS + k, (tokens >= 0) & (k < INPUTS), other=0)
            weights = tl.load(factors[:, None] + k, k < INPUTS, other=0)
            total = tl.dot(inputs, weights.T, total, input_precision="ieee")
    inner += tokens * (PARTS * RANK) + rows[None, :]
    if splits == 1:
        tl.store(inner, total, tokens >= 0)
        return
    job = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    partials += (job * splits * _TILE + tl.arange(0, _TILE)[:, None]) * STEP + tl.arange(0, STEP)
    tl.store(partials + split * _TILE * STEP, total, tokens >= 0)
    if arrives_last(counters + job, splits):
        whole = tl.zeros((_TILE, STEP), tl.float32)
        for each in tl.static_range(SPLITS):
            written = tl.minimum(tokens, splits - 1 - each) >= 0
            whole += tl.load(partials + each * _TILE * STEP, written, other=0, cache_modifier=".cg")
        tl.store(inner, whole, tokens >= 0)


@triton.jit
def _read_factors(
    up: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    done: tl.tensor,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    steps = done + tl.arange(0, STEP)[:, None]
    return tl.load(up + columns[None, :] * RANK + steps, inside[None, :], other=0)


@triton.jit
def _delta(
    inner: tl.tensor,
    present: tl.tensor,
    factors: tl.tensor,
    up: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    rank: tl.tensor,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """`inner` points at each token's first `STEP` values, and `factors` are those for them."""
    shrunk = tl.load(inner, present, other=0)
    total = tl.dot(shrunk, factors, input_precision="ieee")
    if RANK > STEP:
        for done in range(STEP, rank, STEP):
            more = _read_factors(up, columns, inside, done, RANK, STEP)
            shrunk = tl.load(inner + done, present, other=0)
            total = tl.dot(shrunk, more, total, input_precision="ieee")
    return total.to(factors.dtype).to(tl.float32)  # As PEFT rounds it.


@triton.jit
def lora_expand(
    base: tl.tensor,
    up: tl.tensor,
    ranks: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    inner: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
    RANK: tl.constexpr,
    STEP: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row of `blocks` is (first column, end, part). Unless `GATED`, `out` is `base`."""
    pdl_launch_dependents(PDL)
    block = blocks + 3 * tl.program_id(0)
    columns = tl.multiple_of(tl.load(block), ALIGNMENT) + tl.arange(0, COLUMNS)
    inside = columns < tl.multiple_of(tl.load(block + 1), ALIGNMENT)
    inner += tl.load(block + 2) * RANK
    slot, rank, tokens = _read_tile(tiles, order, ranks)
    if (rank == 0) & ((ACTIVATION == "") | (tl.load(tiles + 3 * tl.program_id(2) + 2) == 0)):
        pdl_wait(PDL)
        return
    size: tl.constexpr = OUTPUTS // (1 + GATED)
    up += slot * (OUTPUTS * RANK)
    used = tl.where(inside, rank, 0) > 0  # At rank 0, the factors and `inner` are stale.
    present = tl.where(tokens >= 0, rank, 0) > 0
    factors = _read_factors(up, columns, used, 0, RANK, STEP)
    if GATED:
        factors_up = _read_factors(up, columns + size, used, 0, RANK, STEP)
    pdl_wait(PDL)
    mask = (tokens >= 0) & inside[None, :]
    base += tokens * OUTPUTS + columns[None, :]
    inner += tokens * (PARTS * RANK) + tl.arange(0, STEP)[None, :]
    values = tl.load(base, mask, other=0).to(tl.float32)
    if GATED:
        ups = tl.load(base + size, mask, other=0).to(tl.float32)
        inner_up = inner + (PARTS - 1) * RANK  # The second half is the last part.
        ups += _delta(inner_up, present, factors_up, up, columns + size, used, rank, RANK, STEP)
    values += _delta(inner, present, factors, up, columns, used, rank, RANK, STEP)
    values = activate(values, ACTIVATION)
    if GATED:
        values *= multiplier(ups, ACTIVATION)
    tl.store(out + tokens * size + columns[None, :], values, mask)


class TritonLora(TritonOp, LoraOp):
    capturable = True

    def setup(self, platform: Platform) -> None:
        super().setup(platform)
        assert isinstance(platform, GpuPlatform)
        self._workspace = platform.workspace
        activation, parts = self.activation, self.parts
        self._fused, self._gated = "", False
        if isinstance(activation, TritonActivation):
            halves = len(parts) == 1 or parts == (parts[0],) * 2
            if halves or not activation.gated:
                self._fused, self._gated = activation.name, activation.gated
        parts = (sum(parts) // 2,) if self._gated else parts
        blocks = [
            (first, end, part)
            for part, (size, end) in enumerate(zip(parts, accumulate(parts), strict=True))
            for first in range(end - size, end, _COLUMNS)
        ]
        self._blocks = torch.tensor(blocks, dtype=torch.int32, device=self.device)
        self._alignment = min(16, *(size & -size for size in parts))
        self._step = min(64, self.rank & -self.rank)
        self._block_k = min(512 // self.dtype.itemsize, 16384 // (self._step * self.dtype.itemsize))
        k_steps = 1 if self.lookup else triton.cdiv(self.in_features, self._block_k)
        self._max_splits = min(k_steps, _SPLITS * 16 // self._step)

    def __call__(
        self, x: Tensor, base: Tensor, weights: LoraWeights, routing: LoraRouting
    ) -> Tensor:
        parts, outputs, tiles = len(self.parts), sum(self.parts), len(routing.tiles) // 3
        steps = parts * self.rank // self._step
        # The workspace has room for these: a split grid has at most 4 jobs an SM.
        splits = min(self._max_splits, _PROGRAMS_PER_SM * self.tuning.sms // (tiles * steps))
        inner = base.new_empty(len(x), parts * self.rank)
        shared = weights.ranks, routing.order, routing.tiles, inner
        lora_shrink[max(splits, 1), steps, tiles](
            x,
            weights.lora_a,
            *shared,
            *self._workspace,
            INPUTS=self.in_features,
            PARTS=parts,
            RANK=self.rank,
            STEP=self._step,
            BLOCK_K=self._block_k,
            SPLITS=self._max_splits,
            LOOKUP=self.lookup,
            **self.tuning.launch,
        )
        out = base.new_empty(len(x), outputs // 2) if self._gated else base
        lora_expand[len(self._blocks), 1, tiles](
            base,
            weights.lora_b,
            *shared,
            self._blocks,
            out,
            OUTPUTS=outputs,
            PARTS=parts,
            RANK=self.rank,
            STEP=self._step,
            COLUMNS=_COLUMNS,
            ALIGNMENT=self._alignment,
            ACTIVATION=self._fused,
            GATED=self._gated,
            num_warps=_WARPS,
            num_stages=1,
            **self.tuning.launch,
        )
        return self.activation(out) if self.activation and not self._fused else out
