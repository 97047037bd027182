"""What LoRA adapters add to a layer's output."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from vllm.ops.base import Op
from vllm.ops.dense import ActivationOp

LORA_TILE = 32


class LoraRouting(NamedTuple):
    """A step's tokens, grouped by their adapter's slot. Slot -1 is the base model, and padding."""

    order: Tensor  # int32 [tokens]: each group's tokens in turn.
    # int32 [n * 3]: the groups in pieces of up to LORA_TILE, each as (slot, index in `order`,
    # count). `n` depends only on the step's shape, and spare tiles have a count of 0.
    tiles: Tensor
    groups: list[tuple[int, int, int]]  # Whole, in the same form. Not for a capturable kernel.


class LoraWeights(NamedTuple):
    """One layer's A and B matrices in every slot, padded with zeros."""

    lora_a: Tensor  # [slots, parts * rank, inputs]
    lora_b: Tensor  # [slots, outputs, rank]
    ranks: Tensor  # int32 [slots]: the most that any part uses. At 0, the matrices are stale.


@dataclass(eq=False)
class LoraOp(Op):
    """Adds `x @ lora_a.T @ lora_b.T` to `base`, each token with its own slot's, and then activates.

    `base` may be overwritten. The outputs are `parts` side by side, each with its own A and B.
    """

    capturable: ClassVar[bool] = False

    in_features: int
    parts: tuple[int, ...]
    rank: int  # A multiple of 16.
    lookup: bool  # `x` is int32 [tokens], and stands for rows with a single one.
    activation: ActivationOp | None  # Already bound.
    dtype: torch.dtype

    def __call__(
        self, x: Tensor, base: Tensor, weights: LoraWeights, routing: LoraRouting
    ) -> Tensor:
        ranks = weights.ranks.tolist()
        for slot, first, count in routing.groups:
            if slot < 0 or not (used := ranks[slot]):
                continue
            tokens = routing.order[first : first + count]
            inputs = x.index_select(0, tokens)
            parts_a = weights.lora_a[slot].split(self.rank)
            deltas = [
                (lora_a[:used, inputs].T if self.lookup else inputs @ lora_a[:used].T)
                @ lora_b[:, :used].T
                for lora_a, lora_b in zip(
                    parts_a, weights.lora_b[slot].split(list(self.parts)), strict=True
                )
            ]
            base.index_add_(0, tokens, torch.cat(deltas, dim=1))
        return self.activation(base) if self.activation else base
