"""Weights that a kernel lays out in its own way, and that can be filled again in place."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any, TypeVar

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.ops.scheme import Tensors
from vllm.weights.sliced import Target

T = TypeVar("T")

# By a checkpoint's names. Those in one mapping mean nothing apart: a weight and its scales, say.
TargetGroups = Sequence[Mapping[str, Target]]

_CONSTANTS = type(None), int, float, str, Enum, torch.dtype


class PackedWeights:
    """One layer's tensors, from the loaded form, which a checkpoint fills, to its kernel's form.

    What packing has copied is dropped. To load again, that is allocated for the moment, filled and
    packed, and the result is copied over the old one, so every address stays the same.
    """

    # If the kernel can undo its packing. Otherwise a layer that was copied is replaced whole.
    unpack: Callable[[], Tensors] | None = None

    def __init__(self, tensors: Tensors, find_targets: Callable[[Tensors], TargetGroups]) -> None:
        self.tensors = tensors  # In the loaded form. Later, only those that the kernel reads as is.
        self._forms = {kind: (x.shape, x.dtype, x.device) for kind, x in tensors.items()}
        self.device = next(iter(tensors.values())).device
        self._find_targets = find_targets
        groups = find_targets(tensors)
        self.targets = _merged(groups)  # Empty unless the loaded form is being filled.
        self.shapes = {name: tuple(target.shape) for name, target in self.targets.items()}
        self._group_of = {name: names for names in map(frozenset, groups) for name in names}
        self._steps: list[Callable[[Any], Any]] = []
        self._packed: Any = dict(tensors)
        self._has_copies = False
        self._filling: Tensors | None = None  # All of the loaded form, during a reload.
        self._arrived: set[str] = set()

    def pack(self, step: Callable[[Any], T]) -> T:
        """Apply `step` to `tensors`, or to what the step before returned, now and at each reload.

        It must leave its input unchanged, and return tensors in tuples, lists and dicts.
        """
        self._steps.append(step)
        self._packed, self.unpack, self.targets = step(self._packed), None, {}
        held = set(map(_storage, self.held()))
        self.tensors = {kind: x for kind, x in self.tensors.items() if _storage(x) in held}
        self._has_copies = bool(held - set(map(_storage, self.tensors.values())))
        return self._packed

    def opaque_type(self) -> type | None:
        """That of something in the packed form whose tensors can't be reached, if there is one."""
        leaves = _leaves(self._packed)
        return next((type(x) for x in leaves if not isinstance(x, (Tensor, *_CONSTANTS))), None)

    def missing(self, coming: Collection[str] = ()) -> set[str]:
        """The names that it would still need, beside those written so far and those `coming`."""
        given = self._arrived.union(coming)
        if self._is_replaced_whole and not all(map(self._is_kept_bias, given)):
            return {name for name in self.shapes if not self._is_kept_bias(name)} - given
        return {other for name in given for other in self._group_of[name]} - given

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """They take effect by `finish`. The caller may reuse their memory at once."""
        if self._filling is None:
            self._start_filling()
        for name, tensor in tensors.items():
            if self._group_of[name] <= self._arrived:  # It comes again, and so must its group.
                self._arrived -= self._group_of[name]
            # A target keeps what it is given until the rest of its group has come.
            is_complete = self._group_of[name] <= tensors.keys()
            self.targets[name].copy_(tensor if is_complete else tensor.clone())
            self._arrived.add(name)

    def finish(self) -> None:
        """Nothing may be `missing`."""
        assert self._filling is not None
        only_biases = self._is_replaced_whole and all(map(self._is_kept_bias, self._arrived))
        if self._has_copies and not only_biases:
            packed: Any = dict(self._filling)
            for step in self._steps:
                packed = step(packed)
            self._copy_over(packed)
        self.abandon()

    def abandon(self) -> set[str]:
        """Stop filling. Returns the names that had been written."""
        arrived = self._arrived
        self._filling, self._arrived, self.targets = None, set(), {}
        return arrived

    def held(self) -> list[Tensor]:
        """What its kernel reads."""
        return [leaf for leaf in _leaves(self._packed) if isinstance(leaf, Tensor)]

    @property
    def _is_replaced_whole(self) -> bool:
        return len(self.tensors) < len(self._forms) and not self.unpack

    def _is_kept_bias(self, name: str) -> bool:
        return name.endswith(".bias") and "bias" in self.tensors

    def _start_filling(self) -> None:
        filling = (self.unpack() if self.unpack else {}) | self.tensors
        for kind, (shape, dtype, device) in self._forms.items():
            if kind not in filling:
                filling[kind] = torch.empty(shape, dtype=dtype, device=device)
        self._filling, self.targets = filling, _merged(self._find_targets(filling))

    def _copy_over(self, packed: Any) -> None:
        old, new = list(_leaves(self._packed)), list(_leaves(packed))
        if list(map(_layout, old)) != list(map(_layout, new)):
            raise CheckpointError(
                f"The kernel of {next(iter(self.shapes))} lays the new values out otherwise than "
                "the old ones, so they can't be loaded in place. Start a new engine with them."
            )
        for target, source in zip(old, new, strict=True):
            if isinstance(target, Tensor) and target.data_ptr() != source.data_ptr():
                target.copy_(source)


def _merged(groups: TargetGroups) -> dict[str, Target]:
    return {name: target for group in groups for name, target in group.items()}


def _leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, tuple | list | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _leaves(item)
    else:
        yield nested


def _layout(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
