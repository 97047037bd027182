"""From a format's groups, zero points and act-order to a scheme's."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vllm.api import CheckpointError, QuantScheme, StoredModule, pack_bits, unpack_bits


@dataclass(frozen=True)
class Groups:
    """A module's inputs in groups of `size`, or 0 for one. The last may be short."""

    module: StoredModule
    size: int

    @property
    def count(self) -> int:
        return -(-self.module.inputs // self.size) if self.size else 1

    def scheme(self, **values: Any) -> QuantScheme:
        """A scheme's groups are equal, so they may be smaller than the format's."""
        group = math.gcd(self.size, self.module.inputs) if self.count > 1 else 0
        return QuantScheme(group=group, **values)

    def spread(self, per_group: Tensor) -> Tensor:
        """From [outputs, count] to a column for each of the scheme's groups."""
        if not (group := self.scheme().group):
            return per_group
        repeated = per_group.repeat_interleave(self.size // group, dim=1)
        return repeated[:, : self.module.inputs // group]

    def integers(
        self,
        scheme: QuantScheme,
        packed: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        g_idx: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """For a weight `(packed - zeros) * scales`, whose input i is in the group `g_idx[i]`."""
        scales, module = self.spread(scales.float()), self.module
        tensors = {"weight": packed[:, : module.inputs * scheme.bits // 8], "scales": scales}
        if zeros is not None:
            steps = 2 ** (scheme.bits - 1) - self.spread(zeros.float())
            if scheme.offsets:
                tensors["offsets"] = steps * scales
            elif steps.any():
                raise CheckpointError(
                    f"The zero points of {module.name} are not in the middle, though the "
                    "quantization_config says that they are symmetric. Check that setting, and "
                    "checkpoint_format."
                )
        if g_idx is not None:
            in_order, order = g_idx.sort(stable=True) if scheme.reordered else (g_idx, None)
            size = self.size or module.inputs
            usual = torch.arange(module.inputs, device=packed.device) // size
            if not (in_order == usual).all():
                raise CheckpointError(
                    f"The group indices of {module.name} don't fit the quantization_config. Check "
                    "its group size and activation order."
                )
            if order is not None:
                values = unpack_bits(tensors["weight"], scheme.bits)[:, order]
                tensors |= {"weight": pack_bits(values, scheme.bits), "order": order}
        return tensors


def as_bytes(words: Tensor) -> Tensor:
    return words.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """The values in each row of int32 `words`, lowest bits first."""
    stream = as_bytes(words)
    return unpack_bits(torch.nn.functional.pad(stream, (0, -stream.shape[-1] % bits)), bits)
