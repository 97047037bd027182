"""Putting adapters' deltas around a built model's layers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from vllm.config import LoRAConfig
from vllm.layers.embedding import Embedding, PositionEmbedding
from vllm.layers.linear import Linear, moves_rows
from vllm.layers.norm import RMSNorm
from vllm.lora.replacements import Replacements
from vllm.ops.base import OpBinder
from vllm.ops.dense import ActivatedLinearOp
from vllm.ops.lora import LoraOp, LoraRouting, LoraWeights
from vllm.sharding.split import Shard
from vllm.types.adapters import Adapter


@dataclass
class CurrentRouting:
    """The routing of the tokens that are passing through the model. None if all are the base's."""

    routing: LoraRouting | None = None
    # Whether any has an adapter with its own embedding or norms. Such a step is never replayed.
    replacing: bool = False


class AdaptedLayer:
    """The slots of one layer. It adds to the layer's output, however its weight is held.

    A rank keeps as much of A and B as it does of the weight, so its delta needs no exchange.
    """

    def __init__(
        self,
        name: str,
        layer: Linear | Embedding,
        replacements: Replacements,
        config: LoRAConfig,
        ops: OpBinder,
        like: Tensor,
        current: CurrentRouting,
    ) -> None:
        self._current, self._replacements, activation = current, replacements, None
        self._transform: Callable[[Tensor], Tensor] | None
        self._columns: Shard | None = None
        rows = None
        if isinstance(layer, Embedding):
            self.inputs, self.sources = layer.count, {name: layer.size}
            self._transform = partial(torch.mul, other=layer.scale)
            layer.adapter = partial(self._after_lookup, layer)
        else:
            self.inputs, self.sources = layer.in_features, layer.sources(name)
            self._transform, self._product = layer.transform, layer.op
            self._linear, rows, self._columns = layer, layer.rows, layer.columns
            if isinstance(layer.op, ActivatedLinearOp):
                self._product, activation = layer.op.linear, layer.op.activation
            layer.adapter = self._multiply
        sizes = self.sources.values()
        self._rows = [
            rows.within(end - size, size) if rows else Shard(size, (range(size),))
            for end, size in zip(accumulate(sizes), sizes, strict=True)
        ]
        inputs = self._columns.local_size if self._columns else self.inputs
        parts, slots = tuple(shard.local_size for shard in self._rows), config.max_loras
        rank, lookup = (
            config.max_lora_rank + -config.max_lora_rank % 16,
            isinstance(layer, Embedding),
        )
        self._op = ops.bind(LoraOp(inputs, parts, rank, lookup, activation, like.dtype))
        self._weights = LoraWeights(
            like.new_empty(slots, len(parts) * rank, inputs),
            like.new_empty(slots, sum(parts), rank),
            like.new_zeros(slots, dtype=torch.int32),
        )

    def load(self, slot: int, adapter: Adapter) -> None:
        lora_a, lora_b, ranks = (each[slot] for each in self._weights)
        pairs = [adapter.matrices.get(source) for source in self.sources]
        ranks.fill_(max((len(pair[0]) for pair in pairs if pair), default=0))
        if not any(pairs):
            return
        targets = lora_a.zero_().split(self._op.rank), lora_b.zero_().split(list(self._op.parts))
        for pair, rows, lora_a, lora_b in zip(pairs, self._rows, *targets, strict=True):
            if pair:
                first, second = pair[0], self._transform(pair[1]) if self._transform else pair[1]
                lora_a[: len(first)] = self._columns.take(first, 1) if self._columns else first
                lora_b[:, : len(first)] = rows.take(second)

    def _multiply(self, x: Tensor) -> Tensor:
        weights = self._linear.weights
        if (routing := self._current.routing) is None:
            return self._linear.op(x, weights)
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        out = self._product(rows, weights).contiguous()
        self._replacements.multiply(self._linear, rows, out, routing)
        out = self._op(rows, out, self._weights, routing)
        return out.view(*x.shape[:-1], -1)

    def _after_lookup(self, layer: Embedding, ids: Tensor, rows: Tensor) -> Tensor:
        if (routing := self._current.routing) is None:
            return rows
        if self._current.replacing:
            self._replacements.look_up(layer, ids, rows, routing)
        return self._op(ids, rows, self._weights, routing)


def adapt_norm(norm: RMSNorm, replacements: Replacements, current: CurrentRouting) -> None:
    def after(normed: Tensor, total: Tensor) -> None:
        if current.routing is not None and current.replacing:
            replacements.normalize(norm, total, normed, current.routing)

    norm.adapter = after


def adaptable(
    model: nn.Module, step: Callable[[], None], tokens: int
) -> Iterator[tuple[str, Linear | Embedding | RMSNorm]]:
    """The layers to which `step` gives a row for each of its `tokens`.

    That leaves out an image encoder's, any whose weight another layer has absorbed, and any whose
    own `forward` has no place for an adapter.
    """
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, Linear | Embedding | RMSNorm)
        and not isinstance(layer, PositionEmbedding)
    }
    rows: dict[nn.Module, set[int]] = {}

    def note(layer: nn.Module, *tensors: Tensor) -> Any:
        """Stands in an adapter's place, and changes nothing."""
        out = layer.op(tensors[0], layer.weights) if isinstance(layer, Linear) else tensors[-1]
        rows.setdefault(layer, set()).add(out.shape[:-1].numel())
        return out

    for layer in layers.values():
        layer.adapter = partial(note, layer)
    step()
    for layer in layers.values():
        layer.adapter = None
    for name, layer in layers.items():
        if rows.get(layer) == {tokens} and (not isinstance(layer, Linear) or _is_additive(layer)):
            yield name, layer


def _is_additive(layer: Linear) -> bool:
    """Whether its transform, applied to a delta, keeps that the delta of the same weight."""
    size = layer.out_features
    return not layer.transform or (isinstance(size, int) and moves_rows(layer.transform, size))
