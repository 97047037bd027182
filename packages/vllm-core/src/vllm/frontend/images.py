"""A prompt's images: checked, fitted to the model, and given their tokens."""

from dataclasses import replace
from hashlib import sha256
from typing import Any, NoReturn

from vllm import checks
from vllm.config import EngineConfig, ImageConfig
from vllm.exceptions import PromptTooLongError, VLLMValidationError
from vllm.frontend.media import open_image, reading, refuse_image, to_rgb
from vllm.frontend.turns import LowDetail
from vllm.layers.vision import ImageProcessor, load_image_processor
from vllm.types.messages import Image

_MAX_ASPECT = 200  # Fitting a sliver's short side would make its long one huge.
_LOW_DETAIL_SIZE = 512, 512  # As OpenAI's.


class ImageReader:
    def __init__(self, processor: ImageProcessor, config: ImageConfig, max_model_len: int) -> None:
        self._processor, self._config, self._max_model_len = processor, config, max_model_len

    def placeholder(self, tokenizer: Any) -> str:
        """What stands for an image in a prompt's text."""
        return "".join(tokenizer.decode([token]) for token in self._processor.placeholder_ids)

    def read(
        self, ids: list[int], data: Any, options: Any, salt: str | None
    ) -> tuple[list[int], tuple[Image, ...]]:
        """`ids` has one placeholder for each image, or already as many as each has tokens."""
        sources, token = self._sources(data), self._processor.token_id
        if not sources and token not in ids:
            return ids, ()
        positions = [position for position, each in enumerate(ids) if each == token]
        if len(positions) < len(sources) or not sources:
            self._miscounted(len(positions), len(sources))
        processor, images, total = self._processor_for(options), [], 0
        for number, source in enumerate(sources):
            images.append(self._image(number, source, processor, total, salt))
            total = images[-1].end
        if len(positions) == len(images):
            return _expand(ids, positions, images)
        if len(positions) == total:
            placed = [_moved(image, positions[image.start]) for image in images]
            if all(positions[x.end - 1] == y.end - 1 for x, y in zip(images, placed, strict=True)):
                return ids, tuple(placed)
        self._miscounted(len(positions), len(sources))

    def within(self, images: tuple[Image, ...], start: int, end: int) -> tuple[Image, ...]:
        """The images of a prompt that keeps only its tokens from `start` to `end`."""
        if any(image.start < cut < image.end for image in images for cut in (start, end)):
            raise VLLMValidationError(
                "truncate_prompt_tokens would cut through an image. Shorten the prompt instead.",
                parameter="truncate_prompt_tokens",
            )
        return tuple(_moved(x, x.start - start) for x in images if start <= x.start < end)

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
        asked, allowed = (each.tokens(*each.largest(self._max_model_len)) for each in both)
        if asked > allowed:
            expected = f"such that an image has at most the {allowed} tokens that the engine allows"
            checks.refuse("mm_processor_kwargs", options, expected)
        return processor

    def _image(
        self, number: int, source: Any, processor: ImageProcessor, start: int, salt: str | None
    ) -> Image:
        small = isinstance(source, LowDetail)
        with reading(number):
            image = open_image(source.source if small else source, self._config)
            if max(image.size) > _MAX_ASPECT * min(image.size):
                refuse_image(number, f"one side is over {_MAX_ASPECT} times the other")
            if small:
                image = to_rgb(image).copy()
                image.thumbnail(_LOW_DETAIL_SIZE)
            end = start + processor.tokens(*processor.size_for(*image.size))
            if end > self._max_model_len:  # Found before the work of decoding it.
                refuse_image(
                    number,
                    f"with it, the images take {end} tokens, and this model's maximum context "
                    f"length is {self._max_model_len}. Send fewer or smaller images",
                    PromptTooLongError,
                )
            image = to_rgb(image)
        fitted = processor.fit(image)
        pixels = fitted.tobytes()
        # With the salt, so that how fast an image is encoded tells nothing of others' requests.
        digest = sha256(sha256(repr((salt, fitted.size)).encode()).digest() + pixels).digest()
        return Image(start, start + processor.tokens(*fitted.size), *fitted.size, pixels, digest)

    def _miscounted(self, found: int, images: int) -> NoReturn:
        raise VLLMValidationError(
            f"The prompt has {found} image placeholder(s) (token {self._processor.token_id}) and "
            f"{images} image(s). Give one placeholder for each image.",
            parameter="multi_modal_data",
        )


def load_image_reader(config: EngineConfig, max_model_len: int) -> ImageReader | None:
    processor = load_image_processor(config)
    return None if processor is None else ImageReader(processor, config.image_config, max_model_len)


def _moved(image: Image, start: int) -> Image:
    return replace(image, start=start, end=start + image.end - image.start)


def _expand(
    ids: list[int], positions: list[int], images: list[Image]
) -> tuple[list[int], tuple[Image, ...]]:
    expanded: list[int] = []
    placed, done = [], 0
    for position, image in zip(positions, images, strict=True):
        expanded += ids[done:position]
        placed.append(_moved(image, len(expanded)))
        expanded += [ids[position]] * (image.end - image.start)
        done = position + 1
    return expanded + ids[done:], tuple(placed)
