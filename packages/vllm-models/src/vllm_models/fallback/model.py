"""Builds a Transformers model with no weights, and declares them to the engine."""

import copy
import logging
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vllm.api import (
    Batch,
    BuildContext,
    CheckpointError,
    InputProcessor,
    ModelConfig,
    MultiModalLM,
    Slots,
    VLLMValidationError,
    WeightLoader,
)
from vllm_models.fallback.bridge import Halves
from vllm_models.fallback.fusion import find_norms, fuse_attention, fuse_mlps
from vllm_models.fallback.images import Tower, has_tower, processor_class, tower_parts
from vllm_models.fallback.mixers import OWN_ATTENTION, UnsuitableError, in_turn
from vllm_models.fallback.parts import Replacements
from vllm_models.fallback.probe import Mixer, probe
from vllm_models.fallback.rope import TabledRope
from vllm_models.fallback.serial import CacheUse, Serial
from vllm_models.fallback.stand_ins import Trial, with_tensors
from vllm_models.fallback.weights import WITNESS, Conversions, ConvertingSlots, bind_remainder

logger = logging.getLogger(__name__)

# The starts of the model types whose activations are known to pass float16's range.
_WIDE_TYPES = "gemma2", "gemma3", "gemma4", "vaultgemma", "glm4", "rwkv"


class TransformersModel(MultiModalLM):
    """Its submodules are the model's own, so that both see any that is replaced."""

    tower: Tower | None
    why_serial: str  # Unless it `batches`.

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self._type, self._bound = config.model_type, False
        try:
            with torch.device("cpu"):
                self._build(config)
        except Exception as error:  # Each model fails in a way of its own.
            raise CheckpointError(
                f"Transformers' {self._type!r} model can't run in this engine: {_brief(error)}. "
                "It needs a plugin of its own."
            ) from error

    @classmethod
    def overflows_float16(cls, config: Any) -> bool:
        return config.get_text_config().model_type.startswith(_WIDE_TYPES)

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        """None for a checkpoint that comes with no settings for images."""
        kind = processor_class(model.hf_config)
        sees = has_tower(model.hf_config) and kind.read_settings(model)
        return [kind.load(model)] if sees else []

    def _build(self, config: Any) -> None:
        model = _without_weights(config)
        vars(self)["_modules"] = model._modules
        self.ignored = (r"\.rotary_emb\.", *(model._keys_to_ignore_on_load_unexpected or ()))
        self._conversions = Conversions(model, partial(_without_weights, config))
        self._halves, sees = Halves(model), has_tower(config)
        self._ropes = [TabledRope(each) for each in model.modules() if TabledRope.suits(each)]

        trial = Trial(model)
        replacements = Replacements(trial, self._conversions.expert_names())
        with trial.watching():
            mixers = self._choose_how_to_run(trial)
            self._norms = find_norms(trial, replacements)
            changes = list(fuse_mlps(trial, replacements))
            changes += fuse_attention(trial, replacements, mixers, self._norms)
        parts = tower_parts(self._halves, {*trial.calls, *trial.read}) if sees else {}
        towers: set[Any] = {module for part in parts.values() for module in part.modules()}
        for module in towers:
            if getattr(module, "_supports_sdpa", False):
                module.config._attn_implementation = "sdpa"
        self._tower_paths, self._mixers = list(parts), [layer for layer, _ in mixers]
        for layer, owner in mixers:
            owner.add_module(f"mixer_{len(owner._modules)}", layer)
            if getattr(layer, "sinks", False):  # The layer loads them.
                owner.sinks = None  # type: ignore[assignment]
        for change in changes:
            change()
        if not sees:  # The trial has no image, so it can't tell what one needs of the embedding.
            replacements.replace_vocabulary()
        self.capturable &= replacements.apply(towers)
        for module in set(trial.modules) - towers:
            if isinstance(module, PreTrainedModel):
                module.register_parameter(WITNESS, nn.Parameter(torch.empty(0, device="meta")))
        self.tower = Tower(self._halves) if sees else None

    def _choose_how_to_run(self, trial: Trial) -> list[Mixer]:
        try:
            mixers, self.capturable = probe(self._halves, trial)
            return mixers
        except Exception as error:  # Each model fails in a way of its own.
            self.why_serial = _brief(error)
            if not isinstance(error, UnsuitableError) and OWN_ATTENTION not in self.why_serial:
                self.why_serial = f"it fails on a step of several requests ({self.why_serial})"
        self.batches = self.capturable = False
        self._halves.attend_by("eager")
        self._serial = Serial(self._halves.model)
        return []

    def drop_encoders(self) -> None:
        for path in self._tower_paths:
            self.set_submodule(path, nn.Identity())
            self.ignored = (*self.ignored, rf"^{re.escape(path)}\.")
        self.tower, self._tower_paths = None, []

    def encode_pieces(self, processor: Any, pieces: Sequence[dict[str, Any]]) -> list[Tensor]:
        assert self.tower
        return [self.tower.encode(piece, processor.token_id) for piece in pieces]

    def make_slots(self, loader: WeightLoader) -> Slots:
        if not self.encodes:
            self.drop_encoders()
        return ConvertingSlots(self._conversions, self.ignored, loader)

    def bind_modules(self, context: BuildContext) -> None:
        context.ops.capturable &= self.capturable
        if self.batches:
            logger.info("Running Transformers' code for %r, which is slower.", self._type)
        else:
            self._bind_serial(context)
        for rope in self._ropes:
            rope.bind(context)
        bind_remainder(self._halves.model, context, self._norms)
        own = set(self.modules())  # A pipeline's stage has only some.
        self._mixers, self._bound = [layer for layer in self._mixers if layer in own], True

    def _bind_serial(self, context: BuildContext) -> None:
        serial, length = self._serial, context.config.model_config.max_model_len
        if self.tower:
            raise CheckpointError(
                f"The images of Transformers' {self._type!r} model can't be read by this engine: "
                f"{self.why_serial}. With language_model_only, it runs on text."
            )
        if serial.positions and length > serial.positions:
            raise VLLMValidationError(
                f"max_model_len is {length}, but the model has learned only {serial.positions} "
                "positions. Lower it.",
                parameter="max_model_len",
            )
        self.token_bytes = serial.token_bytes(context.dtype, length)
        logger.warning(
            "Running Transformers' code for %r one request at a time, as %s.%s",
            self._type,
            self.why_serial,
            " It has no usable cache." if serial.cache_use is CacheUse.NONE else "",
        )

    def forward(self, batch: Batch) -> Tensor:
        with self._runnable(batch.token_ids.device):
            return self._hidden(batch) if self.batches else self._serial.logits(batch)

    def _hidden(self, batch: Batch) -> Tensor:
        mix = in_turn(self._mixers, partial(nn.Module.__call__, batch=batch))
        tokens = batch.token_ids
        if batch.features:
            tokens = batch.embed(self._halves.model.get_input_embeddings())
        positions = batch.positions if batch.coordinates is None else batch.coordinates.T
        return self._halves.hidden(tokens, positions, mix)

    def logits(self, hidden: Tensor) -> Tensor:
        if not self.batches:
            return hidden
        with self._runnable(hidden.device):
            return self._halves.logits(hidden)

    def _runnable(self, device: torch.device) -> AbstractContextManager[None]:
        """To shard a model, the engine runs it before it has weights."""
        return nullcontext() if self._bound else with_tensors(self._halves.model, device)


def _without_weights(config: Any) -> Any:
    """Its parameters are on the meta device, and its buffers are filled."""
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
    is_wrapped = has_tower(config) or wrapper in (config.architectures or ())
    kind = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    config = copy.deepcopy(config)
    if hasattr(config, "rescale_every"):
        config.rescale_every = 0  # RWKV would divide its weights once, and so miss an update's.
    with torch.device("meta"):
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        model = kind.from_config(config, dtype=torch.float32, **plain).eval()
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with torch.device("cpu"):
        model.initialize_weights()
    return model


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:300].rstrip(".")
