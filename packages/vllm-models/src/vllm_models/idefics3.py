"""Idefics3 and SmolVLM: SigLIP reads an image's tiles, and then the whole of it, made small."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, ClassVar

import torch
from torch import Tensor

from vllm.api import (
    Batch,
    CheckpointError,
    Expansion,
    ImageProcessor,
    Linear,
    VisionLM,
    VLLMValidationError,
    checks,
)
from vllm_models.llama import Llama
from vllm_models.text_half import text_config
from vllm_models.vision import Siglip, encode_text, squares

_AROUND, _TILE = "<fake_token_around_image>", "<image>"
_LANCZOS = 1
_MAX_EDGE = 4096  # Transformers' processor goes no further.


class TileProcessor(ImageProcessor):
    """Scales an image's long side, and stretches it to whole tiles."""

    options = ("size", "do_image_splitting")
    batch_values = 32 * 512 * 512 * 3

    def __init__(self, config: Any, settings: Mapping[str, Any]) -> None:
        halves = [0.5] * 3
        super().__init__(config, {"image_mean": halves, "image_std": halves, **settings})
        vision, self.token_id = config.vision_config, config.image_token_id
        self.placeholder_ids, self._side = [self.token_id], vision.image_size
        self._tokens = (self._side // vision.patch_size // config.scale_factor) ** 2
        self.require(do_resize=True, max_image_size={"longest_edge": self._side})
        size = checks.mapping("size", settings.get("size", {"longest_edge": 4 * self._side}))
        if list(size) != ["longest_edge"]:
            checks.refuse("size", size, "keyed by longest_edge alone")
        self._edge = checks.integer("size", size["longest_edge"], 1, _MAX_EDGE)
        self._splits = checks.boolean(
            "do_image_splitting", settings.get("do_image_splitting", True)
        )

    def size_for(self, width: int, height: int) -> tuple[int, int]:
        return self._side, self._side

    def tokens(self, width: int, height: int) -> int:
        return self._tokens

    def largest(self, tokens: int) -> tuple[int, int]:
        return self._side, self._side

    def max_tokens(self, max_model_len: int) -> int:
        across = -(-self._edge // self._side) if self._splits else 1
        return self._tokens * (across**2 + (across > 1))

    def expand(self, image: Any, tokenizer: Any) -> Expansion:
        side, resample = self._side, self.settings.get("resample", _LANCZOS)
        size = _with_long_side(image.size, self._edge, lambda short: max(1, short + short % 2))
        image = image.resize(size, resample)
        columns = rows = 0
        if self._splits:
            long = -(-max(size) // side) * side
            size = _with_long_side(size, long, lambda short: max(1, -(-short // side)) * side)
            image = image.resize(size, resample)
            columns, rows = (each // side if long > side else 0 for each in size)
        corners = product(range(0, rows * side, side), range(0, columns * side, side))
        tiles = [image.crop((left, top, left + side, top + side)) for top, left in corners]
        tiles.append(image.resize((side, side), resample))
        ids = []
        for token in encode_text(tokenizer, _layout(rows, columns)):
            ids += [token] * (self._tokens if token == self.token_id else 1)
        if ids.count(self.token_id) != len(tiles) * self._tokens:
            message = f"The tokenizer's {_TILE} isn't the model's token {self.token_id}."
            raise VLLMValidationError(message, parameter="multi_modal_data")
        return Expansion(ids, tiles)


def _with_long_side(
    size: tuple[int, int], long: int, round_short: Callable[[int], int]
) -> tuple[int, int]:
    aspect = size[0] / size[1]
    if aspect >= 1:
        return long, round_short(int(long / aspect))
    return round_short(int(long * aspect)), long


def _layout(rows: int, columns: int) -> str:
    """With no rows, there is only the whole image."""
    lines = [
        "".join(f"{_AROUND}<row_{row}_col_{column}>{_TILE}" for column in range(1, columns + 1))
        for row in range(1, rows + 1)
    ]
    whole = f"{_AROUND}<global-img>{_TILE}{_AROUND}"
    return "\n".join([*lines, "", whole]) if lines else whole


class BucketedSiglip(Siglip):
    """It looks positions up by fractions of a side, where rounding may slip by one."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        step = 1 / self.across
        with torch.device("cpu"):
            fractions = torch.arange(self.across) * torch.tensor(float(self.across)).reciprocal()
            places = torch.bucketize(fractions, torch.arange(step, 1, step), right=True)
        rows = (places[:, None] * self.across + places).flatten()
        self._rows = rows.to(self.embeddings.position_embedding.weight.device)

    def positions(self) -> Tensor:
        return super().positions()[self._rows]


class Idefics3(VisionLM):
    processor_class = TileProcessor
    encoder_modules = "vision_model", "connector"
    renames: ClassVar = {
        r"^model\.text_model\.": "language_model.model.",
        r"^lm_head\.": "language_model.lm_head.",
        r"^model\.connector\.modality_projection\.proj\.": "connector.",
        r"^model\.": "",
    }
    ignored = (r"\.rotary_emb\.",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        text, vision, self._merged = text_config(config), config.vision_config, config.scale_factor
        if text.model_type != "llama":
            raise CheckpointError(
                f"Idefics3 needs llama for its text, and config.json has {text.model_type}."
            )
        self.language_model, self.vision_model = Llama(text), BucketedSiglip(vision)
        self.connector = Linear(vision.hidden_size * self._merged**2, text.hidden_size)

    def encode(self, pixels: Tensor) -> Tensor:
        """A token is a square of patches."""
        tokens = squares(self.vision_model(pixels), self._merged).flatten(1)
        return self.connector(tokens).unflatten(0, (len(pixels), -1))

    def forward(self, batch: Batch) -> Tensor:
        return self.language_model(batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.language_model.logits(hidden)
