"""Gemma 4's vision: an image keeps its shape, and is scaled to fill a budget of tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from vllm.api import Expansion, ImageProcessor, Linear, checks
from vllm_models.gemma4_vision.tower import BareNorm, PatchProjection, Tower
from vllm_models.text_half import WithTower

_BUDGETS = 70, 140, 280, 560, 1120  # Those that it was trained with.


class BudgetProcessor(ImageProcessor):
    options = ("max_soft_tokens",)
    ragged = True
    batch_values = 2240 * 48 * 48 * 3

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        super().__init__(config, {"do_normalize": False, **settings})
        vision, self.token_id = config.vision_config, config.image_token_id
        self.placeholder_ids = [self.token_id]
        self.atomic = config.text_config.use_bidirectional_attention == "vision"
        patch, merge = vision.patch_size, vision.pooling_kernel_size
        self.require(do_resize=True, patch_size=patch, pooling_kernel_size=merge)
        self._side, self._budget = patch * merge, self.count("max_soft_tokens", 280)
        if self._budget not in _BUDGETS:
            checks.refuse("max_soft_tokens", self._budget, f"one of {_BUDGETS}")

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        side, budget = self._side, self._budget
        scale = math.sqrt(budget * side**2 / (width * height))
        columns, rows = (math.floor(scale * each / side) for each in (width, height))
        if not rows:
            columns, rows = min(width // height, budget), 1
        elif not columns:
            columns, rows = 1, min(height // width, budget)
        return columns * side, rows * side

    def tokens(self, width: int, height: int) -> int:
        return width * height // self._side**2

    def largest(self, tokens: int) -> tuple[int, int]:
        return self._budget * self._side, self._side

    def expand(self, image: Any, tokenizer: Any) -> Expansion:
        ids, tiles = super().expand(image, tokenizer)
        return Expansion([self.config.boi_token_id, *ids, self.config.eoi_token_id], tiles)


class Gemma4Vision(WithTower):
    processor_classes = (BudgetProcessor,)

    def make_encoders(self, config: Any) -> Mapping[str, nn.Module]:
        vision = config.vision_config
        unified = config.model_type == "gemma4_unified"
        size = vision.output_proj_dims if unified else vision.hidden_size
        embed = nn.ModuleDict({"norm": BareNorm(size, vision.rms_norm_eps)})
        embed["embedding_projection"] = Linear(size, config.text_config.hidden_size)
        tower = PatchProjection(vision) if unified else Tower(vision)
        return {"vision_tower": tower, "embed_vision": embed}

    def encode(self, stacks: Sequence[Tensor]) -> Sequence[Tensor]:
        own: Any = self
        x, packing = own.vision_tower(stacks)
        x = own.embed_vision["norm"](x)[0]
        return packing.unpack(own.embed_vision["embedding_projection"](x))
