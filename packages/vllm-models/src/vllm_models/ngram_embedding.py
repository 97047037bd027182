"""Qwen4's per-layer embeddings (PLE): rows chosen by hashes of the latest tokens."""

import math
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import (
    Batch,
    BuildContext,
    CheckpointError,
    Convolution,
    EngineConfig,
    Group,
    Layer,
    Linear,
    Part,
    Shard,
    Sharding,
    Split,
)
from vllm_models.hyper import StreamNorm
from vllm_models.sparse.cache import PagedCache

_LEAST_GATE = 1e-6


def _table_rows(config: Any, heads: int, number: int) -> int:
    """Each head of each such layer has as many rows as the next prime."""
    numbers = count(max(2, config.ngram_vocab_size_base))
    primes = (n for n in numbers if all(n % d for d in range(2, math.isqrt(n) + 1)))
    rows = sum(islice(primes, number * heads, (number + 1) * heads))
    return rows + -rows % config.make_ngram_vocab_size_divisible_by


class NGramEmbedding(Layer):
    """A row for each head, from the hash of the last 2, 3 or more tokens. Ranks shard the table.

    No n-gram reaches back past an end-of-sequence token. `number` counts the model's such layers.
    """

    parallel = True
    _group: Group | None = None

    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self.order, self.size = config.ngram_size, config.ple_embed_dim
        self.heads, eos = (self.order - 1) * config.heads_per_ngram, config.eos_token_id
        self.eos = eos[0] if isinstance(eos, list) else eos
        rows = _table_rows(config, self.heads, number)
        self._rows = Shard(rows, (range(rows),))
        self.history = PagedCache(1, window=self.order, dtype=torch.int32)

    def outline(self, x: Tensor, *others: Any) -> Tensor:
        return torch.empty(len(x), self.size, device=x.device)

    def shard(self, group: Group, config: EngineConfig) -> Sharding:
        self._rows, self._group = Split((Part(self._rows.size, 1),), group).shard(), group
        return Sharding()

    def bind(self, context: BuildContext, name: str) -> None:
        def integers(kind: str, size: int) -> Tensor:
            room = context.allocate((size,), torch.int64)
            return context.expect(f"{name}.{kind}", room, is_gain=True)

        self._name, self.multipliers = name, integers("layer_multipliers", self.order)
        self.sizes = integers("ngram_heads_vocab_sizes", self.heads)
        self.offsets = integers("ngram_heads_offsets", self.heads)
        self.weight = context.allocate((self._rows.local_size, self.size // self.heads))
        start = kept = 0
        for piece, rows in self._pieces(context, f"{name}.ngram_embedding").items():
            own = self._rows.within(start, rows)
            context.expect(f"{piece}.weight", self.weight[kept : kept + own.local_size], shard=own)
            start, kept = start + rows, kept + own.local_size

    def _pieces(self, context: BuildContext, table: str) -> dict[str, int]:
        """The modules that the checkpoint cuts the table into, with their rows."""
        pieces: dict[str, int] = {}
        while stored := context.slots.stored(piece := f"{table}.shard_{len(pieces)}")[1]:
            pieces[piece] = len(stored.get("weight", ()))
        if pieces and (rows := sum(pieces.values())) != self._rows.size:
            raise CheckpointError(
                f"{table} has {rows} rows in the parts before {piece}, and config.json implies "
                f"{self._rows.size}. Check that it belongs to these weights, and that none is "
                "missing."
            )
        return pieces or {table: self._rows.size}

    def refresh(self) -> None:
        ends = self.offsets + self.sizes
        if not ((self.sizes > 0) & (self.offsets >= 0) & (ends <= self._rows.size)).all():
            raise CheckpointError(
                f"The sizes and offsets of {self._name} don't fit its {self._rows.size} rows. "
                "Check that config.json belongs to these weights."
            )

    prepare = refresh

    def forward(self, ids: Tensor, batch: Batch) -> Tensor:
        pages = self.history.store(batch, ids[:, None])
        times = batch.positions[:, None] - torch.arange(1, self.order, device=ids.device)
        blocks = pages.table[pages.rows[:, None], times.clamp(min=0) // pages.block_size]
        earlier = pages.cache[blocks, times % pages.block_size, 0]
        earlier.masked_fill_(((earlier == self.eos) | (times < 0)).cumsum(1) > 0, self.eos)
        hashes = torch.cat([ids[:, None], earlier], 1) * self.multipliers
        for age in range(1, self.order):
            hashes[:, age] ^= hashes[:, age - 1]
        rows = (hashes[:, 1:, None] % self.sizes.view(self.order - 1, -1)).flatten(1) + self.offsets
        if self._group is None:
            return self.weight[rows].flatten(1)
        rows -= self._rows.spans[0].start
        own = rows.clamp(0, len(self.weight) - 1)
        found = self.weight[own].masked_fill_((own != rows)[..., None], 0)
        return self._group.all_reduce(found.flatten(1))


class _DilatedConvolution(Convolution):
    """A wider one, most of whose taps are zero."""

    def __init__(self, channels: int, taps: int, dilation: int) -> None:
        super().__init__(channels, (taps - 1) * dilation + 1, activation="silu")
        self.dilation = dilation

    def expect(self, context: BuildContext, name: str) -> None:
        context.expect(f"{name}.weight", self.weight.zero_()[:: self.dilation].t()[:, None])


class PerLayerEmbedding(nn.Module):
    """What a layer adds to its streams. Each takes more of it, the better it matches a key."""

    def __init__(self, config: Any, number: int) -> None:
        super().__init__()
        self.count, size = config.hc_count, config.hidden_size
        self.ple_embedding = NGramEmbedding(config, number)
        self.key_proj = Linear(config.ple_embed_dim, self.count * size)
        self.value_proj = Linear(config.ple_embed_dim, size)
        self.norm_key, self.norm_query, self.norm_conv = (
            StreamNorm(self.count, size, config.rms_norm_eps) for _ in range(3)
        )
        taps = config.ple_conv_kernel_size
        self.conv1d = _DilatedConvolution(self.count * size, taps, config.ngram_size)

    def forward(self, streams: Tensor, batch: Batch) -> Tensor:
        rows = self.ple_embedding(batch.token_ids, batch)
        keys, values = self.norm_key(self.key_proj(rows)), self.value_proj(rows)
        matches = (keys * self.norm_query(streams)).unflatten(1, (self.count, -1))
        gates = matches.sum(2, keepdim=True, dtype=torch.float32) / math.sqrt(values.shape[1])
        gates = (gates.abs().clamp(min=_LEAST_GATE).sqrt() * gates.sign()).sigmoid()
        gated = (gates.to(values.dtype) * values[:, None]).flatten(1)
        return gated + self.conv1d(self.norm_conv(gated), batch)
