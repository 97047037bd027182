"""Linear layers on quantized weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm.ops.dense import LinearOp
from vllm.ops.scheme import QuantScheme, Tensors

_CHUNK = 2**24  # Weights that the reference dequantizes at a time.


@dataclass(eq=False)
class QuantizedLinearOp(LinearOp):
    """The reference dequantizes on every call, so it saves memory but not time."""

    scheme: QuantScheme

    def tensors(self) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
        packed = self.scheme.tensors(self.in_features, self.out_features, self.dtype)
        return super().tensors() | packed

    def prepare(self, tensors: Tensors) -> Any:
        return tensors

    def __call__(self, x: Tensor, weights: Any) -> Tensor:
        inputs = x.float()
        if self.scheme.activations:
            order = weights.get("order", slice(None))  # Groups follow the weight's columns.
            inputs = inputs.clone()
            inputs[..., order] = self.scheme.quantize_activations(
                inputs[..., order], weights.get("input_scale")
            )
        step = max(1, _CHUNK // self.in_features)
        chunks = (slice(row, row + step) for row in range(0, self.out_features, step))
        out = torch.cat([F.linear(inputs, self._rows(weights, rows)) for rows in chunks], -1)
        return (out + weights["bias"] if self.bias else out).to(self.dtype)

    def row_reader(self, weights: Any) -> Callable[[Tensor], Tensor]:
        """A kernel that has a `prepare` of its own needs this too: an embedding may be packed."""
        return partial(self._read_rows, weights)

    def _read_rows(self, weights: Tensors, index: Tensor) -> Tensor:
        return self._rows(weights, index).to(self.dtype)

    def _rows(self, weights: Tensors, rows: slice | Tensor) -> Tensor:
        shared = self.scheme.SHARED
        part = {kind: each if kind in shared else each[rows] for kind, each in weights.items()}
        return self.scheme.dequantize(part)
