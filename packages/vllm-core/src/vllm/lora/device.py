"""The adapters' slots on the device, and each row's."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vllm.config import EngineConfig
from vllm.layers.batch import Batch
from vllm.layers.embedding import LMHead
from vllm.layers.norm import RMSNorm
from vllm.lora.layers import AdaptedLayer, CurrentRouting, adapt_norm, adaptable
from vllm.lora.replacements import Replacements, replaceable_tensors
from vllm.ops.base import OpBinder
from vllm.ops.lora import LORA_TILE, LoraRouting
from vllm.ops.staging import Staging
from vllm.platform import Platform, StepShape
from vllm.runner.feature import RunnerFeature, Step
from vllm.runner.profile_run import dummy_plan, fullest_step
from vllm.runner.runner import Runner
from vllm.scheduler.plan import Admission, StepPlan
from vllm.types.adapters import AdapterTargets, AdapterUse
from vllm.types.messages import Sampling

PROBE_TOKENS = 3


class DeviceAdapters(RunnerFeature):
    """Steps in which a request has an adapter are a variant, with graphs of their own."""

    targets: AdapterTargets

    def __init__(self, config: EngineConfig, platform: Platform, ops: OpBinder) -> None:
        assert config.lora_config is not None
        self._ops = ops.fork()  # So that steps with no adapter can be captured in any case.
        self._fullest_step = fullest_step(config)
        self._config, self._platform = config.lora_config, platform
        self._like = torch.empty(0, dtype=config.model_config.dtype, device=platform.device)
        self._slots = np.full(config.scheduler_config.max_num_seqs, -1, np.int32)  # By row.
        self._current = CurrentRouting()
        self._layers: list[AdaptedLayer] = []
        self._replacements: list[Replacements] = []
        self._heads: set[str] = set()  # They run after a step, and not as part of its graph.
        self._eager_slots: set[int] = set()  # The slots whose adapters replace any other module.

    def staging_words(self, max_tokens: int) -> int:
        return max_tokens + 3 * self._max_tiles(max_tokens)

    def attach(self, runner: Runner) -> None:
        """Give slots to the layers that a step's tokens go through."""
        model, probe = runner.model, partial(runner.probe, PROBE_TOKENS)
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
            shared = self._config, self._ops, self._like, self._current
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
        self.targets = AdapterTargets(sizes, dict(model.renames), replaceable, tied)

    def profile_plans(self, groups: int) -> Iterator[StepPlan]:
        counts = self._fullest_step
        yield dummy_plan(counts, [Sampling()] * len(counts), groups, AdapterUse(0, None))

    def capture(self, runner: Runner, shapes: Sequence[StepShape]) -> None:
        if runner.can_capture(self._ops):
            runner.capture(shapes, variant=self)

    def admit(self, admission: Admission) -> None:
        slot, adapter = admission.adapter or (-1, None)
        self._slots[admission.row] = slot
        if adapter is not None:
            for layer in self._layers:
                layer.load(slot, adapter)
            for replacements in self._replacements:
                replacements.load(slot, adapter)
            self._eager_slots.discard(slot)
            if any(x.name not in self._heads and slot in x.by_slot for x in self._replacements):
                self._eager_slots.add(slot)

    def begin(self, step: Step) -> None:
        slots = self._slots[step.spans.rows]
        if slots.max() < 0:
            return
        step.variant, step.all_tokens = self, True
        # A graph holds the adapters' matrices, but none of their replacements.
        if self._eager_slots and not self._eager_slots.isdisjoint(slots.tolist()):
            step.replayable = False

    def stage(self, step: Step, batch: Batch, staging: Staging) -> None:
        self._current.routing = None
        if step.variant is self:
            rows = step.spans.rows.repeat(step.spans.counts)
            order, tiles, groups = self._group(rows, size=len(batch.token_ids))
            self._current.routing = LoraRouting(staging.ints(order), staging.ints(tiles), groups)
            self._current.replacing = not step.replayable

    def before_logits(self, hidden: Tensor, rows: np.ndarray | int) -> None:
        self._current.routing = None
        if self._slots[rows].max() >= 0:
            order, tiles, groups = self._group(np.broadcast_to(rows, len(hidden)), len(hidden))
            upload = self._platform.upload
            self._current.routing = LoraRouting(upload(order), upload(tiles.ravel()), groups)

    def _max_tiles(self, tokens: int) -> int:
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
        tiles = np.zeros((self._max_tiles(size), 3), np.int32)
        tiles[: len(pieces)] = pieces
        return slots.argsort(kind="stable").astype(np.int32), tiles, groups
