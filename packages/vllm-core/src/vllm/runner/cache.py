"""The cache's tensors and block tables."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vllm.cache.manager import NewBlocks
from vllm.cache.spec import CacheLayout, Retention
from vllm.config import EngineConfig
from vllm.exceptions import PluginError
from vllm.layers.attention import Attention
from vllm.layers.cross_attention import CrossAttention
from vllm.layers.model import CausalLM
from vllm.layers.recurrent import Recurrent
from vllm.ops.attention import AttentionBackend
from vllm.platform import Platform
from vllm.runner.state import DeviceStates


class BlockTable(NamedTuple):
    """One group's blocks by row and column. Entries that a row doesn't hold are stale."""

    host: np.ndarray
    device: Tensor
    backends: list[AttentionBackend]
    group: int


class GroupTensors(NamedTuple):
    """One rank's part of a cache group. A pipeline's stage may have none."""

    tensors: list[Tensor]  # For each layer, uint8 [blocks, bytes].
    # A block's bytes, layer after layer, as names and sizes. Given the same weights and tokens,
    # pieces of one name hold the same on any rank, however many ranks there are.
    pieces: list[tuple[str, int]]


class DeviceCache:
    """Starts with only the null block, which is enough to try out a step.

    A `draft` model's KV lies beside the model's, in the blocks of the group that keeps all tokens.
    """

    layout: CacheLayout

    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        model: CausalLM,
        draft: nn.Module | None = None,
    ) -> None:
        self._platform = platform
        own, draft_layers = _attention_layers(model), _attention_layers(draft) if draft else []
        self._layers = {layer: layer.backend.spec.retention for layer in own}
        self._layers |= dict.fromkeys(draft_layers, Retention())
        self._recurrent = recurrent = [x for x in model.modules() if isinstance(x, Recurrent)]
        self.batches, self.token_bytes = model.batches, model.token_bytes
        if self.batches and not self._layers and not recurrent:
            raise PluginError("A model must have a vllm.api.Attention or Recurrent layer.")
        named = chain(model.named_modules(), draft.named_modules(prefix="draft") if draft else ())
        self._names = {layer: name for name, layer in named}
        self._recurrent_capturable = all(layer.capturable for layer in recurrent)
        rows = config.scheduler_config.max_num_seqs
        self.states = DeviceStates(recurrent, rows, platform) if recurrent else None
        self.slot_bytes = self.states.slot_bytes if self.states else 0
        self.backends = list(dict.fromkeys(layer.backend for layer in self._layers))
        self._cross = [each for each in model.modules() if isinstance(each, CrossAttention)]
        self.cross_bytes = sum(layer.slot_bytes for layer in self._cross)
        for each in self._cross:
            each.allocate(0)
        self.backends += dict.fromkeys(x.backend for x in self._cross if not x.absorbed)
        self.block_bytes: Counter[Retention] = Counter()
        for layer, retention in self._layers.items():
            self.block_bytes[retention] += layer.backend.block_bytes()
            layer.cache = layer.backend.allocate(1)
        columns = -(-config.model_config.max_model_len // config.cache_config.block_size)
        shape = rows, columns
        self.tables = [
            BlockTable(
                np.zeros(shape, np.int32),
                torch.zeros(shape, dtype=torch.int32, device=platform.device),
                list(dict.fromkeys(x.backend for x in own if self._layers[x] == retention)),
                group,
            )
            for group, retention in enumerate(self.block_bytes)
        ]
        if draft_layers:
            table = self.tables[list(self.block_bytes).index(Retention())]
            self.draft_table = table._replace(
                backends=[*dict.fromkeys(x.backend for x in draft_layers)]
            )

    def capturable(self, prefill: bool = False) -> bool:
        backends = (x.capturable and (x.captures_prefill or not prefill) for x in self.backends)
        return self._recurrent_capturable and all(backends)

    def allocate(self, layout: CacheLayout) -> None:
        self.layout = layout
        if self.states:
            self.states.allocate(self.layout.state_slots)
        for each in self._cross:
            each.allocate(layout.cross_slots)
        blocks = {group.retention: group.num_blocks for group in self.layout.groups}
        for layer, retention in self._layers.items():
            layer.cache = layer.backend.allocate(1 + blocks[retention])

    def group_tensors(self, shard: str) -> list[GroupTensors]:
        """`shard` tells this rank's recurrent state from that of any rank with other channels."""
        groups = []
        for group in self.layout.groups:
            layers = [layer for layer, each in self._layers.items() if each == group.retention]
            pieces = [piece for x in layers for piece in _pieces(self._names[x], x)]
            tensors = [_as_bytes(layer.cache, 1 + group.num_blocks) for layer in layers]
            groups.append(GroupTensors(tensors, pieces))
        if slots := self.layout.state_slots:
            names = (f"{self._names[layer]} {layer.spec} {shard}" for layer in self._recurrent)
            tensors = [_as_bytes(layer.state, 1 + slots) for layer in self._recurrent]
            pieces = [(name, x.shape[1]) for name, x in zip(names, tensors, strict=True)]
            groups.append(GroupTensors(tensors, pieces))
        return groups

    def update(self, new_blocks: NewBlocks) -> None:
        for table, entries in zip(self.tables, new_blocks, strict=True):
            if entries:
                rows, columns, blocks = np.array(entries, np.int32).T
                table.host[rows, columns] = blocks
                changes = np.stack([rows * table.host.shape[1] + columns, blocks])
                indices, values = self._platform.upload(changes)
                table.device.view(-1).index_put_((indices,), values)


def _attention_layers(model: nn.Module) -> list[Attention]:
    return [each for each in model.modules() if isinstance(each, Attention)]


def _pieces(name: str, layer: Attention) -> list[tuple[str, int]]:
    """A piece for each KV head, if those are the axis after the blocks."""
    cache, first = layer.cache, layer.kv_heads.spans[0].start if layer.kv_heads else 0
    kind = f"{name} {type(layer.backend).__qualname__} {cache.dtype}"
    heads, size = range(first, first + layer.num_kv_heads), cache[0].nbytes
    if cache.ndim > 2 and cache.shape[1] == len(heads):
        return [(f"{kind} {tuple(cache.shape[2:])} {head}", size // len(heads)) for head in heads]
    return [(f"{kind} {tuple(cache.shape[1:])} {heads}", size)]


def _as_bytes(tensor: Tensor, blocks: int) -> Tensor:
    if len(tensor) != blocks or not tensor.is_contiguous():
        raise PluginError("A cache connector needs each of a layer's blocks to be contiguous.")
    return tensor.view(blocks, -1).view(torch.uint8)
