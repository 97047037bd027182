"""Families whose checkpoints may hold encoders for images or audio beside the language model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from vllm.api import CausalLM, InputProcessor, ModelConfig, MultiModalLM

_IMAGE_MODULES = (
    "visual|vision_tower|vision_model|vision_embedder|embed_vision|multi_modal_projector"
    "|mm_projector"
)
_IMAGES, _AUDIO = rf"^({_IMAGE_MODULES})\.", r"^(model\.)?(audio_tower|embed_audio)\."
# Published checkpoints have `language_model.model.layers`, or else `model.language_model.layers`.
_PREFIXES = {
    r"^language_model\.|(?<=^model\.)language_model\.": "",
    rf"^model\.(?=({_IMAGE_MODULES})\.)": "",
}


class TextHalf(CausalLM):
    """A family's first base. The family is given the text's config, and the text's tensors under
    the names that they have in a checkpoint with no encoder, which it loads as well.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.renames = _PREFIXES | dict(cls.renames)
        cls.ignored = (*cls.ignored, _IMAGES, _AUDIO)

    def __init__(self, config: Any) -> None:
        super().__init__(text_config(config))


class WithTower(TextHalf, MultiModalLM):
    """In place of `TextHalf`, for a family that also reads images if its config has a tower.

    Its processors are `ImageProcessor`s, and images of any sizes are encoded together.
    """

    def __init__(self, config: Any) -> None:
        self.has_tower = has_tower(config)
        super().__init__(config)
        encoders = self.make_encoders(config) if self.has_tower else {}
        self._encoders = list(encoders)
        for name, module in encoders.items():
            self.add_module(name, module)
        if self.has_tower:
            self.ignored = tuple(each for each in self.ignored if each != _IMAGES)

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Transformers would make up a `vision_config` that is absent."""
        if "text_config" in values and not values.get("vision_config"):
            return values | {"language_model_only": True}
        return values

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        return super().input_processors(model) if has_tower(model.hf_config) else ()

    def make_encoders(self, config: Any) -> Mapping[str, nn.Module]:
        """By their names in the checkpoint. `config` is the whole model's."""
        raise NotImplementedError

    def drop_encoders(self) -> None:
        for name in self._encoders:
            delattr(self, name)
        self._encoders, self.ignored = [], (*self.ignored, _IMAGES)

    def encode_pieces(self, processor: Any, pieces: Sequence[dict[str, Any]]) -> list[Tensor]:
        places = defaultdict(list)
        for place, piece in enumerate(pieces):
            places[piece["pixels"].shape].append(place)
        stacks = [torch.stack([pieces[x]["pixels"] for x in same]) for same in places.values()]
        results = self.encode([processor.normalize(each).to(processor.dtype) for each in stacks])
        features = dict(zip(chain(*places.values()), chain(*results), strict=True))
        return [features[place] for place in range(len(pieces))]

    def encode(self, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        """For each stack of normalized images of one size, [images, tokens, features]."""
        raise NotImplementedError


def has_tower(config: Any) -> bool:
    dropped = getattr(config, "language_model_only", False)
    return getattr(config, "vision_config", None) is not None and not dropped


def text_config(config: Any) -> Any:
    """Either config may tie the head. A stored head that isn't a copy is used in any case."""
    text = config.get_text_config()
    text.tie_word_embeddings = any(getattr(x, "tie_word_embeddings", False) for x in (config, text))
    return text
