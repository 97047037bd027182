"""What a model that reads images, videos or sounds adds to one that reads text."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.config import EngineConfig, ModelConfig
from vllm.config.media import may_be_multimodal
from vllm.layers.model import CausalLM
from vllm.layers.processor import InputProcessor, with_options
from vllm.layers.transcriber import Transcriber
from vllm.plugins.kinds import MODELS


class MultiModalLM(CausalLM):
    """Its config has a `vision_config` or an `audio_config`.

    It gets its first hidden states from `batch.embed`.
    """

    processor_classes: ClassVar[Sequence[type[InputProcessor]]] = ()  # One for each modality.
    # The modules that only its encoders use. They aren't loaded if requests may have only text.
    encoder_modules: ClassVar[Sequence[str]] = ()
    transcriber_class: ClassVar[type[Transcriber] | None] = None  # For a model of speech.
    encodes = True  # Of a pipeline's stages, only the first keeps the encoders.

    @classmethod
    def input_processors(cls, model: ModelConfig) -> Sequence[InputProcessor]:
        return [each.load(model) for each in cls.processor_classes]

    def drop_encoders(self) -> None:
        for name in self.encoder_modules:
            self.set_submodule(name, torch.nn.Identity())
            self.ignored = (*self.ignored, f"^{re.escape(name)}\\.")

    def encode_pieces(
        self, processor: Any, pieces: Sequence[dict[str, Any]]
    ) -> Sequence[Tensor] | Tensor:
        """For each piece, its features: [tokens, hidden size or more].

        A piece has its metadata, and its arrays on the device, with floats in the model's dtype.
        """
        raise NotImplementedError


def load_transcriber(model: ModelConfig, tokenizer: Any) -> Transcriber | None:
    """None unless the model is one of speech."""
    if tokenizer is None or not may_be_multimodal(model):
        return None
    kind = getattr(MODELS.load(model.architecture), "transcriber_class", None)
    return kind and kind(model, tokenizer)


def load_processors(config: EngineConfig) -> list[InputProcessor]:
    """None if the model reads only text."""
    model = config.model_config
    if not may_be_multimodal(model):
        return []
    architecture = MODELS.load(model.architecture)
    if not issubclass(architecture, MultiModalLM):
        return []
    processors = architecture.input_processors(model)
    return with_options(processors, config.media_config.mm_processor_kwargs) if processors else []
