"""Paged caches that ops read and write, in place of an attention backend."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.api import (
    Attention,
    AttentionBackend,
    AttentionSpec,
    Batch,
    BatchLayout,
    BuildContext,
    Pages,
    Platform,
    Rope,
    Staging,
    StoreOp,
)

_STAGING_ALIGNMENT = 16


@dataclass(frozen=True, kw_only=True)
class EntriesSpec(AttentionSpec):
    """The cache has `entry_size` features for every `ratio` tokens."""

    reference: ClassVar[str] = "paged_entries"

    entry_size: int = 0
    ratio: int = 1


class EntriesBackend(AttentionBackend):
    """Lays out the cache and plans a step, on any device. It has no `forward`."""

    capturable = True
    options = "entry_size", "ratio", "cache_dtype", "rotary_interleaved"
    spec: EntriesSpec

    @classmethod
    def refusal(cls, spec: AttentionSpec, platform: Platform) -> str | None:
        return None if isinstance(spec, EntriesSpec) else "it is for sparse attention"

    def _block(self) -> tuple[int, int]:
        return -(-self.spec.block_size // self.spec.ratio), self.spec.entry_size

    def block_bytes(self) -> int:
        entries, size = self._block()
        return entries * size * (self.spec.cache_dtype or self.spec.dtype).itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        dtype = self.spec.cache_dtype or self.spec.dtype
        return torch.empty(num_blocks, *self._block(), dtype=dtype, device=self.platform.device)

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens + _STAGING_ALIGNMENT

    def plan(self, layout: BatchLayout, staging: Staging) -> Any:
        rows = staging.ints(layout.rows.repeat(layout.counts), layout.shape.tokens)
        return layout.device_table, rows, layout.positions, layout.slots


class KeepsEntries(Attention):
    """An attention layer whose cache is `Pages`."""

    ratio = 1

    def entry_size(self) -> int:
        raise NotImplementedError

    def spec(self, context: BuildContext) -> Any:
        plain = vars(Attention.spec(self, context))
        return EntriesSpec(**plain, entry_size=self.entry_size(), ratio=self.ratio)

    def bind(self, context: BuildContext, name: str) -> None:
        super().bind(context, name)
        self._store = context.ops.bind(StoreOp())

    def pages(self, batch: Batch) -> Pages:
        table, rows, positions, slots = batch.plans[self.backend]
        size = self.backend.spec.block_size
        return Pages(self.cache, table, rows, positions, slots, size, self.ratio)

    def store(self, batch: Batch, x: Tensor, more: Tensor | None = None) -> Pages:
        self._store(pages := self.pages(batch), x, more)
        return pages


class PagedCache(KeepsEntries):
    """A cache alone, which the layer that holds it writes and reads.

    Only if it is `attended` does `kv_cache_dtype` apply. `weights.rope` is the table of `rope`.
    """

    def __init__(
        self,
        size: int,
        ratio: int = 1,
        *,
        window: int | None = None,
        rope: Rope | None = None,
        attended: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(1, 1, size, window=window, rope=rope)
        self.ratio, self._attended, self._dtype = ratio, attended, dtype

    def entry_size(self) -> int:
        return self.head_dim

    def spec(self, context: BuildContext) -> Any:
        spec = super().spec(context)
        narrow = spec.cache_dtype if self._attended else None
        return replace(spec, cache_dtype=narrow, dtype=self._dtype or spec.dtype)
