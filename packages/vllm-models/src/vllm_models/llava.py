"""LLaVA 1.5: CLIP's features for each patch of an image take the place of token embeddings."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from vllm.api import Batch, ImageProcessor, LayerNorm, Linear, VisionLM
from vllm_models.llama import Llama, Mistral
from vllm_models.qwen import Qwen2
from vllm_models.text_half import text_config
from vllm_models.vision import ClipLayer, PatchEmbedding

_LANGUAGE_MODELS = {"llama": Llama, "mistral": Mistral, "qwen2": Qwen2}


class CropProcessor(ImageProcessor):
    """Scales an image's short side, and keeps the square in its middle."""

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, settings)
        self.token_id = config.image_token_index
        self.placeholder_ids = [self.token_id]
        self._side = side = config.vision_config.image_size
        self.require(do_resize=True, do_center_crop=True, do_pad=False)
        if settings.get("crop_size") != side:
            self.require(crop_size={"height": side, "width": side})
        size = settings.get("size", side)
        self._short = size.get("shortest_edge", 0) if isinstance(size, dict) else size
        if self._short < side:
            self.require(size={"shortest_edge": side})

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        return self._side, self._side

    def fit(self, image: Any) -> Any:
        width, height = (self._short * each // min(image.size) for each in image.size)
        left, top = (width - self._side) // 2, (height - self._side) // 2
        scaled = image.resize((width, height), self.settings.get("resample", 3))
        return scaled.crop((left, top, left + self._side, top + self._side))

    def tokens(self, width: int, height: int) -> int:
        patches = (self._side // self.config.vision_config.patch_size) ** 2
        return patches + (self.config.vision_feature_select_strategy == "full")

    def largest(self, tokens: int) -> tuple[int, int]:
        return self._side, self._side


class Clip(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        size, self.length = config.hidden_size, (config.image_size // config.patch_size) ** 2 + 1
        self.embeddings: Any = nn.Module()
        self.embeddings.class_embedding = nn.Parameter(torch.empty(size))
        self.embeddings.patch_embedding = PatchEmbedding(size, config.patch_size)
        self.embeddings.position_embedding = nn.Embedding(self.length, size)
        self.pre_layrnorm = LayerNorm(size, config.layer_norm_eps)  # As checkpoints spell it.
        self.encoder: Any = nn.Module()
        self.encoder.layers = nn.ModuleList(
            ClipLayer(config) for _ in range(config.num_hidden_layers)
        )

    def forward(self, pixels: Tensor, depths: list[int]) -> Tensor:
        """The hidden states after each of `depths` layers, side by side."""
        embeddings = self.embeddings
        first = embeddings.class_embedding.expand(len(pixels), 1, -1)
        x = torch.cat([first, embeddings.patch_embedding(pixels)], dim=1)
        x, _ = self.pre_layrnorm((x + embeddings.position_embedding.weight).flatten(0, 1))
        states, residual = {0: x.clone()}, None
        for depth, layer in enumerate(self.encoder.layers[: max(depths)], 1):
            x, residual = layer(x, residual, self.length)
            if depth in depths:
                states[depth] = x + residual
        return torch.cat([states[depth] for depth in depths], dim=1).unflatten(0, (len(pixels), -1))


class Llava(VisionLM):
    processor_class = CropProcessor
    encoder_modules = "vision_tower", "multi_modal_projector"
    renames: ClassVar = {
        r"^model\.language_model\.": "language_model.model.",
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.": "",
        r"\.vision_model\.": ".",
    }
    ignored = (r"\.rotary_emb\.", r"\.position_ids$", r"^vision_tower\.post_layernorm\.")

    @classmethod
    def translate_config(cls, values: dict[str, Any]) -> dict[str, Any]:
        """The architecture wraps any tower and decoder. Others run on Transformers' code."""
        text = (values.get("text_config") or {}).get("model_type", "llama")
        vision = (values.get("vision_config") or {}).get("model_type", "clip_vision_model")
        if text in _LANGUAGE_MODELS and vision == "clip_vision_model":
            return values
        return values | {"architectures": ["fallback"]}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        text, vision = text_config(config), config.vision_config
        self.language_model = _LANGUAGE_MODELS[text.model_type](text)
        self.vision_tower = Clip(vision)
        chosen, depths = config.vision_feature_layer, range(vision.num_hidden_layers + 1)
        self._depths = [depths[each] for each in ([chosen] if isinstance(chosen, int) else chosen)]
        self._first = int(config.vision_feature_select_strategy == "default")
        size, bias = text.hidden_size, config.multimodal_projector_bias
        inputs = vision.hidden_size * len(self._depths)
        up_proj = Linear(inputs, size, bias, activation=config.projector_hidden_act)
        self.multi_modal_projector = nn.Sequential()
        self.multi_modal_projector.add_module("linear_1", up_proj)
        self.multi_modal_projector.add_module("linear_2", Linear(size, size, bias))

    def encode(self, pixels: Tensor) -> Tensor:
        features = self.vision_tower(pixels, self._depths)[:, self._first :]
        projected = self.multi_modal_projector(features.flatten(0, 1).contiguous())
        return projected.unflatten(0, (len(pixels), -1))

    def forward(self, batch: Batch) -> Tensor:
        return self.language_model(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.language_model.logits(hidden)
