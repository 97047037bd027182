"""Checkpoints that hold one projection of all experts in one tensor.

Such a stack is shown to quantization methods and to shard rules as a module for each expert.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.weights.packed import TargetGroups
from vllm.weights.sliced import Target
from vllm.weights.slots import Slots

# What follows a stack's name, for the kinds of tensor where that isn't "_" and the kind.
_SUFFIXES = {"weight": "", "weight_scale_inv": "_scale_inv"}
_NEVER_TRANSPOSED = "blocks", "scales"  # MXFP4's.


@dataclass(frozen=True, kw_only=True)
class Stacking:
    """How a family stacks its experts. By default [experts, outputs, inputs], gates first."""

    transposed: bool = False  # [experts, inputs, outputs]
    interleaved: bool = False  # The gate's and the up projection's outputs alternate.


@dataclass(frozen=True)
class Stack:
    """The tensors `owner.name` and `owner.name_KIND`, as the modules `owner.EXPERT.name`."""

    owner: str
    name: str
    experts: int
    outputs: int
    stacking: Stacking
    stored: Mapping[str, Tensor] | None  # The owner's tensors, as `Slots.stored` lists them.

    def module(self, expert: int) -> str:
        return f"{self.owner}.{expert}.{self.name}"

    def kinds(self) -> dict[str, Tensor]:
        """What the files hold of it, by the names that a module's tensors have."""
        named = {suffix: kind for kind, suffix in _SUFFIXES.items()}
        suffixes = {
            name.removeprefix(self.name): tensor
            for name, tensor in (self.stored or {}).items()
            if f"{name}_".startswith(f"{self.name}_")
        }
        return {named.get(suffix, suffix[1:]): tensor for suffix, tensor in suffixes.items()}

    def list_modules(self, slots: Slots) -> None:
        spelling, _ = slots.stored(self.owner)
        one = {kind: self.of_expert(kind, x, 0) for kind, x in self.kinds().items()}
        for expert in range(self.experts):
            slots.describe(self.module(expert), f"{spelling}.{self.name}", one)

    def of_expert(self, kind: str, stack: Tensor, expert: int) -> Tensor:
        if self.is_shared(stack):
            return stack
        tensor = stack[expert].t() if self.transposes(kind, stack.ndim - 1) else stack[expert]
        if self.stacking.interleaved and tensor.shape[:1] == (self.outputs,):
            return tensor.unflatten(0, (-1, 2)).transpose(0, 1).flatten(0, 1)
        return tensor

    def is_shared(self, stack: Tensor) -> bool:
        """Whether it is one number for all experts, as an input's scale may be."""
        return stack.numel() == 1 and stack.shape[:1] != (self.experts,)

    def transposes(self, kind: str, axes: int) -> bool:
        return self.stacking.transposed and axes == 2 and kind not in _NEVER_TRANSPOSED

    def targets(self, by_expert: Mapping[int, TargetGroups]) -> TargetGroups:
        """Under the stack's names, from those of the modules of the experts that a rank has."""
        stacked: list[dict[str, Target]] = []
        for groups in zip(*by_expert.values(), strict=True):
            stacked.append({})
            for kind in (name.rpartition(".")[2] for name in groups[0]):
                each = {
                    expert: group[f"{self.module(expert)}.{kind}"]
                    for expert, group in zip(by_expert, groups, strict=True)
                }
                name = f"{self.owner}.{self.name}{_SUFFIXES.get(kind, '_' + kind)}"
                stacked[-1][name] = _StackTarget(self, kind, each)
        return stacked


class _StackTarget:
    def __init__(self, stack: Stack, kind: str, by_expert: Mapping[int, Target]) -> None:
        self._stack, self._kind, self._by_expert = stack, kind, by_expert
        first = next(iter(by_expert.values()))
        self.device, one = first.device, tuple(first.shape)
        if stack.stacking.interleaved and one[:1] not in ((), (1,), (stack.outputs,)):
            raise CheckpointError(
                f"{stack.owner}.{stack.name} has a {kind} for blocks of outputs, which isn't "
                "implemented where gates and up projections alternate."
            )
        if (stored := stack.kinds().get(kind)) is not None and stack.is_shared(stored):
            self.shape = one
        else:
            self.shape = stack.experts, *(one[::-1] if stack.transposes(kind, len(one)) else one)

    def copy_(self, tensor: Tensor) -> None:
        for expert, target in self._by_expert.items():
            target.copy_(self._stack.of_expert(self._kind, tensor, expert))

    def normal_(self, *, std: float, generator: torch.Generator) -> None:
        for target in self._by_expert.values():
            target.normal_(std=std, generator=generator)
