"""Images, through the checkpoint's own processor and Transformers' tower.

The model's forward pass is given one image's tokens, and is stopped as it calls its decoder. What
it was about to pass on is the image's features.
"""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from vllm.api import (
    BuildContext,
    CheckpointError,
    Layer,
    Piece,
    Processed,
    TransformersProcessor,
)
from vllm_models.fallback.bridge import IMPLEMENTATION, Halves, replaced

_SIDES = 256, 512, 1024, 2048, 4096  # Of the blank images that find the largest.
_KNOWN_INPUTS = {"inputs_embeds", "position_ids", "cache_position", "attention_mask"}


def has_tower(config: Any) -> bool:
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    seen = getattr(config, "vision_config", None) is not None
    return seen and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


class AnyImages(TransformersProcessor):
    modality = "image"

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        self.token_id = getattr(config, "image_token_id", None)  # type: ignore[assignment]
        if self.token_id is None:
            raise CheckpointError("Its config.json has no image_token_id, so it needs a plugin.")

    @property
    def placeholder_ids(self) -> Sequence[int]:  # type: ignore[override]
        token = getattr(self.backing, "image_token", None)
        if token is None:
            return [self.token_id]
        return self.backing.tokenizer.encode(str(token), add_special_tokens=False)

    @property
    def replaced_ids(self) -> Sequence[int]:
        return self.placeholder_ids

    def process(self, item: Any, tokenizer: Any) -> Processed:
        token_ids, (piece,) = super().process(item, tokenizer)
        arrays = {**piece.arrays, "input_ids": np.array([token_ids])}
        return Processed(token_ids, [replace(piece, arrays=arrays)])

    def largest_item(self, max_model_len: int) -> Any:
        import PIL.Image

        largest = PIL.Image.new("RGB", (_SIDES[0],) * 2)
        for side in _SIDES[1:]:
            image = PIL.Image.new("RGB", (side, side))
            if self.process(image, None).pieces[0].tokens > max_model_len:
                break
            largest = image
        return largest


class GridImages(AnyImages):
    """For a decoder with M-RoPE, whose processor gives each image's grid of patches."""

    axes = 3

    def pieces(self, arrays: Mapping[str, np.ndarray], tokens: int) -> list[Piece]:
        frames, rows, columns = arrays["image_grid_thw"][0].tolist()
        merge = round((frames * rows * columns / tokens) ** 0.5)
        coordinates = np.indices((frames, rows // merge, columns // merge)).reshape(3, -1).T
        return [Piece(tokens, arrays, coordinates=coordinates)]


def processor_class(config: Any) -> type[AnyImages]:
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return GridImages if "mrope_section" in rope else AnyImages


class _Reached(Exception):
    """It holds the decoder's arguments."""


def tower_parts(halves: Halves, used: Collection[nn.Module]) -> dict[str, nn.Module]:
    """The largest modules that hold nothing of the decoder, nor any that text has `used`."""
    text, found = {*halves.decoder.modules(), *used}, dict[str, nn.Module]()
    for path, module in halves.model.named_modules():
        inside = any(path.startswith(f"{each}.") for each in found)
        if not inside and text.isdisjoint(module.modules()):
            found[path] = module
    return found


class Tower(Layer):
    """Runs all of a model that text has no use for."""

    def __init__(self, halves: Halves) -> None:
        super().__init__()
        self._halves = halves

    def encode(self, piece: Mapping[str, Any], token_id: int) -> Tensor:
        embeddings = self._decoder_inputs(piece, token_id)["inputs_embeds"]
        return embeddings[piece["input_ids"] == token_id]

    def _decoder_inputs(self, piece: Mapping[str, Any], token_id: int) -> dict[str, Any]:
        def stop(*_: Any, **arguments: Any) -> None:
            raise _Reached(arguments)

        model, types = self._halves.model, (piece["input_ids"] == token_id).long()
        taken = inspect.signature(model.forward).parameters
        marks = {name: types for name in ("mm_token_type_ids", "token_type_ids") if name in taken}
        try:
            with replaced(self._halves.decoder, stop):
                model(**piece, **marks, use_cache=False)
        except _Reached as reached:
            return reached.args[0]
        raise CheckpointError("it never calls its decoder")

    def bind(self, context: BuildContext, name: str) -> None:
        self._config, self._device = context.config.model_config, context.platform.device

    def prepare(self) -> None:
        """Try an image, and refuse a model whose decoder needs more of it than its features."""
        config = self._config
        try:
            self._try(processor_class(config.hf_config).load(config), self._device)
        except Exception as error:  # Each model and processor fails in a way of its own.
            raise CheckpointError(
                f"The images of Transformers' {config.hf_config.model_type!r} model can't be read "
                f"by this engine: {' '.join(str(error).split())[:300].rstrip('.')}. "
                "With language_model_only, it runs on text."
            ) from error
        finally:
            self._halves.attend_by(IMPLEMENTATION)

    refresh = Layer.refresh

    @torch.inference_mode()
    def _try(self, processor: AnyImages, device: torch.device) -> None:
        import PIL.Image

        (sample,) = processor.process(PIL.Image.new("RGB", (168, 112)), None).pieces
        piece = {name: torch.tensor(array, device=device) for name, array in sample.arrays.items()}
        piece = {k: x.to(processor.dtype) if x.is_floating_point() else x for k, x in piece.items()}
        self._halves.attend_by("eager")  # So that any mask of its own is made.
        given = self._decoder_inputs(piece, processor.token_id)
        ids = piece["input_ids"][0]
        filled, embeddings = ids == processor.token_id, given["inputs_embeds"][0]
        others = {k for k, x in given.items() if _tensors(x)} - _KNOWN_INPUTS
        if others:
            raise CheckpointError(f"its decoder also takes {', '.join(sorted(others))}")
        if not embeddings[~filled].equal(self._halves.decoder.get_input_embeddings()(ids[~filled])):
            raise CheckpointError("it changes the embeddings of text")
        for mask in _tensors(given.get("attention_mask")):
            if mask.ndim == 4 and (mask == 0).triu(1).any():
                raise CheckpointError("its attention isn't causal within an image")
        if not _has_positions(given.get("position_ids"), filled.cpu(), sample.coordinates):
            raise CheckpointError("it numbers an image's positions in a way of its own")


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return [tensor for item in items for tensor in _tensors(item)]
    return [value] if isinstance(value, Tensor) else []


def _has_positions(given: Tensor | None, filled: Tensor, coordinates: np.ndarray | None) -> bool:
    """Whether they are those that the engine will give."""
    expected = torch.arange(len(filled))
    if coordinates is not None:
        first, own = int(filled.int().argmax()), torch.from_numpy(coordinates.T)
        after = first + own.max() + 1 + expected[: len(filled) - first - own.shape[1]]
        parts = expected[:first].expand(3, -1), first + own, after.expand(3, -1)
        expected = torch.cat(parts, dim=1)
    if given is None:
        return coordinates is None
    return bool((given.cpu().reshape(-1, len(filled))[-3:] == expected).all())
