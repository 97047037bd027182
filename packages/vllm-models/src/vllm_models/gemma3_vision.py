"""Gemma 3's vision: SigLIP reads an image squeezed to a square, and perhaps some crops of it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vllm.api import Expansion, ImageProcessor, RMSNorm, checks
from vllm_models.vision import encode_text

_BILINEAR = 2


class SquareProcessor(ImageProcessor):
    options = ("do_pan_and_scan",)
    atomic = True
    batch_values = 8 * 896 * 896 * 3

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        defaults = {"image_mean": 0.5, "image_std": 0.5, "resample": _BILINEAR}
        super().__init__(config, defaults | dict(settings))
        self.token_id, self.placeholder_ids = config.image_token_id, [config.boi_token_id]
        self._side = side = config.vision_config.image_size
        self.require(do_resize=True, size={"height": side, "width": side})
        pans = checks.boolean("do_pan_and_scan", settings.get("do_pan_and_scan", False))
        self._max_crops = self.count("pan_and_scan_max_num_crops", 4) * pans

    @property
    def replaced_ids(self) -> Sequence[int]:
        return self.placeholder_ids

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        return self._side, self._side

    def tokens(self, width: int, height: int) -> int:
        return self.config.mm_tokens_per_image

    def largest(self, tokens: int) -> tuple[int, int]:
        return self._side, self._side

    def max_tokens(self, max_model_len: int) -> int:
        return self.config.mm_tokens_per_image * (1 + self._max_crops)

    def expand(self, image: Any, tokenizer: Any) -> Expansion:
        config, crops = self.config, self._crops(image) if self._max_crops else []
        one = [config.boi_token_id, *[self.token_id] * config.mm_tokens_per_image]
        texts = ["\n\n", "\n\n"]  # Before each image, and after the last.
        if crops:  # The model was trained on these words.
            texts = ["Here is the original image \n\n"]
            texts += ["\n\n and here are some crops to help you see better \n\n"]
            texts += ["\n\n \n\n"] * (len(crops) - 1) + ["\n\n"]
        ids = encode_text(tokenizer, texts[0])
        for text in texts[1:]:
            ids += [*one, config.eoi_token_id, *encode_text(tokenizer, text)]
        return Expansion(ids, [self.fit(each) for each in (image, *crops)])

    def _crops(self, image: Any) -> list[Any]:
        import PIL.Image
        from transformers import Gemma3ImageProcessorPil

        crops = Gemma3ImageProcessorPil().pan_and_scan(
            np.asarray(image).transpose(2, 0, 1),
            self.count("pan_and_scan_min_crop_size", 256),
            self._max_crops,
            self.settings.get("pan_and_scan_min_ratio_to_activate", 1.2),
        )
        return [PIL.Image.fromarray(each.transpose(1, 2, 0)) for each in crops]


class Projector(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        vision, size = config.vision_config, config.text_config.hidden_size
        self.across = math.isqrt(config.mm_tokens_per_image)
        self.mm_soft_emb_norm = RMSNorm(vision.hidden_size, vision.layer_norm_eps, plus_one=True)
        self.mm_input_projection_weight = nn.Parameter(torch.empty(vision.hidden_size, size))

    def forward(self, grid: Tensor) -> Tensor:
        """From [images, rows, columns, features] to [images, tokens, size]."""
        pooled = F.avg_pool2d(grid.permute(0, 3, 1, 2), grid.shape[1] // self.across)
        x = self.mm_soft_emb_norm(pooled.permute(0, 2, 3, 1).flatten(0, 2).contiguous())[0]
        return (x @ self.mm_input_projection_weight).unflatten(0, (len(grid), -1))
