"""Reading only one rank's part of a stored tensor."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, product
from typing import Protocol

import torch
from torch import Tensor

from vllm.sharding.split import Shard


class Target(Protocol):
    """Where a loader copies a stored tensor to: a tensor, or a stand-in for one."""

    @property
    def shape(self) -> Sequence[int]: ...

    @property
    def device(self) -> torch.device: ...

    def copy_(self, tensor: Tensor, /) -> object: ...

    def normal_(self, *, std: float, generator: torch.Generator) -> object: ...


class Sliced:
    """Takes a whole tensor, and touches only what `shards` keep of its first axes.

    A loader that maps its files thereby reads only those pages.
    """

    def __init__(self, target: Target, shards: Sequence[Shard | None]) -> None:
        self._target, self._shards, self.device = target, shards, target.device
        sizes = (x.size if x else size for x, size in zip(shards, target.shape, strict=False))
        self.shape = (*sizes, *target.shape[len(shards) :])

    def copy_(self, tensor: Tensor) -> None:
        target = self._target
        room = target if isinstance(target, Tensor) else tensor.new_empty(tuple(target.shape))
        for stored, kept in pieces(self._shards):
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


class Deferred:
    """Hands what it is given to a function."""

    def __init__(
        self, shape: Sequence[int], device: torch.device, write: Callable[[Tensor], None]
    ) -> None:
        self.shape, self.device, self._write = shape, device, write

    def copy_(self, tensor: Tensor) -> None:
        self._write(tensor)

    def normal_(self, *, std: float, generator: torch.Generator) -> None:
        room = torch.empty(tuple(self.shape), device=self.device)
        self._write(room.normal_(std=std, generator=generator))


def sliced(target: Target, *shards: Shard | None) -> Target:
    return Sliced(target, shards) if any(shards) else target


def pieces(shards: Sequence[Shard | None]) -> Iterator[tuple[tuple[slice, ...], ...]]:
    """Each block that `shards` keep: its index in the whole tensor, and among what is kept."""

    def along(shard: Shard | None) -> list[tuple[slice, slice]]:
        if shard is None:
            return [(slice(None), slice(None))]
        pairs = zip(shard.spans, accumulate(map(len, shard.spans)), strict=True)
        return [(slice(x.start, x.stop), slice(end - len(x), end)) for x, end in pairs]

    return (tuple(zip(*block, strict=True)) for block in product(*map(along, shards)))
