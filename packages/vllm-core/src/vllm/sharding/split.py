"""Shard rules: which of an axis's features each rank keeps."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from vllm.sharding.group import Group

_ALIGNMENT = 8  # Kernels and packed weights want a multiple of this many features.
_QUANTIZED_ALIGNMENT = 128  # The usual group of inputs that share a scale.


class Part(NamedTuple):
    """A stretch of an axis, made of units that stay whole, such as heads."""

    units: int
    width: int

    @classmethod
    def aligned(cls, size: int, ranks: int, quantized: bool = False) -> Self | None:
        """For features that may be cut anywhere. None if there are too few to go round."""
        widths = [_QUANTIZED_ALIGNMENT] * quantized + [_ALIGNMENT, 1]
        fits = (width for width in widths if size % width == 0 and size // width >= ranks)
        return next((cls(size // width, width) for width in fits), None)

    @staticmethod
    def covering(parts: "Iterable[Part]", size: int) -> "tuple[Part, ...]":
        """`parts`, which must fill an axis of `size` features if there are any."""
        parts = tuple(parts)
        if parts and (total := sum(map(math.prod, parts))) != size:
            raise ValueError(f"`parts` has {total} features in all, and the layer has {size}.")
        return parts


def partition(units: int, rank: int, ranks: int) -> range:
    """One rank's units. With fewer units than ranks, neighbours have the same one."""
    first = units * rank // ranks
    return range(first, max(first + 1, units * (rank + 1) // ranks))


@dataclass(frozen=True)
class Shard:
    """What one rank keeps of an axis of `size` features: `spans`, end to end."""

    size: int
    spans: tuple[range, ...]

    @classmethod
    def of(cls, size: int, features: Iterable[int]) -> Self:
        spans: list[range] = []
        for feature in features:
            first = spans.pop().start if spans and spans[-1].stop == feature else feature
            spans.append(range(first, feature + 1))
        return cls(size, tuple(spans))

    @property
    def local_size(self) -> int:
        return sum(map(len, self.spans))

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """From the whole axis. If the tensor packs several features in a place, so does this."""
        spans = self.scaled(tensor.shape[axis]).spans or [range(0)]
        parts = [tensor.narrow(axis, span.start, len(span)) for span in spans]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def scaled(self, size: int) -> Self:
        """The places that hold its features, if the axis is packed into `size` of them."""
        ends = ((x.start * size // self.size, -(-x.stop * size // self.size)) for x in self.spans)
        return type(self)(size, tuple(range(*pair) for pair in ends))

    def within(self, start: int, size: int) -> Self:
        """Its shard of one stretch of the axis."""
        spans = (range(max(x.start - start, 0), min(x.stop - start, size)) for x in self.spans)
        return type(self)(size, tuple(filter(None, spans)))


class Split(NamedTuple):
    """An axis of `parts` side by side. Each part's units are partitioned among the ranks."""

    parts: tuple[Part, ...]
    group: Group

    def shard(self, rank: int | None = None) -> Shard:
        rank, start, spans = self.group.rank if rank is None else rank, 0, []
        for units, width in self.parts:
            own = partition(units, rank, self.group.size)
            spans.append(range(start + own.start * width, start + own.stop * width))
            start += units * width
        return Shard(start, tuple(spans))

    def widths(self) -> list[int]:
        """Of each rank's shard."""
        return [self.shard(rank).local_size for rank in range(self.group.size)]

    def grain(self) -> int:
        """The largest number that divides every cut."""
        shards = map(self.shard, range(self.group.size))
        return math.gcd(
            *(end for x in shards for span in x.spans for end in (span.start, span.stop))
        )

    def repeated(self, times: int) -> "Split":
        return Split(self.parts * times, self.group)


class Partial(NamedTuple):
    """One rank's term of a sum that has yet to be all-reduced."""

    ranks: int

    def take(self, tensor: Tensor, axis: int = 0) -> Tensor:
        """A term that would do, given the sum."""
        return tensor / self.ranks


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """What one rank has of the features that enter and leave a layer. The default is all."""

    inputs: Mapping[int, Shard | Partial] = field(default_factory=dict)  # By index among tensors.
    output: Shard | Partial | None = None
