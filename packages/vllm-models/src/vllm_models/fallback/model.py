"""Builds a Transformers model with no weights, and declares them to the engine."""

import copy
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from vllm.api import (
    Batch,
    BuildContext,
    CheckpointError,
    InputProcessor,
    Layer,
    ModelConfig,
    MultiModalLM,
)
from vllm_models.fallback.bridge import Halves
from vllm_models.fallback.images import Tower, has_tower, processor_class
from vllm_models.fallback.parts import Remainder, replace_products, restore_read_products
from vllm_models.fallback.probe import probe
from vllm_models.fallback.rope import TabledRope

logger = logging.getLogger(__name__)

# The starts of the model types whose activations are known to pass float16's range.
_WIDE_TYPES = "gemma2", "gemma3", "gemma4", "vaultgemma", "glm4"


class TransformersModel(MultiModalLM, Layer):
    tower: Tower | None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        try:
            with torch.device("cpu"):
                self._build(copy.deepcopy(config))
        except Exception as error:  # Each model fails in a way of its own.
            raise CheckpointError(
                f"Transformers' {config.model_type!r} model can't run in this engine: "
                f"{' '.join(str(error).split())[:300]}. It needs a plugin of its own."
            ) from error
        logger.info("Running Transformers' code for %r, which is slower.", config.model_type)

    @classmethod
    def overflows_float16(cls, config: Any) -> bool:
        return config.get_text_config().model_type.startswith(_WIDE_TYPES)

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        return [processor_class(model.hf_config).load(model)] if has_tower(model.hf_config) else []

    def _build(self, config: Any) -> None:
        sees = has_tower(config)
        kind = AutoModelForImageTextToText if sees else AutoModelForCausalLM
        with torch.device("meta"):
            plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
            model = kind.from_config(config, dtype=torch.float32, **plain).eval()
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
        model.initialize_weights()  # The buffers, that is: parameters have no memory yet.

        renames, expert_names = _stored_names(model)
        self.ignored = (r"\.rotary_emb\.", *(model._keys_to_ignore_on_load_unexpected or ()))
        self._halves = Halves(model, sees)
        towers = Tower.parts(self._halves).values() if sees else ()
        kept: set[Any] = {module for part in towers for module in part.modules()}
        for module in kept:
            if getattr(module, "_supports_sdpa", False):
                module.config._attn_implementation = "sdpa"
        replace_products(model, expert_names, kept)
        vars(self)["renames"] = {r".+": lambda name: renames(name[0])}
        self._ropes = [TabledRope(each) for each in model.modules() if TabledRope.suits(each)]
        layers, self.capturable = probe(self._halves)
        restore_read_products(model)
        for name, child in model.named_children():
            self.add_module(name, child)
        self.paged_attention, self.remainder = nn.ModuleList(layers), Remainder(model)
        self.tower = Tower(self._halves) if sees else None

    def drop_encoders(self) -> None:
        if self.tower:
            self.ignored, self.tower = (*self.ignored, *self.tower.drop()), None
            for name, child in self._halves.model.named_children():
                self.add_module(name, child)

    def encode_pieces(self, processor: Any, pieces: Sequence[dict[str, Any]]) -> list[Tensor]:
        assert self.tower
        return [self.tower.encode(piece, processor.token_id) for piece in pieces]

    def bind(self, context: BuildContext, name: str) -> None:
        context.ops.capturable &= self.capturable
        for rope in self._ropes:
            rope.bind(context)
        stored, device = self.state_dict(), context.platform.device
        for path, buffer in list(self.named_buffers(remove_duplicate=False)):
            owner, _, kind = path.rpartition(".")
            setattr(self.get_submodule(owner), kind, buffer := buffer.to(device))
            if path in stored:
                context.expect(path, buffer)

    def forward(self, batch: Batch) -> Tensor:
        layers: Iterator[Any] = iter(self.paged_attention)

        def attend(
            module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
        ) -> Tensor:
            layer, width = next(layers), value.shape[3]
            if width < layer.head_dim:
                value = F.pad(value, (0, layer.head_dim - width))
            heads = torch.cat([each[0].transpose(0, 1) for each in (query, key, value)], dim=1)
            out = layer(heads.flatten(1).to(layer.backend.spec.dtype), batch)
            return out.unflatten(1, (layer.num_heads, -1))[None, ..., :width].to(value.dtype)

        tokens = batch.token_ids
        if batch.features:
            tokens = batch.embed(self._halves.decoder.get_input_embeddings())
        positions = batch.positions if batch.coordinates is None else batch.coordinates.T
        return self._halves.hidden(tokens, positions, attend)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._halves.logits(hidden)


def _stored_names(model: Any) -> tuple[Any, list[str]]:
    """A function from a checkpoint's names to the model's, and what it calls an expert's parts."""
    renamings, parts = [], {}
    for each in get_model_conversion_mapping(model):
        if isinstance(each, WeightRenaming):
            renamings.append(each)
        elif all("*" in source for source in each.source_patterns):
            target = each.target_patterns[0].rpartition(".")[2]
            parts[target] = [source.split(".")[-2].rstrip("\\") for source in each.source_patterns]
    prefix, names = model.base_model_prefix, model.state_dict()

    def rename(name: str) -> str:
        return rename_source_key(name, renamings, [], prefix, names)[0]

    return rename, [*parts.get("gate_up_proj", ()), *parts.get("down_proj", ())]
