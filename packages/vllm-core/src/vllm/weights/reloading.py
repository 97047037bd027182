"""Loading some or all of a running model's tensors again, in place."""

import copy
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor

from vllm.exceptions import CheckpointError, EngineAsleepError
from vllm.weights.ledger import Ledger, Refusal
from vllm.weights.loader import WeightLoader
from vllm.weights.named import NamedTensors, batches
from vllm.weights.packed import PackedWeights
from vllm.weights.sliced import Deferred
from vllm.weights.slots import Slot, Slots, is_copy, some_names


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
        self._unsettled = False
        self.ledger = Ledger()
        self.asleep = False  # Whether `matrices` have no memory.

    def load_weights(self, weights: NamedTensors) -> set[str]:
        """Take any of the checkpoint's tensors, which count from `settle` on. Returns their names.

        A dict or a list is checked before any of it is written. An iterator may reuse its memory,
        so each of its tensors is written before the next is asked for.
        """
        names: set[str] = set()
        with self.update():
            for batch in batches(weights):
                self.load(batch, more=True)
                names.update(batch)
        return names

    def reload(self, loader: WeightLoader) -> None:
        """Take all of them from a checkpoint."""
        self._check({}, more=True)
        lock, slots = threading.Lock(), copy.copy(self._slots)

        def write(name: str, tensor: Tensor) -> None:
            with lock:  # A loader may have several threads.
                self._write({name: tensor})

        devices = {name: layer.device for name, layer in self._owners.items()}
        devices |= {name: slot.target.device for name, slot in slots.by_name.items()}
        slots.by_name = {
            name: Slot(Deferred(self._shapes[name], device, partial(write, name)))
            for name, device in devices.items()
        } | {name: slot for name, slot in slots.by_name.items() if slot.is_gain}
        with self.update():
            loader.fill(slots)
        self.ledger.touch()
        self.ledger.invalid.clear()

    @contextmanager
    def update(self) -> Iterator[None]:
        """Writes that belong together, or to the update that is open already."""
        if own := not self.ledger.updating:
            self.ledger.begin()
        try:
            yield
        except BaseException as error:
            self.break_off(f"{type(error).__name__}: {error}")
            raise
        if own:
            self.ledger.end()

    def break_off(self, cause: str) -> None:
        """End the open update. If it has written anything, the weights are mixed."""
        if self.ledger.has_touched:
            self._invalidate((), f"A weight update broke off part-way ({cause.rstrip('.')}).")
        self.ledger.end()

    def announce(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """These are part of the open update, even if they never come."""
        self.ledger.touch(self._slots.ties.get(name, name) for name in self._sources(shapes))

    @torch.inference_mode()
    def settle(self) -> Refusal | None:
        """Bring into effect what has been written, and say if the model can't run."""
        self._unsettled |= self.ledger.changed
        if self._unsettled and not (self.asleep or self.ledger.updating):
            self._unsettled = False
            try:
                self._finish_layers()
                for refresh in () if self.ledger.invalid else self._refreshes:
                    refresh()
            except BaseException as error:
                cause = f"The new weights could not be used ({type(error).__name__}: {error})."
                self._invalidate([*self._slots.by_name, *self._owners], cause)
                raise
        if lacking := {name for layer in self._unfinished for name in layer.missing()}:
            return self.ledger.refusal() or Refusal(_lacks(lacking), True)
        return self.ledger.refusal()

    def matrices(self) -> list[Tensor]:
        """Nearly all of the model's bytes: the tensors that its layers give to their kernels."""
        held = [layer.held() for layer in self._packed]
        # What several layers hold is their kernel's own, and no update would bring it back.
        users = Counter(address for own in held for address in {x.data_ptr() for x in own})
        return [x for own in held for x in own if users[x.data_ptr()] == 1]

    def can_reload(self) -> bool:
        return not (self._refusal or any(layer.opaque_type() for layer in self._packed))

    def forget_matrices(self, cause: str) -> None:
        self._invalidate(self._owners, cause)

    def check_shapes(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """As `check` with `more`, before the tensors exist."""
        self._check(self._by_layer(dict.fromkeys(self._sources(shapes), torch.empty(0))), True)

    def check(self, tensors: Mapping[str, Tensor], *, more: bool = False) -> None:
        """Raise if `load` would refuse them, so that all ranks can agree before any writes."""
        self._check(self._by_layer(self._identify(tensors)), more)

    def load(self, tensors: Mapping[str, Tensor], *, more: bool = False) -> None:
        """Take whole tensors under the checkpoint's names. With `more`, the update goes on.

        A wrong name or shape, or a last call that leaves a layer without what it needs, is refused
        before any of `tensors` is written. After any other error the weights are mixed.
        """
        by_name = self._identify(tensors)
        self._check(self._by_layer(by_name), more)
        self._write(by_name)
        if not more:
            self.settle()

    @torch.inference_mode()
    def _write(self, by_name: Mapping[str, Tensor]) -> None:
        self.ledger.touch(by_name)
        for name in by_name.keys() - self._owners.keys():
            self._slots.by_name[name].target.copy_(by_name[name])
        for layer, own in self._by_layer(by_name).items():
            if layer not in self._unfinished:  # So that few layers are ever held in two forms.
                self._finish_layers()
                self._unfinished.append(layer)
            layer.write(own)
        self.ledger.invalid.difference_update(by_name)

    def _invalidate(self, names: Iterable[str], cause: str) -> None:
        half_written = [name for layer in self._unfinished for name in layer.abandon()]
        self._unfinished.clear()
        self.ledger.invalidate([*names, *half_written], cause)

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

    def _sources(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, str]:
        sources, unexpected = self._slots.identify(shapes.items(), self._shapes)
        if unexpected:
            raise CheckpointError(f"The model has no tensor named {some_names(unexpected)}.")
        return sources

    def _identify(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By slot. Those that the model passes over, such as another rank's, are left out."""
        sources = self._sources({source: tensor.shape for source, tensor in tensors.items()})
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
        if self.asleep:
            raise EngineAsleepError('The weights are asleep. Call wake_up(tags=["weights"]) first.')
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
                raise CheckpointError(_lacks(missing))


def _lacks(names: set[str]) -> str:
    return (
        f"The update lacks {some_names(names)}. That is quantized or packed together with other "
        "tensors of the update, so they can only be replaced together."
    )
