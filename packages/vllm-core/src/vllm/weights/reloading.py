"""Loading some or all of a running model's tensors again, in place."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError
from vllm.weights.packed import PackedWeights
from vllm.weights.slots import Slots, is_copy, some_names


class Reloader:
    """Keeps a model's slots. No address changes, so captured graphs stay valid.

    The caller sees to it that no step runs during an update, and drops the cached prefixes after.
    """

    def __init__(
        self,
        slots: Slots,
        packed: Sequence[PackedWeights],
        refreshes: Sequence[Callable[[], None]],
        refusal: str | None,
    ) -> None:
        """`slots` are those that belong to none of `packed`. `refreshes` end each update."""
        self._slots, self._packed, self._refreshes = slots, packed, refreshes
        self._refusal = refusal
        self._unfinished: list[PackedWeights] = []

    def check(self, tensors: Mapping[str, Tensor], *, more: bool = False) -> None:
        """Raise if `load` would refuse them, so that all ranks can agree before any writes."""
        self._check(self._by_layer(self._identify(tensors)), more)

    @torch.inference_mode()
    def load(self, tensors: Mapping[str, Tensor], *, more: bool = False) -> None:
        """Take whole tensors under the checkpoint's names. With `more`, the update goes on.

        A wrong name or shape, or a last call that leaves a layer without what it needs, is refused
        before any of `tensors` is written. After any other error the weights are mixed.
        """
        by_name = self._identify(tensors)
        by_layer = self._by_layer(by_name)
        self._check(by_layer, more)

        for name in by_name.keys() - self._owners.keys():
            self._slots.by_name[name].target.copy_(by_name[name])
        for layer, own in by_layer.items():
            if layer not in self._unfinished:  # So that few layers are ever held in two forms.
                self._finish_layers()
                self._unfinished.append(layer)
            layer.write(own)
        if not more:
            self._finish_layers()
            for refresh in self._refreshes:
                refresh()

    def _finish_layers(self) -> None:
        for layer in [each for each in self._unfinished if not each.missing()]:
            layer.finish()
            self._unfinished.remove(layer)

    def _by_layer(self, by_name: Mapping[str, Tensor]) -> dict[PackedWeights, dict[str, Tensor]]:
        by_layer: dict[PackedWeights, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in by_name.items():
            if name in self._owners:
                by_layer[self._owners[name]][name] = tensor
        return by_layer

    @cached_property
    def _owners(self) -> dict[str, PackedWeights]:
        return {name: layer for layer in self._packed for name in layer.shapes}

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._slots.shapes()
        shapes |= {name: layer.shapes[name] for name, layer in self._owners.items()}
        ties = self._slots.ties.items()
        return shapes | {name: shapes[original] for name, original in ties if original in shapes}

    def _identify(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By slot. Those that the model passes over, such as another rank's, are left out."""
        stored = ((source, tensor.shape) for source, tensor in tensors.items())
        sources, unexpected = self._slots.identify(stored, self._shapes)
        if unexpected:
            raise CheckpointError(f"The model has no tensor named {some_names(unexpected)}.")
        by_name = {name: tensors[source] for name, source in sources.items()}
        for name in by_name.keys() & self._slots.ties.keys():
            original, tensor = self._slots.ties[name], by_name.pop(name)
            if by_name.setdefault(original, tensor) is tensor or is_copy(tensor, by_name[original]):
                continue
            raise CheckpointError(
                f"{name} differs from {original}, and the running model has one tensor for both. "
                "Start a new engine with them."
            )
        return by_name

    def _check(self, by_layer: Mapping[PackedWeights, Mapping[str, Tensor]], more: bool) -> None:
        if self._refusal:
            raise CheckpointError(f"This model's weights can't be loaded again: {self._refusal}.")
        for layer, own in by_layer.items():
            if kind := layer.opaque_type():
                raise CheckpointError(
                    f"{some_names(own)} can't be loaded again, as its kernel keeps it in a "
                    f"{kind.__name__}, and not in tuples, lists or dicts."
                )
        for layer in () if more else [*self._unfinished, *by_layer]:
            if missing := layer.missing(by_layer.get(layer, ())):
                raise CheckpointError(
                    f"The update lacks {some_names(missing)}. That is quantized or packed together "
                    "with other tensors of the update, so they can only be replaced together."
                )
