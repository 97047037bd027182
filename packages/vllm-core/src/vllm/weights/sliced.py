"""Reading only one rank's part of a stored tensor."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import Protocol

import torch
from torch import Tensor

from vllm.sharding.split import Share


class Target(Protocol):
    """Where a loader copies a stored tensor to: a tensor, or a stand-in for one."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def device(self) -> torch.device: ...

    def copy_(self, tensor: Tensor, /) -> object: ...

    def normal_(self, *, std: float, generator: torch.Generator) -> object: ...


class Sliced:
    """Takes a whole tensor, and touches only what `shares` keep of its first axes.

    A loader that maps its files thereby reads only those pages.
    """

    def __init__(self, target: Target, shares: Sequence[Share | None]) -> None:
        self._target, self._shares, self.device = target, shares, target.device
        sizes = (x.size if x else size for x, size in zip(shares, target.shape, strict=False))
        self.shape = (*sizes, *target.shape[len(shares) :])

    def copy_(self, tensor: Tensor) -> None:
        target = self._target
        room = target if isinstance(target, Tensor) else tensor.new_empty(tuple(target.shape))
        for stored, kept in pieces(self._shares):
            room[kept].copy_(tensor[stored])
        if room is not target:
            target.copy_(room)

    def normal_(self, *, std: float, generator: torch.Generator) -> None:
        self._target.normal_(std=std, generator=generator)


class Adjusted:
    """Changes its tensor in place each time that it is filled."""

    def __init__(self, target: Tensor, adjust: Callable[[Tensor], object]) -> None:
        self._target, self._adjust = target, adjust
        self.shape, self.device = target.shape, target.device

    def copy_(self, tensor: Tensor) -> None:
        self._adjust(self._target.copy_(tensor))

    def normal_(self, *, std: float, generator: torch.Generator) -> None:
        self._adjust(self._target.normal_(std=std, generator=generator))


def sliced(target: Target, *shares: Share | None) -> Target:
    return Sliced(target, shares) if any(shares) else target


def pieces(shares: Sequence[Share | None]) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Each block that `shares` keep: its index in the whole tensor, and among what is kept."""

    def along(share: Share | None) -> list[tuple[slice, slice]]:
        if share is None:
            return [(slice(None), slice(None))]
        pairs = zip(share.spans, accumulate(map(len, share.spans)), strict=True)
        return [(slice(x.start, x.stop), slice(end - len(x), end)) for x, end in pairs]

    return (tuple(zip(*block, strict=True)) for block in product(*map(along, shares)))
