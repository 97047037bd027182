"""Matching a checkpoint's tensors to the places that a model keeps for them."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.weights.sliced import Target

_NAMES_SHOWN = 5
_ROWS_COMPARED = 4096  # At a time.


class Slot(NamedTuple):
    # A loader calls its `copy_`. It may be a view: part of a merged weight, or a transposed one.
    target: Target
    is_gain: bool = False  # A norm's weight, whose neutral value is one.


class Slots:
    """Every tensor that a model expects, by its name in a checkpoint."""

    def __init__(
        self,
        renames: Mapping[str, str],
        ignored: Sequence[str],
        catalog: Callable[[], Mapping[str, Tensor] | None] = lambda: None,
        peek: Callable[[Callable[[str], bool]], Mapping[str, Tensor]] = lambda wanted: {},
    ) -> None:
        self.by_name: dict[str, Slot] = {}
        self.ties: dict[str, str] = {}  # From a name to that of the tensor which it shares.
        self._renames = renames
        self._ignored = list(ignored)
        self._passed: set[str] = set()  # Names of tensors and of whole modules.
        self._catalog, self._peek = catalog, peek

    def add(self, name: str, target: Target, is_gain: bool = False) -> None:
        self.by_name[name] = Slot(target, is_gain)

    def stored(self, module: str) -> tuple[str, dict[str, Tensor] | None]:
        """A module's name in the checkpoint, and what `WeightLoader.catalog` lists for it."""
        return (module, None) if self._modules is None else self._modules.get(module, (module, {}))

    def describe(self, module: str, spelling: str, tensors: dict[str, Tensor]) -> None:
        """Have `stored` list a module that the files hold only as part of larger tensors."""
        if self._modules is not None:
            self._modules[module] = spelling, tensors

    @cached_property
    def _modules(self) -> dict[str, tuple[str, dict[str, Tensor]]] | None:
        if (catalog := self._catalog()) is None:
            return None
        modules: dict[str, tuple[str, dict[str, Tensor]]] = {}
        for source, tensor in catalog.items():
            module, _, kind = self.renamed(source).rpartition(".")
            modules.setdefault(module, (source.rpartition(".")[0], {}))[1][kind] = tensor
        return modules

    def renamed(self, name: str) -> str:
        for pattern, replacement in self._renames.items():
            name = re.sub(pattern, replacement, name)
        return name

    def ignore(self, name: str) -> None:
        """Pass over a tensor, or all of a module's, unless a layer expects it."""
        self._passed.add(name)

    def peek(self, name: str) -> Tensor | None:
        """The stored tensor that would fill `name`, if there is one."""
        found = self._peek(lambda source: self.renamed(source) == name)
        return next(iter(found.values()), None)

    def tie(self, name: str, original: str) -> bool:
        """Whether `name` may share the tensor `original`: it isn't stored, or only as a copy."""
        if (own := self.peek(name)) is not None:
            other = self.peek(original)
            if other is None or not is_copy(own, other):
                return False
            if own.dtype != other.dtype and not is_copy(other, own):
                return False
        self.ignore(name)
        self.ties[name] = original
        return True

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(slot.target.shape) for name, slot in self.by_name.items()}

    def identify(
        self, stored: Iterable[tuple[str, Sequence[int]]], shapes: Mapping[str, tuple[int, ...]]
    ) -> tuple[dict[str, str], list[str]]:
        """Which of the `stored` tensors fills each of `shapes`, and which ones are unexpected."""
        sources: dict[str, str] = {}
        unexpected = []
        for source, shape in stored:
            name = self.renamed(source)
            if name in sources:
                raise CheckpointError(
                    f"The checkpoint holds {name} twice (as {sources[name]} and {source}). "
                    "Remove the stale file or tensor."
                )
            if name in shapes:
                if tuple(shape) != (expected := shapes[name]):
                    raise CheckpointError(
                        f"{source} has the shape {tuple(shape)}, but config.json implies "
                        f"{expected}. Check that the config belongs to these weights."
                    )
                sources[name] = source
            elif not self._is_ignored(name):
                unexpected.append(source)
        return sources, unexpected

    def match(self, stored: Iterable[tuple[str, Sequence[int]]]) -> dict[str, Target]:
        """From each stored tensor's name and shape to where it goes. All slots must be filled."""
        sources, unexpected = self.identify(stored, self.shapes())
        missing = [name for name in self.by_name if name not in sources]
        if missing or unexpected:
            problems = [f"lacks {some_names(missing)}"] if missing else []
            problems += [f"has the unexpected {some_names(unexpected)}"] if unexpected else []
            raise CheckpointError(
                f"The checkpoint {' and '.join(problems)}. Check that config.json belongs to these "
                "weights, or download the model again."
            )
        return {source: self.by_name[name].target for name, source in sources.items()}

    def _is_ignored(self, name: str) -> bool:
        owners = accumulate(name.split("."), "{}.{}".format)
        return not self._passed.isdisjoint(owners) or any(re.search(p, name) for p in self._ignored)


def is_copy(tensor: Tensor, original: Tensor) -> bool:
    """Whether `original` has the same values, once it has the same type."""
    if tensor.shape != original.shape:
        return False
    parts = (torch.atleast_1d(each).split(_ROWS_COMPARED) for each in (tensor, original))
    return all(own.equal(other.to(own.dtype)) for own, other in zip(*parts, strict=True))


def some_names(names: Collection[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(sorted(names)[:_NAMES_SHOWN]) + (f" and {rest} more" if rest > 0 else "")
