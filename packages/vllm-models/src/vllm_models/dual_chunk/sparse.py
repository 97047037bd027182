"""Vertical-and-slash sparsity for long prompts (Jiang et al., 2024).

In a head's map of attention, most of the weight lies on a few columns and diagonals. The last
queries of each step show which.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

SPARSE_TILE = 64
# Always kept, besides a head's budget.
_FIRST_COLUMNS, _NEAREST_DIAGONALS = 30, 100


@dataclass(frozen=True, kw_only=True)
class Sparsity:
    tile: ClassVar[int] = SPARSE_TILE  # For kernels to hold theirs to.

    threshold: int  # Sequences up to this long stay dense.
    probes: int  # How many queries choose the lines.
    max_spread: int  # If set, a head computes at most so many diagonals for each in its budget.

    def applies(self, start: int, count: int) -> bool:
        return start + count > self.threshold and count > self.probes


class LineBudgets(NamedTuple):
    """How many lines each head of one layer keeps."""

    columns: Tensor  # [heads, 1]
    diagonals: Tensor
    max_lines: int  # Of either kind, in any head.

    @classmethod
    def of(cls, pairs: list[tuple[int, int]], device: torch.device) -> "LineBudgets":
        lines = torch.tensor(pairs) + torch.tensor([_FIRST_COLUMNS, _NEAREST_DIAGONALS])
        columns, diagonals = lines.to(device).split(1, dim=1)
        return cls(columns, diagonals, int(lines.max()))


class SparsePattern(NamedTuple):
    """Query i sees an earlier key j if `columns[j]`, or `bands[i // TILE - j // TILE]`.

    A band is a diagonal of whole tiles. Band 0 is always there.
    """

    columns: Tensor  # bool [heads, keys]
    bands: Tensor  # bool [heads, tiles]

    def mask(self, queries: range) -> Tensor:
        """[heads, queries, keys up to the last query], leaving causality aside."""
        tiles = torch.arange(queries.stop, device=self.bands.device) // SPARSE_TILE
        distances = (tiles[queries.start :, None] - tiles).clamp(min=0)
        return self.bands[:, distances] | self.columns[:, None, : queries.stop]


def line_weights(scores: Tensor) -> Tensor:
    """From the last queries' masked scores, the weight on each column and at each distance.

    [heads, queries, keys] becomes [2, heads, keys].
    """
    heads, queries, keys = scores.shape
    probs = F.pad(scores.softmax(-1), (queries, 0))
    # Moving each row one further left than the one above stands the diagonals upright.
    skewed = probs.as_strided((heads, queries, keys), (probs.stride(0), queries + keys + 1, 1), 1)
    return torch.stack([probs[:, :, queries:].sum(1), skewed.sum(1).flip(-1)])


def choose_pattern(
    columns: Tensor, diagonals: Tensor, budgets: LineBudgets, sparsity: Sparsity
) -> SparsePattern:
    """From `line_weights`, which are overwritten."""
    columns[:, :_FIRST_COLUMNS] = diagonals[:, :_NEAREST_DIAGONALS] = 1 + sparsity.probes
    chosen = _best(diagonals, budgets.diagonals, budgets.max_lines)
    kept = F.pad((diagonals + 1e-20) * chosen, (0, -diagonals.shape[1] % SPARSE_TILE))
    by_tile = kept.unflatten(1, (-1, SPARSE_TILE))
    weights = by_tile.sum(2)
    weights[:, 1:] += by_tile[:, :-1, 1:].sum(2)  # A diagonal runs through two bands, mostly.
    bands = weights > 0
    if sparsity.max_spread:
        allowed = -(-budgets.diagonals * sparsity.max_spread // SPARSE_TILE)
        weights[:, 0] = torch.inf
        bands &= _best(weights, allowed, weights.shape[1])
    return SparsePattern(_best(columns, budgets.columns, budgets.max_lines), bands)


def _best(weights: Tensor, counts: Tensor, max_lines: int) -> Tensor:
    """Marks the `counts` highest of each row."""
    order = weights.topk(min(max_lines, weights.shape[1])).indices
    ranks = torch.arange(order.shape[1], device=weights.device)
    return torch.zeros_like(weights, dtype=torch.bool).scatter_(1, order, ranks < counts)
