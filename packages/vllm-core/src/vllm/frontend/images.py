"""A prompt's images: checked, fitted to the model, and given their tokens."""

from dataclasses import replace
from hashlib import sha256
from itertools import accumulate, groupby
from typing import Any, NamedTuple, NoReturn

from vllm import checks
from vllm.config import EngineConfig, ImageConfig
from vllm.exceptions import PromptTooLongError, VLLMValidationError
from vllm.frontend.media import open_image, reading, refuse_image, to_rgb
from vllm.frontend.turns import LowDetail
from vllm.layers.vision import ImageProcessor, load_image_processor
from vllm.types.messages import Image

_MAX_ASPECT = 200  # Fitting a sliver's short side would make its long one huge.
_LOW_DETAIL_SIZE = 512, 512  # As OpenAI's.


class _Item(NamedTuple):
    """One image's tokens, and its tiles' places among them."""

    token_ids: list[int]
    tiles: list[Image]

    def at(self, start: int) -> list[Image]:
        return [_moved(tile, start) for tile in self.tiles]


class ImageReader:
    def __init__(
        self, processor: ImageProcessor, config: ImageConfig, tokenizer: Any, max_model_len: int
    ) -> None:
        self._processor, self._config = processor, config
        self._tokenizer, self._max_model_len = tokenizer, max_model_len

    def placeholder(self) -> str:
        """What stands for an image in a prompt's text."""
        return "".join(self._tokenizer.decode([token]) for token in self._processor.placeholder_ids)

    def read(
        self, ids: list[int], data: Any, options: Any, salt: str | None
    ) -> tuple[list[int], tuple[Image, ...]]:
        """`ids` has one placeholder for each image, or already all the tokens of each."""
        sources, token = self._sources(data), self._processor.token_id
        if not sources and token not in ids:
            return ids, ()
        positions = [position for position, each in enumerate(ids) if each == token]
        if len(positions) < len(sources) or not sources:
            self._miscounted(len(positions), len(sources))
        processor, items, total = self._processor_for(options), [], 0
        for number, source in enumerate(sources):
            items.append(self._item(number, source, processor, total, salt))
            total += len(items[-1].token_ids)
        if len(positions) == len(items):
            return _expand(ids, positions, items)
        if (tiles := _find(ids, positions, items)) is None:
            self._miscounted(len(positions), len(sources))
        return ids, tiles

    def within(self, images: tuple[Image, ...], start: int, end: int) -> tuple[Image, ...]:
        """The images of a prompt that keeps only its tokens from `start` to `end`."""
        for _, group in groupby(images, lambda tile: tile.number):
            tiles = list(group)
            if any(tiles[0].start < cut < tiles[-1].end for cut in (start, end)):
                raise VLLMValidationError(
                    "truncate_prompt_tokens would cut through an image. Shorten the prompt "
                    "instead.",
                    parameter="truncate_prompt_tokens",
                )
        return tuple(_moved(x, -start) for x in images if start <= x.start < end)

    def _sources(self, data: Any) -> list[Any]:
        data = checks.mapping("multi_modal_data", {} if data is None else data)
        for key, value in data.items():
            if key != "image" and value is not None:
                checks.refuse("multi_modal_data", key, "keyed by 'image', the one kind supported")
        given = [] if data.get("image") is None else data["image"]
        many = isinstance(given, list | tuple) or getattr(given, "ndim", 0) == 4
        sources = list(given) if many else [given]
        if len(sources) > (max_images := self._config.max_images):
            limit = f"at most {max_images} images (limit_mm_per_prompt)"
            checks.refuse("multi_modal_data", len(sources), limit)
        return sources

    def _processor_for(self, options: Any) -> ImageProcessor:
        if options is None:
            return self._processor
        processor = self._processor.with_options(options)
        both = processor, self._processor
        asked, allowed = (each.max_tokens(self._max_model_len) for each in both)
        if asked > allowed:
            expected = f"such that an image has at most the {allowed} tokens that the engine allows"
            checks.refuse("mm_processor_kwargs", options, expected)
        return processor

    def _item(
        self, number: int, source: Any, processor: ImageProcessor, used: int, salt: str | None
    ) -> _Item:
        """The images before it have `used` tokens."""
        small = isinstance(source, LowDetail)
        with reading(number):
            image = open_image(source.source if small else source, self._config)
            if max(image.size) > _MAX_ASPECT * min(image.size):
                refuse_image(number, f"one side is over {_MAX_ASPECT} times the other")
            if small:
                image = to_rgb(image).copy()
                image.thumbnail(_LOW_DETAIL_SIZE)
            # One tile's tokens are known before the work of decoding it.
            self._check_room(number, used + processor.tokens(*processor.size_for(*image.size)))
            image = to_rgb(image)
        token_ids, pictures = processor.expand(image, self._tokenizer)
        self._check_room(number, used + len(token_ids))
        tiles, end = [], 0
        for picture in pictures:
            start, pixels = token_ids.index(processor.token_id, end), picture.tobytes()
            end = start + processor.tokens(*picture.size)
            # With the salt, so that how fast one is encoded tells nothing of others' requests.
            digest = sha256(sha256(repr((salt, picture.size)).encode()).digest() + pixels).digest()
            tiles.append(Image(start, end, *picture.size, pixels, digest, number))
        return _Item(token_ids, tiles)

    def _check_room(self, number: int, tokens: int) -> None:
        if tokens > self._max_model_len:
            refuse_image(
                number,
                f"with it, the images take {tokens} tokens, and this model's maximum context "
                f"length is {self._max_model_len}. Send fewer or smaller images",
                PromptTooLongError,
            )

    def _miscounted(self, found: int, images: int) -> NoReturn:
        raise VLLMValidationError(
            f"The prompt has {found} image placeholder(s) (token {self._processor.token_id}) and "
            f"{images} image(s). Give one placeholder for each image.",
            parameter="multi_modal_data",
        )


def load_image_reader(
    config: EngineConfig, tokenizer: Any, max_model_len: int
) -> ImageReader | None:
    if (processor := load_image_processor(config)) is None:
        return None
    return ImageReader(processor, config.image_config, tokenizer, max_model_len)


def _moved(image: Image, by: int) -> Image:
    return replace(image, start=image.start + by, end=image.end + by)


def _expand(
    ids: list[int], positions: list[int], items: list[_Item]
) -> tuple[list[int], tuple[Image, ...]]:
    expanded: list[int] = []
    placed, done = [], 0
    for position, item in zip(positions, items, strict=True):
        expanded += ids[done:position]
        placed += item.at(len(expanded))
        expanded += item.token_ids
        done = position + 1
    return expanded + ids[done:], tuple(placed)


def _find(ids: list[int], positions: list[int], items: list[_Item]) -> tuple[Image, ...] | None:
    """The tiles of a prompt that is expanded already, or None if it isn't."""
    counts = [sum(tile.end - tile.start for tile in item.tiles) for item in items]
    if sum(counts) != len(positions):
        return None
    placed = []
    for item, first in zip(items, accumulate([0, *counts]), strict=False):
        start = positions[first] - item.tiles[0].start
        if start < 0 or ids[start : start + len(item.token_ids)] != item.token_ids:
            return None
        placed += item.at(start)
    return tuple(placed)
