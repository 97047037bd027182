"""Tensor parallelism: finds the features that ranks can divide, and hands layers their rules.

Features can be divided from the products that make them to the products that read them, if all
in between treats each feature or each head apart. Whatever else there is stays whole on every rank.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from vllm.config import EngineConfig
from vllm.layers.attention import Attention
from vllm.layers.base import Layer
from vllm.layers.embedding import Embedding, LMHead, PositionEmbedding
from vllm.layers.experts import Experts
from vllm.layers.linear import Linear
from vllm.parallel.outline import Call, Outline, Value
from vllm.sharding.group import Group
from vllm.sharding.split import Part, Split

_FEATUREWISE = {
    *("add", "sub", "mul", "div", "truediv", "pow", "radd", "rsub", "rmul", "iadd", "imul", "neg"),
    *("clamp", "clip", "square", "exp", "sigmoid", "tanh", "silu", "gelu", "relu", "softplus"),
    *("clone", "contiguous", "dropout", "float", "to", "type_as"),
}
_ADDEND = 3  # Its place among the tensors that `Experts` takes.


@dataclass
class _Region:
    """Tensors of one width whose features correspond, and the layers around and among them."""

    width: int
    makers: dict[Linear, int] = field(default_factory=dict)  # How many such tensors each one makes.
    readers: list[Call] = field(default_factory=list)  # Of a `Linear` each.
    passed: list[Layer] = field(default_factory=list)

    def layers(self) -> list[Any]:
        return [*self.makers, *(call.what for call in self.readers), *self.passed]

    def split(self, split: Split) -> None:
        for maker, times in self.makers.items():
            maker.split_outputs(split.repeated(times))
        for layer in self.passed:
            layer.split_features(split)
        for call in self.readers:
            assert isinstance(call.what, Linear)
            call.what.split_inputs(split, reduce=not _is_addend(call.outputs[0]))


class TensorPlan:
    """What can be divided in a model, whatever the number of ranks."""

    def __init__(self, outline: Outline) -> None:
        calls = Counter(call.what for call in outline.calls)
        self._calls = [x for x in outline.calls if isinstance(x.what, Layer) and calls[x.what] == 1]
        # Layers that no region has claimed.
        self._free: set[Any] = {x.what for x in self._calls if not isinstance(x.what, LMHead)}
        self.attentions: dict[Attention, list[tuple[_Region, tuple[Part, ...]]]] = {}
        self.regions: list[_Region] = []
        self.experts = {x.what: x for x in self._calls if isinstance(x.what, Experts)}
        for call in self._calls:
            if isinstance(call.what, Attention):
                self._follow_heads(call.what, call)
        self.whole_attentions = sum(isinstance(x, Attention) for x in calls) - len(self.attentions)
        for call in self._calls:
            starts = isinstance(call.what, Linear) and call.what in self._free
            region = self._region(call.outputs[0]) if starts else None
            if region and region.readers and self._claim([region]):
                self.regions.append(region)

    def refusal(self, ranks: int, whole_experts: bool) -> str | None:
        """Why the model can't be divided among that many, if it can't."""
        for layer in self.attentions:
            if not layer.divides(ranks):
                return f"{layer.num_heads} attention heads and {layer.num_kv_heads} key heads"
        for experts in self.experts:
            if ranks > (experts.count if whole_experts else max(experts.count, experts.inner)):
                return f"{experts.count} experts"
        if ranks > (narrowest := min((region.width for region in self.regions), default=ranks)):
            return f"a layer of {narrowest} features"
        return None

    def apply(self, model: nn.Module, group: Group, config: EngineConfig) -> None:
        """Before the model is bound."""
        for attention, regions in self.attentions.items():
            attention.split_heads(group)
            for region, parts in regions:
                region.split(Split(parts, group))
        quantized = config.model_config.quantization is not None
        for region in self.regions:
            part = Part.aligned(region.width, group.size, quantized)
            assert part
            region.split(Split((part,), group))
        partial = {x.outputs[0] for each in self._all_regions() for x in each.readers}
        for experts, call in self.experts.items():
            addends = [value for value in call.inputs[_ADDEND:] if _is_addend(value)]
            whole = config.parallel_config.enable_expert_parallel
            experts.split(group, whole, partial_addend=not partial.isdisjoint(addends))
        for layer in model.modules():
            _split_vocabulary(layer, group)

    def _all_regions(self) -> list[_Region]:
        return [*self.regions, *(x for pairs in self.attentions.values() for x, _ in pairs)]

    def _follow_heads(self, attention: Attention, call: Call) -> None:
        feeds = self._feeds(call.inputs[0], call, attention.input_parts())
        after = self._region(call.outputs[0], call)
        if feeds and after and self._claim([after, *(region for region, _ in feeds)]):
            self.attentions[attention] = [*feeds, (after, (attention.output_part(),))]

    def _feeds(
        self, value: Value, reader: Call, parts: tuple[Part, ...]
    ) -> list[tuple[_Region, tuple[Part, ...]]] | None:
        """The regions from which `reader` gets `parts`: one, or several that are concatenated."""
        if value.width != sum(map(math.prod, parts)):
            return None
        joined = value.maker
        if not (joined and joined.what == "cat" and value.readers == [reader]):
            region = self._region(value, reader)
            return [(region, parts)] if region and not region.readers + region.passed else None
        feeds: list[tuple[_Region, tuple[Part, ...]]] = []
        for operand in joined.inputs:
            ends = range(1, len(parts) + 1)
            count = next((n for n in ends if sum(map(math.prod, parts[:n])) >= operand.width), 0)
            if (found := self._feeds(operand, joined, parts[:count])) is None:
                return None
            feeds, parts = feeds + found, parts[count:]
        return feeds

    def _region(self, start: Value, end: Call | None = None) -> _Region | None:
        """None unless only products make and read it, besides the call `end`."""
        region, values = _Region(start.width), [start]
        for value in values:  # It grows meanwhile.
            if value.maker is None or value.tensor.shape != start.tensor.shape:
                return None
            for call in value.maker, *value.readers:
                if call is end:
                    continue
                if value in (joined := _joined(call)):
                    values += [each for each in dict.fromkeys(joined) if each not in values]
                    if isinstance(call.what, Layer) and call is value.maker:
                        region.passed.append(call.what)
                elif call is value.maker:
                    if not (maker := _product_behind(call, value)):
                        return None
                    region.makers[maker] = len(call.outputs)
                elif isinstance(call.what, Linear) and call.what.can_split_inputs():
                    region.readers.append(call)
                else:
                    return None
        return region

    def _claim(self, regions: list[_Region]) -> bool:
        layers = [layer for region in regions for layer in region.layers()]
        if len(set(layers)) < len(layers) or not self._free.issuperset(layers):
            return False
        self._free.difference_update(layers)
        return True


def _joined(call: Call) -> list[Value]:
    """Those of a call's tensors whose features correspond."""
    if isinstance(call.what, Layer) and call.what.featurewise:
        return [*(call.inputs[place] for place in call.what.featurewise), *call.outputs]
    if isinstance(call.what, str) and call.what.strip("_") in _FEATUREWISE:
        return [value for value in (*call.inputs, *call.outputs) if value.tensor.ndim]
    return []


def _product_behind(call: Call, value: Value) -> Linear | None:
    """The one that makes `value`, alone or as one of its equal chunks."""
    if call.what == "chunk":
        (whole,) = call.inputs
        if whole.readers != [call] or whole.width != len(call.outputs) * value.width:
            return None
        what = whole.maker.what if whole.maker else None
    else:
        what = call.what
    return what if isinstance(what, Linear) and what.can_split_outputs() else None


def _is_addend(value: Value) -> bool:
    """Then one all-reduce serves both it and the experts."""
    return len(value.readers) == 1 and all(
        isinstance(call.what, Experts) and call.inputs[_ADDEND:] == [value]
        for call in value.readers
    )


def _split_vocabulary(layer: nn.Module, group: Group) -> None:
    if isinstance(layer, LMHead) and (part := Part.aligned(layer.outputs, group.size)):
        layer.split_outputs(Split((part,), group), gather=True)
    if isinstance(layer, PositionEmbedding):
        return
    if isinstance(layer, Embedding) and (part := Part.aligned(layer.count, group.size)):
        layer.split_rows(Split((part,), group))
