"""Choosing how a linear layer's weight is held, and declaring where it comes from."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from vllm.layers.base import BuildContext
from vllm.ops.dense import LinearOp
from vllm.ops.quantized import QuantizedLinearOp
from vllm.ops.scheme import VECTOR, QuantScheme, Tensors, common_scheme
from vllm.sharding.split import Shard, Split
from vllm.weights.conversion import Conversion, Destination, dummy_weight
from vllm.weights.packed import TargetGroups
from vllm.weights.quantization import Role, StoredModule, StoredWeight
from vllm.weights.sliced import Target, sliced

logger = logging.getLogger(__name__)


class LinearWeights:
    """One op for all of `layers`, each of which merges modules with the given numbers of outputs.

    Modules that no one scheme can hold are dequantized, as are all unless `packed`.
    """

    def __init__(
        self,
        context: BuildContext,
        layers: Sequence[Mapping[str, int]],
        op: LinearOp,
        role: Role = "linear",
        packed: bool = True,
    ) -> None:
        self._context = context
        self._stored: dict[str, tuple[StoredModule, StoredWeight]] = {}
        self.scheme: QuantScheme | None = None
        sources = {name: size for layer in layers for name, size in layer.items()}
        for name, size in sources.items() if context.quantization else ():
            self._ask(name, role, replace(op, out_features=size), packed)
        if packed and len(self._stored) == len(sources):
            self.scheme = common_scheme(stored.scheme for _, stored in self._stored.values())
        if self.scheme and self.scheme.element == "codes":
            self.scheme = replace(self.scheme, tables=len(layers[0]))
        if self._stored and not self.scheme:
            first = next(iter(self._stored))
            logger.warning(
                "%s is dequantized to %s, to suit the rest of its layer.", first, op.dtype
            )
        self.op = QuantizedLinearOp(**vars(op), scheme=self.scheme) if self.scheme else op
        self._rows: Shard | None = None
        self._columns: Shard | None = None

    def can_split_inputs(self, split: Split) -> bool:
        """Whether each rank would get whole groups of them."""
        if (scheme := self.scheme) is None:
            return True
        return not scheme.reordered and split.grain() % math.lcm(VECTOR, scheme.group or 1) == 0

    def keep_outputs(self, shard: Shard) -> None:
        self._rows, self.op = shard, replace(self.op, out_features=shard.local_size)

    def keep_inputs(self, shard: Shard, bias: bool = False) -> None:
        """The ranks' results will be added up, so only one of them may have the `bias`."""
        self._columns, self.op = shard, replace(self.op, in_features=shard.local_size, bias=bias)

    def _ask(self, name: str, role: Role, op: LinearOp, packed: bool) -> None:
        method, (spelling, tensors) = self._context.quantization, self._context.slots.stored(name)
        module = StoredModule(spelling, role, op.in_features, op.out_features, op.bias, tensors)
        if not method or not (stored := method.weight(module)):
            return
        if tensors is None:
            stored = dummy_weight(stored.scheme, module)
        if packed or stored.convert:
            self._stored[name] = module, stored

    def targets(
        self,
        sources: Mapping[str, int],
        tensors: Tensors,
        transposed: bool = False,
        twin: Tensors | None = None,
        unbiased: Sequence[str] = (),
    ) -> TargetGroups:
        """How a checkpoint fills one layer's `tensors`. `transposed` is about plain weights."""
        weights: list[dict[str, Target]] = []
        biases: list[dict[str, Target]] = []
        destination, start, offset = Destination(self.scheme, tensors, twin), 0, 0
        for part, (name, size) in enumerate(sources.items()):
            rows = self._rows and self._rows.within(offset, size)
            kept = slice(start, start + (rows.local_size if rows else size))
            shards = (self._columns, rows) if transposed else (rows, self._columns)
            targets: dict[str, Target] = {}
            if name in self._stored:
                conversion = Conversion(*self._stored[name], destination, start, part, transposed)
                targets |= self._inlets(conversion, rows, shards)
            else:
                weight = tensors["weight"][kept]
                targets["weight"] = sliced(weight.t() if transposed else weight, *shards)
            weights.append({f"{name}.{kind}": target for kind, target in targets.items()})
            if "bias" in tensors and name.rpartition(".")[2] in unbiased:
                tensors["bias"][kept].zero_()
            elif "bias" in tensors:
                biases.append({f"{name}.bias": sliced(tensors["bias"][kept], rows)})
            start, offset = kept.stop, offset + size
        if not tensors.keys().isdisjoint(QuantScheme.SHARED):  # Each module has a say in those.
            weights = [{name: target for each in weights for name, target in each.items()}]
        return weights + biases

    def _inlets(
        self, conversion: Conversion, rows: Shard | None, shards: Sequence[Shard | None]
    ) -> Mapping[str, Target]:
        module, stored = conversion.module, conversion.stored
        if stored.convert and module.tensors is not None:
            conversion.rows, conversion.columns = rows, self._columns
        elif any(shards):  # A plain weight is cut first, and then rounded.
            outputs = rows.local_size if rows else module.outputs
            conversion.module = replace(module, inputs=self.op.in_features, outputs=outputs)
            if not stored.convert:
                return {kind: sliced(x, *shards) for kind, x in conversion.inlets().items()}
            conversion.stored = dummy_weight(stored.scheme, conversion.module)
        return conversion.inlets()
