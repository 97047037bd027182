"""The tensors of recurrent state, and each row's slot in them."""

import math

import numpy as np
import torch

from vllm.cache.spec import StateMove
from vllm.layers.recurrent import Recurrent
from vllm.ops.staging import Staging
from vllm.ops.state import StateLayout
from vllm.platform import Platform, StepShape

_SPAN_WORDS = 6


class DeviceStates:
    def __init__(self, layers: list[Recurrent], rows: int, platform: Platform) -> None:
        self._layers, self._platform = layers, platform
        self._slots = np.zeros(rows, np.int32)
        self.slot_bytes = sum(math.prod(x.spec.shape) * x.spec.dtype.itemsize for x in layers)
        self.staging_words = rows * _SPAN_WORDS + 1
        self.allocate(0)

    def allocate(self, slots: int) -> None:
        """Besides the null block."""
        for layer in self._layers:
            shape, dtype = layer.spec
            layer.state = torch.empty(1 + slots, *shape, dtype=dtype, device=self._platform.device)

    def stage(
        self,
        rows: np.ndarray,
        counts: np.ndarray,
        moves: list[StateMove],
        shape: StepShape,
        staging: Staging,
    ) -> StateLayout:
        spans = np.zeros((len(rows), _SPAN_WORDS), np.int32)
        spans[:, 0], spans[:, 1] = counts.cumsum() - counts, counts
        spans[:, 2:4] = self._slots[rows, None]
        if moves:
            indices = {row: index for index, row in enumerate(rows.tolist())}
            for row, *move in moves:
                spans[indices[row], 2:] = move
            self._slots[rows] = spans[:, 2]
        limit = min(shape.tokens, len(self._slots))
        staged = staging.ints(spans, limit * _SPAN_WORDS)
        return StateLayout(shape, spans, staged, staging.ints(np.array([len(rows)])))
