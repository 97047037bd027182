"""The cross-attention cache: runs the encoder as requests are admitted, and keeps its results."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vllm.cache.spec import NULL_BLOCK
from vllm.config import EngineConfig
from vllm.encoders.batching import Encoder
from vllm.layers.batch import Batch
from vllm.layers.cross_attention import CrossAttention
from vllm.ops.attention import BatchLayout
from vllm.ops.staging import STAGING_SLACK, Staging
from vllm.platform import Platform, StepShape
from vllm.runner.feature import RunnerFeature, Step
from vllm.scheduler.plan import Admission
from vllm.types.encoder_input import EncoderInput

if TYPE_CHECKING:
    from vllm.runner.runner import Runner

_NO_SLOT = 0  # All of its blocks are the null block.
_SPARE_SLOTS = 8  # So many are kept for their inputs' sake, before unused memory is spared.


class CrossSlots:
    """Which slot each row reads. Rows with the same input share one.

    The scheduler uses no more rows than there are slots, so a row can always have one.
    """

    def __init__(self, rows: int) -> None:
        self.by_row = np.full(rows, _NO_SLOT, np.int32)
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}  # Of each slot that was ever filled.
        self._readers: Counter[int] = Counter()
        self._unread: OrderedDict[int, None] = OrderedDict()  # Least recently used first.

    def release(self, row: int) -> None:
        if (slot := int(self.by_row[row])) != _NO_SLOT:
            self.by_row[row] = _NO_SLOT
            self._readers[slot] -= 1
            if not self._readers[slot]:
                self._unread[slot] = None

    def take(self, row: int, content_hash: bytes, slots: int) -> bool:
        """For a row that has none, of so many `slots`. Returns whether it must be filled."""
        slot = self._by_hash.get(content_hash)
        if is_new := slot is None:
            if len(self._hashes) < slots and len(self._unread) <= _SPARE_SLOTS:
                slot = len(self._hashes) + 1
            else:
                slot = next(iter(self._unread))
                self._by_hash.pop(self._hashes[slot], None)
            self._by_hash[content_hash], self._hashes[slot] = slot, content_hash
        assert slot is not None
        self._unread.pop(slot, None)
        self._readers[slot] += 1
        self.by_row[row] = slot
        return is_new

    def forget(self) -> None:
        """Let no later row share what the slots hold now."""
        self._by_hash.clear()
        self._hashes = dict.fromkeys(self._hashes, b"")


class CrossAttentionCache(RunnerFeature):
    """The encoder runs apart from a step's tokens, so any step may be replayed."""

    def __init__(self, config: EngineConfig, platform: Platform, encoder: Encoder) -> None:
        self._platform, self._encoder = platform, encoder
        layers = [x for x in encoder.model.modules() if isinstance(x, CrossAttention)]
        rows = config.scheduler_config.max_num_seqs
        self._slots = CrossSlots(rows)
        self._unfilled: dict[int, EncoderInput] = {}  # By slot.
        self._batch_size = min(
            max(map(len, encoder.fullest_batches()), default=1), rows, config.step_tokens
        )
        # A quantized checkpoint may leave only some layers to be absorbed.
        self._absorbed = next((x for x in layers if x.absorbed), None)
        paged = [x for x in layers if not x.absorbed]
        self._paged = _PagedKV(platform, paged, rows, self._batch_size) if paged else None

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens + (self._paged.backend.staging_words(max_tokens) if self._paged else 0)

    def attach(self, runner: "Runner") -> None:
        self._cache = runner.cache

    def reserve_memory(self) -> None:
        for batch in self._encoder.fullest_batches():
            batch = batch[: self._batch_size]
            self._fill(batch, np.full(len(batch), _NO_SLOT, np.int32))

    def forget(self) -> None:
        self._slots.forget()

    def admit(self, admission: Admission) -> None:
        row = admission.row
        self._slots.release(row)
        for each in admission.encoder_inputs:  # A dummy step's requests have none.
            if self._slots.take(row, each.content_hash, self._cache.layout.cross_slots):
                self._unfilled[int(self._slots.by_row[row])] = each

    def begin(self, step: Step) -> None:
        while self._unfilled:
            slots = list(self._unfilled)[: self._batch_size]
            self._fill([self._unfilled.pop(slot) for slot in slots], np.array(slots, np.int32))

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        slots = self._slots.by_row[step.spans.rows].repeat(step.spans.counts)
        if self._absorbed:
            batch.cross_slots = staging.ints(slots, len(batch.token_ids), _NO_SLOT)
        if self._paged:
            self._paged.stage(step.shape, slots, batch, staging)

    def _fill(self, inputs: Sequence[EncoderInput], slots: np.ndarray) -> None:
        features = torch.stack(list(self._encoder.run(inputs)))
        if self._absorbed:
            self._absorbed.cache[self._platform.upload(slots)] = features
        if self._paged:
            self._paged.store(features.flatten(0, 1), slots)


class _PagedKV:
    """For the layers that an attention backend serves. All are alike."""

    def __init__(
        self, platform: Platform, layers: list[CrossAttention], rows: int, batch_size: int
    ) -> None:
        self._layers, self._first = layers, layers[0]
        first, self.backend = self._first, self._first.backend
        blocks = np.arange(rows * first.slot_blocks, dtype=np.int32).reshape(rows, -1) + 1
        self._table = np.insert(blocks, _NO_SLOT, NULL_BLOCK, axis=0)
        self._device_table = platform.upload(self._table)
        tokens = batch_size * first.length
        self._staging = Staging(
            platform, tokens * 2 + first.writer.staging_words(tokens) + STAGING_SLACK
        )

    def stage(self, shape: StepShape, slots: np.ndarray, batch: Batch, staging: Staging) -> None:
        layout = BatchLayout(
            shape=shape,
            rows=slots,
            starts=np.full_like(slots, self._first.length - 1),
            counts=np.ones_like(slots),
            table=self._table,
            device_table=self._device_table,
            positions=batch.positions,  # Neither is used, as nothing is rotated or stored.
            slots=batch.positions,
        )
        batch.plans[self.backend] = self.backend.plan(layout, staging)

    def store(self, features: Tensor, slots: np.ndarray) -> None:
        first, staging = self._first, self._staging
        positions, size = np.arange(first.length, dtype=np.int32), first.backend.spec.block_size
        places = self._table[slots[:, None], positions // size] * size + positions % size
        layout = BatchLayout(
            shape=StepShape(len(features), False),
            rows=slots,
            starts=np.zeros_like(slots),
            counts=np.full_like(slots, first.length),
            table=self._table,
            device_table=self._device_table,
            positions=staging.ints(np.tile(positions, len(slots))),
            slots=staging.ints(places),
        )
        plan = first.writer.plan(layout, staging)
        staging.flush()
        qkv = features.new_zeros(len(features), 3 * first.num_heads * first.head_dim)
        for layer in self._layers:
            layer.store(features, qkv, plan)
