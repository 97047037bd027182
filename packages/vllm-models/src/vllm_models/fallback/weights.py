"""A checkpoint's tensors, through Transformers' own renames and conversions."""

import copy
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from vllm.api import BuildContext, CheckpointError, Deferred, Slots, Target, WeightLoader
from vllm_models.fallback.fusion import Norm

_CONVERTED = " (converted)"  # Ends a name that is the model's own already.
_STACKING = {"MergeModulelist", "Concatenate"}
WITNESS = "witness"  # An empty parameter, from which a model can read its type and device.


class _Source(NamedTuple):
    name: str  # With the renames alone.
    target: str  # The first of the tensors that it becomes.
    pattern: str | None  # Its converter's, if it has one.


class Conversions:
    """Made from the model as Transformers builds it. `rebuild` gives such a model again."""

    def __init__(self, model: Any, rebuild: Callable[[], Any]) -> None:
        transforms = get_model_conversion_mapping(model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings = [each for each in transforms if each not in self._converters]
        self._by_pattern = {x: each for each in self._converters for x in each.source_patterns}
        self._prefix, self._names = model.base_model_prefix, dict.fromkeys(model.state_dict(), 1)
        self._rebuild, self.source = cache(rebuild), cache(self._source)

    def expert_names(self) -> list[str]:
        """What a checkpoint calls the matrices of one expert, if it keeps them apart."""
        parts = {
            each.target_patterns[0].rpartition(".")[2]: each.source_patterns
            for each in self._converters
            if self.only_stacks(each.source_patterns[0])
        }
        sources = (
            x for name in ("gate_up_proj", "up_proj", "down_proj") for x in parts.get(name, ())
        )
        return [source.split(".")[-2].rstrip("\\") for source in sources]

    def only_stacks(self, pattern: str) -> bool:
        operations = {type(each).__name__ for each in self._by_pattern[pattern].operations}
        return "*" in pattern and operations <= _STACKING

    def _source(self, stored: str) -> _Source:
        if stored.endswith(_CONVERTED):
            return _Source(name := stored.removesuffix(_CONVERTED), name, None)
        rename = partial(
            rename_source_key, base_model_prefix=self._prefix, meta_state_dict=self._names
        )
        target, pattern = rename(stored, self._renamings, self._converters)
        if target not in self._names and stored in self._names:
            return _Source(stored, stored, None)
        name = rename(stored, self._renamings, [])[0] if pattern else target
        return _Source(name, target, pattern)

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What some stored tensors with one target become."""
        names = sorted(tensors, key=dot_natural_key)
        _, target, pattern = self.source(names[0])
        converter, model = copy.deepcopy(self._by_pattern[pattern]), self._rebuild()
        for name in names:
            converter.add_tensor(target, name, self.source(name).pattern, tensors[name])
        try:
            results = converter.convert(target, model=model, config=model.config)
        except Exception as error:  # Each of its operations fails in a way of its own.
            raise CheckpointError(
                f"Transformers can't convert {names[0]} to {target}: {error!s:.200}. Check that "
                "config.json belongs to these weights."
            ) from error
        return {k + _CONVERTED: x[0] if isinstance(x, list) else x for k, x in results.items()}


class ConvertingSlots(Slots):
    """Their names are those of the model's modules, or for our experts, of each one's matrices."""

    def __init__(
        self, conversions: Conversions, ignored: Sequence[str], loader: WeightLoader
    ) -> None:
        self._conversions = conversions
        super().__init__({}, ignored, partial(self._list, loader), loader.peek)

    def renamed(self, name: str) -> str:
        return self._conversions.source(name).name

    def _list(self, loader: WeightLoader) -> Mapping[str, Tensor] | None:
        catalog = None
        with suppress(*[] if loader.config.quantization else [CheckpointError]):
            catalog = loader.catalog()  # Without it, experts are stacked as they load.
        return catalog and self._converted(catalog, lambda name: True)[0]

    def _converted(
        self, stored: Mapping[str, Tensor], is_expected: Callable[[str], bool]
    ) -> tuple[dict[str, Tensor], list[list[str]]]:
        """On the meta device: the tensors after conversion, and the groups that it joins."""
        tensors, groups = {}, dict[str, list[str]]()
        for source, tensor in stored.items():
            name, target, pattern = self._conversions.source(source)
            if not pattern or (self._conversions.only_stacks(pattern) and is_expected(name)):
                tensors[source] = tensor
            elif not self._is_ignored(target):
                groups.setdefault(target, []).append(source)
        for group in groups.values():
            tensors |= self._conversions.convert({name: stored[name] for name in group})
        return tensors, list(groups.values())

    def match(self, stored: Iterable[tuple[str, Sequence[int]]]) -> dict[str, Target]:
        listed = list(stored)
        if len(metas := {x: torch.empty(tuple(y), device="meta") for x, y in listed}) < len(listed):
            return super().match(listed)  # It names the one that is there twice.
        tensors, groups = self._converted(metas, lambda x: x in self.by_name or self._is_ignored(x))
        targets = super().match((name, x.shape) for name, x in tensors.items())
        inlets = {name: target for name, target in targets.items() if name in metas}
        for group in groups:
            collector = _Collector(len(group), self._conversions, targets)
            for name in group:
                take = partial(collector.take, name)
                inlets[name] = Deferred(metas[name].shape, torch.device("cpu"), take)
        return inlets


class _Collector:
    """Converts a group of stored tensors once it has them all. A loader may have threads."""

    def __init__(self, count: int, conversions: Conversions, targets: Mapping[str, Target]) -> None:
        self._count, self._conversions, self._targets = count, conversions, targets
        self._tensors: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    def take(self, name: str, tensor: Tensor) -> None:
        with self._lock:
            self._tensors[name] = tensor
            if len(self._tensors) < self._count:
                return
            tensors, self._tensors = self._tensors, {}
        for result, converted in self._conversions.convert(tensors).items():
            if result in self._targets:
                self._targets[result].copy_(converted)


def bind_remainder(model: Any, context: BuildContext, norms: Mapping[nn.Module, Norm]) -> None:
    """Allocate and declare the tensors that stayed with Transformers' modules."""
    wide = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    stored, device = set(model.state_dict()), context.platform.device
    firsts: dict[int, tuple[str, nn.Parameter]] = {}  # Of the parameters that are tied.
    copies = getattr(model, "all_tied_weights_keys", ())  # Which a checkpoint may leave out.
    parameters = model.named_parameters(remove_duplicate=False)
    for path, meta in sorted(parameters, key=lambda pair: pair[0] in copies):
        owner, _, kind = path.rpartition(".")
        module = model.get_submodule(owner)
        if (first := firsts.get(id(meta))) and context.slots.tie(path, first[0]):
            setattr(module, kind, first[1])
            continue
        is_wide = any(re.search(each, path) for each in wide)
        norm = None if is_wide else norms.get(module)
        dtype = torch.float32 if is_wide else None if meta.is_floating_point() else meta.dtype
        if isinstance(module, nn.Conv1d) and meta.ndim == 3 and meta.shape[1] == 1:
            room = context.allocate(tuple(meta.shape[::-1]), dtype).permute(2, 1, 0)  # As ours is.
        else:
            room = context.allocate(tuple(meta.shape), dtype)
        if norm and norm.plus_one:
            context.expect(path, room, adjust=lambda gains: gains.add_(1))
        elif kind != WITNESS:
            context.expect(path, room, is_gain=meta.ndim == 1 and kind == "weight")
        setattr(module, kind, parameter := nn.Parameter(room, requires_grad=False))
        firsts.setdefault(id(meta), (path, parameter))
        if norm:
            norm.bind(context, module)
    for path, buffer in list(model.named_buffers(remove_duplicate=False)):
        owner, _, kind = path.rpartition(".")
        setattr(model.get_submodule(owner), kind, buffer := buffer.to(device))
        if path in stored:
            context.expect(path, buffer)
