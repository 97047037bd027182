"""The adapters' slots on the device, and each row's."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.embedding import LMHead
from vllm.layers.model import CausalLM
from vllm.layers.norm import RMSNorm
from vllm.lora.adapter import AdapterTargets
from vllm.lora.layers import AdaptedLayer, Current, adapt_norm, adaptable
from vllm.lora.replacements import Replacements, replaceable_tensors
from vllm.ops.base import OpBinder
from vllm.ops.lora import LORA_TILE, LoraRouting
from vllm.platform import Platform
from vllm.runner.staging import Staging
from vllm.scheduler.plan import Admission

PROBE_TOKENS = 3


class DeviceAdapters:
    def __init__(self, config: EngineConfig, platform: Platform, ops: OpBinder) -> None:
        assert config.lora_config is not None
        self.ops = ops  # Its own, so that steps with no adapter can be recorded in any case.
        self._config, self._platform = config.lora_config, platform
        self._like = torch.empty(0, dtype=config.model_config.dtype, device=platform.device)
        self._slots = np.full(config.scheduler_config.max_num_seqs, -1, np.int32)  # By row.
        self._current = Current()
        self._layers: list[AdaptedLayer] = []
        self._replacements: list[Replacements] = []
        self._heads: set[str] = set()  # They run after a step, and not as part of its recording.
        self._unrecorded: set[int] = set()  # The slots whose adapters replace any other module.

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens + 3 * self._most_tiles(max_tokens)

    def attach(self, model: CausalLM, probe: Callable[[], None]) -> AdapterTargets:
        """Give slots to the layers that `probe`, a step of `PROBE_TOKENS`, goes through."""
        names = {layer: name for name, layer in adaptable(model, probe, PROBE_TOKENS)}
        replaceable, tied = {}, {}
        for layer, name in names.items():
            own = Replacements(name, self._platform)
            if shapes := replaceable_tensors(layer):
                replaceable[name] = shapes
                self._replacements.append(own)
            if isinstance(layer, RMSNorm):
                adapt_norm(layer, own, self._current)
                continue
            shared = self._config, self.ops, self._like, self._current
            self._layers.append(AdaptedLayer(name, layer, own, *shared))
            if getattr(layer, "role", None) == "head":
                self._heads.add(name)
            if isinstance(layer, LMHead) and layer.tied_to in names:
                tied[name] = names[layer.tied_to]
        sizes = {
            source: (layer.inputs, outputs)
            for layer in self._layers
            for source, outputs in layer.sources.items()
        }
        return AdapterTargets(sizes, dict(model.renames), replaceable, tied)

    def admit(self, admission: Admission) -> None:
        slot, adapter = admission.adapter or (-1, None)
        self._slots[admission.row] = slot
        if adapter is not None:
            for layer in self._layers:
                layer.load(slot, adapter)
            for replacements in self._replacements:
                replacements.load(slot, adapter)
            self._unrecorded.discard(slot)
            if any(x.name not in self._heads and slot in x.by_slot for x in self._replacements):
                self._unrecorded.add(slot)

    def may_replay(self, rows: np.ndarray) -> bool:
        """A recorded step holds the adapters' factors, but none of their replacements."""
        return not self._unrecorded or self._unrecorded.isdisjoint(self._slots[rows].tolist())

    def used_by(self, rows: np.ndarray) -> bool:
        return bool(self._slots[rows].max() >= 0)

    def stage(self, rows: np.ndarray, size: int, staging: Staging) -> LoraRouting:
        """`rows` has each token's row, and is padded to `size`."""
        order, tiles, groups = self._group(rows, size)
        self._current.replacing = not self.may_replay(rows)
        return LoraRouting(staging.ints(order), staging.ints(tiles), groups)

    def route(self, routing: LoraRouting | None) -> None:
        """For the tokens that next pass through the model."""
        self._current.routing = routing

    def route_outputs(self, rows: np.ndarray | int, hidden: Tensor) -> None:
        """Likewise for some hidden states, of `rows`, that next pass through its head."""
        self.route(None)
        if self.used_by(each := np.broadcast_to(rows, len(hidden))):
            order, tiles, groups = self._group(each, len(each))
            upload = self._platform.upload
            self.route(LoraRouting(upload(order), upload(tiles.ravel()), groups))

    def _most_tiles(self, tokens: int) -> int:
        return min(tokens, tokens // LORA_TILE + self._config.max_loras + 1)

    def _group(
        self, rows: np.ndarray, size: int
    ) -> tuple[np.ndarray, np.ndarray, list[tuple[int, int, int]]]:
        slots = np.full(size, -1, np.int16)
        slots[: len(rows)] = self._slots[rows]
        counts = np.bincount(slots + 1)
        [present] = counts.nonzero()
        columns = present - 1, (counts.cumsum() - counts)[present], counts[present]
        groups = list(zip(*(column.tolist() for column in columns), strict=True))
        pieces = [
            (slot, first + done, min(LORA_TILE, count - done))
            for slot, first, count in groups
            for done in range(0, count, LORA_TILE)
        ]
        tiles = np.zeros((self._most_tiles(size), 3), np.int32)
        tiles[: len(pieces)] = pieces
        return slots.argsort(kind="stable").astype(np.int32), tiles, groups
