"""Tensors that an adapter has in place of the base's: the embedding, the head and norms."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.layers.embedding import Embedding
from vllm.layers.linear import Linear
from vllm.layers.norm import RMSNorm
from vllm.ops.lora import LoraRouting
from vllm.platform import Platform
from vllm.types.adapters import Adapter, Replacement

_HEADROOM = 2**30  # Of the device's free memory, which a replacement must leave.


@dataclass
class Replacements:
    """One layer's, by slot. Each method changes the layer's result for their tokens, in place."""

    name: str
    platform: Platform
    by_slot: dict[int, Replacement] = field(default_factory=dict)

    def load(self, slot: int, adapter: Adapter) -> None:
        """No room is set aside for it, so it stays in host memory if the device has none."""
        self.by_slot.pop(slot, None)
        if (own := adapter.replacements.get(self.name)) is None:
            return
        free = self.platform.free_memory()
        if own.weight.ndim == 1 or free is None or own.weight.nbytes + _HEADROOM < free:
            own = Replacement._make(x if x is None else x.to(self.platform.device) for x in own)
        self.by_slot[slot] = own

    def look_up(self, layer: Embedding, ids: Tensor, out: Tensor, routing: LoraRouting) -> None:
        for tokens, own in self._groups(routing):
            indices = ids[tokens].to(own.weight.device)
            if own.token_ids is None:
                rows = own.weight[indices].to(out.device)
                out[tokens] = rows * out.new_full((), layer.scale)
                continue
            found, indices = (indices[:, None] == own.token_ids).max(1)
            rows = own.weight[indices].to(out.device) * out.new_full((), layer.scale)
            out[tokens] = rows.where(found[:, None].to(out.device), out[tokens])

    def multiply(self, head: Linear, x: Tensor, out: Tensor, routing: LoraRouting) -> None:
        """Each rank works out the adapter's logits whole, and keeps its shard."""
        for tokens, own in self._groups(routing):
            logits = F.linear(x[tokens].to(own.weight.device), own.weight, own.bias).to(out.device)
            if own.token_ids is not None:
                ids = own.token_ids.to(out.device)
                whole = out.new_zeros(len(tokens), head.outputs).index_copy_(1, ids, logits)
                changed = torch.zeros_like(whole[:1], dtype=torch.bool).index_fill_(1, ids, True)
                logits = _own_shard(head, whole).where(_own_shard(head, changed), out[tokens])
            else:
                logits = _own_shard(head, logits)
            out[tokens] = logits

    def normalize(self, norm: RMSNorm, total: Tensor, out: Tensor, routing: LoraRouting) -> None:
        for tokens, own in self._groups(routing):
            gains = own.weight + 1 if norm.plus_one else own.weight
            out[tokens] = norm.op(total[tokens], None, gains, own.bias)[0]

    def _groups(self, routing: LoraRouting) -> Iterator[tuple[Tensor, Replacement]]:
        for slot, first, count in routing.groups if self.by_slot else ():
            if slot in self.by_slot:
                yield routing.order[first : first + count], self.by_slot[slot]


def replaceable_tensors(layer: nn.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that an adapter may replace together, by kind."""
    if isinstance(layer, Embedding):
        return {"weight": (layer.count, layer.size)}
    if isinstance(layer, RMSNorm) and layer.has_weight:
        return dict.fromkeys(("weight", "bias") if layer.has_bias else ("weight",), (layer.size,))
    if isinstance(layer, Linear) and layer.role == "head" and not layer.transform:
        bias = {"bias": (layer.outputs,)} if layer.has_bias else {}
        return {"weight": (layer.outputs, layer.in_features), **bias}
    return {}


def _own_shard(head: Linear, logits: Tensor) -> Tensor:
    return head.rows.take(logits, 1) if head.rows else logits
