"""A prompt's images, videos and sounds: checked, processed, and given their tokens."""

import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from hashlib import sha256
from itertools import groupby, takewhile
from typing import Any

from vllm import checks
from vllm.config import EngineConfig
from vllm.exceptions import PromptTooLongError, VLLMValidationError
from vllm.frontend.media import split_items
from vllm.frontend.media.audio import read_audio
from vllm.frontend.media.images import open_image, to_rgb
from vllm.frontend.media.sources import UnusableError, reading, refuse_item
from vllm.frontend.media.video import read_video
from vllm.frontend.placeholders import Item, Items, check_placeholders, expand, place
from vllm.frontend.prompts import Retokenize
from vllm.frontend.turns import LowDetail
from vllm.layers.multimodal import load_processors
from vllm.layers.processor import InputProcessor, Piece, with_options
from vllm.types.encoder_input import EncoderInput, PackedArray

_MAX_ASPECT = 200  # Fitting a sliver's short side would make its long one huge.
_LOW_DETAIL_SIZE = 512, 512  # As OpenAI's.
_THREADS = min(os.cpu_count() or 1, 8)
_PLURALS = {"image": "images", "video": "videos", "audio": "sounds"}


class MediaReader:
    def __init__(
        self,
        processors: Sequence[InputProcessor],
        config: EngineConfig,
        tokenizer: Any,
        max_model_len: int,
    ) -> None:
        self.processors = {each.modality: each for each in processors}
        # The one whose item is read by cross-attention, if the model is an encoder and a decoder.
        self.cross = next((each for each in processors if each.cross_tokens), None)
        self._config, self._step_tokens = config.media_config, config.step_tokens
        self._tokenizer, self._max_model_len = tokenizer, max_model_len
        self.placeholders = {  # What stands for an item in a prompt's text.
            each.modality: self._text(each.placeholder_ids)
            for each in processors
            if tokenizer is not None and not each.cross_tokens
        }

    def read(
        self,
        ids: list[int],
        data: Any,
        options: Any,
        salt: str | None,
        retokenize: Retokenize | None = None,
    ) -> tuple[list[int], tuple[EncoderInput, ...]]:
        """`ids` has one placeholder for each item, or already all the tokens of each.

        With no item of its modality, a placeholder is a token like any other.
        """
        if isinstance(data, Future):
            items: Items = data.result()
        else:
            items = self._load(data, options, salt, ids)
        if self.cross is not None:
            return ids, tuple(x for (item,) in items.values() for x, _ in item.inputs)
        if not items:
            return ids, ()
        ids = expand(ids, items, self._tokenizer, retokenize)
        inputs = place(ids, items)
        for each in inputs:
            if each.atomic and each.end - each.start > self._step_tokens:
                reason = (
                    f"one step must compute its {each.end - each.start} tokens, and "
                    f"max_num_batched_tokens is {self._step_tokens}"
                )
                refuse_item(each.modality, each.number, reason)
        return ids, inputs

    def within(
        self, inputs: tuple[EncoderInput, ...], start: int, end: int
    ) -> tuple[EncoderInput, ...]:
        """The inputs of a prompt that keeps only its tokens from `start` to `end`."""
        for (modality, _), group in groupby(inputs, lambda each: (each.modality, each.number)):
            pieces = list(group)
            if any(pieces[0].start < cut < pieces[-1].end for cut in (start, end)):
                what = {"image": "an image", "video": "a video"}.get(modality, "a sound")
                raise VLLMValidationError(
                    f"truncate_prompt_tokens would cut through {what}. Shorten the prompt instead.",
                    parameter="truncate_prompt_tokens",
                )
        return tuple(x.moved(-start) for x in inputs if not x.runs or start <= x.start < end)

    def read_ahead(self, prompts: Iterable[Any]) -> Iterator[Any]:
        """As `Preparer.read_ahead`. A prompt's data becomes a `Future`, which `read` takes."""
        pool, ahead = ThreadPoolExecutor(_THREADS, "media"), deque[Any]()
        try:
            for prompt in prompts:
                if (
                    isinstance(prompt, Mapping)
                    and isinstance(data := prompt.get("multi_modal_data"), Mapping)
                    and data
                ):
                    options, salt = prompt.get("mm_processor_kwargs"), prompt.get("cache_salt")
                    prompt = {
                        **prompt,
                        "multi_modal_data": pool.submit(self._load, data, options, salt),
                    }
                ahead.append(prompt)
                if len(ahead) > 2 * _THREADS:
                    yield ahead.popleft()
            yield from ahead
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _load(
        self, data: Any, options: Any, salt: str | None, ids: list[int] | None = None
    ) -> Items:
        """With the prompt's `ids`, one that lacks placeholders is refused before any decoding."""
        sources = self._sources(data)
        if self.cross is not None and (count := len(sources.get(self.cross.modality, ()))) != 1:
            raise VLLMValidationError(
                f"Each prompt of this model needs exactly one {self.cross.modality} item in "
                f"multi_modal_data, and this has {count}.",
                parameter="multi_modal_data",
            )
        if self.cross is None and ids is not None:
            for modality, given in sources.items():
                check_placeholders(ids, self.processors[modality], len(given))
        items: dict[InputProcessor, list[Item]] = {}
        used = 0
        for processor in self._processors_for(options) if sources else ():
            for number, source in enumerate(sources.get(processor.modality, ())):
                item = self._item(processor, number, source, used, salt)
                items.setdefault(processor, []).append(item)
                used += len(item.token_ids)
        return items

    def _sources(self, data: Any) -> dict[str, list[Any]]:
        sources = {}
        for modality, given in checks.mapping(
            "multi_modal_data", {} if data is None else data
        ).items():
            if given is None or (isinstance(given, list) and not given):
                continue
            if modality not in self.processors:
                known = " or ".join(map(repr, self.processors))
                checks.refuse("multi_modal_data", modality, f"keyed by {known}, for this model")
            items, limit = split_items(modality, given), self._config.limit_mm_per_prompt[modality]
            if len(items) > limit:
                expected = f"at most {limit} {_PLURALS[modality]} (limit_mm_per_prompt)"
                checks.refuse("multi_modal_data", len(items), expected)
            if items:
                sources[modality] = items
        return sources

    def _processors_for(self, options: Any) -> list[InputProcessor]:
        usual = list(self.processors.values())
        changed = usual if options is None else with_options(usual, options)
        for asked, own in zip(changed, usual, strict=True):
            if asked is own:
                continue
            allowed = own.max_tokens(self._max_model_len)
            if asked.max_tokens(self._max_model_len) > allowed:
                expected = f"such that each {own.modality} has at most the {allowed} tokens that "
                checks.refuse("mm_processor_kwargs", options, expected + "the engine allows")
        return changed

    def _item(
        self, processor: InputProcessor, number: int, source: Any, used: int, salt: str | None
    ) -> Item:
        """The items before it have `used` tokens."""
        modality = processor.modality
        with reading(modality, number):
            if modality == "image":
                decoded: Any = self._image(processor, number, source, used)
            elif modality == "video":
                decoded = read_video(source, self._config, processor.choose_frames)
                _check_aspect(decoded.frames.shape[1:3])
            else:
                decoded = read_audio(source, self._config, processor.sampling_rate)
        try:
            token_ids, pieces = processor.process(decoded, self._tokenizer)
        except VLLMValidationError:
            raise
        except ValueError as error:  # As Transformers' processors refuse what doesn't suit them.
            refuse_item(modality, number, f"{error!s:.300}".rstrip("."))
        self._check_room(modality, number, used + len(token_ids))
        inputs = [(_packed(processor, number, piece, salt), piece.tokens) for piece in pieces]
        edges = (self._plain(processor, each) for each in (token_ids, token_ids[::-1]))
        return Item(token_ids, inputs, *edges)

    def _image(self, processor: InputProcessor, number: int, source: Any, used: int) -> Any:
        small = isinstance(source, LowDetail)
        image = open_image(source.source if small else source, self._config)
        _check_aspect(image.size)
        if small:
            image = to_rgb(image).copy()
            image.thumbnail(_LOW_DETAIL_SIZE)
        self._check_room("image", number, used + processor.min_tokens(*image.size))
        return to_rgb(image)

    def _check_room(self, modality: str, number: int, tokens: int) -> None:
        if tokens > self._max_model_len:
            plural = _PLURALS[modality]
            reason = (
                f"with it, the {plural} take {tokens} tokens, and this model's maximum context "
                f"length is {self._max_model_len}. Send fewer or smaller {plural}"
            )
            refuse_item(modality, number, reason, PromptTooLongError)

    def _plain(self, processor: InputProcessor, token_ids: list[int]) -> int:
        """How many of the first tokens are text that could merge with the prompt's."""
        if self._tokenizer is None or not token_ids:
            return 0
        fixed = {processor.token_id, *processor.placeholder_ids} | self._special
        return len(list(takewhile(lambda token: token not in fixed, token_ids)))

    @cached_property
    def _special(self) -> set[int]:
        added: Mapping[int, Any] = getattr(self._tokenizer, "added_tokens_decoder", {})
        return {token for token, each in added.items() if each.special}

    def _text(self, ids: Sequence[int]) -> str:
        return "".join(self._tokenizer.decode([token]) for token in ids)


def load_media_reader(
    config: EngineConfig, tokenizer: Any, max_model_len: int
) -> MediaReader | None:
    processors = load_processors(config)
    return MediaReader(processors, config, tokenizer, max_model_len) if processors else None


def _check_aspect(sides: Sequence[int]) -> None:
    if max(sides) > _MAX_ASPECT * min(sides):
        raise UnusableError(f"one side is over {_MAX_ASPECT} times the other")


def _packed(processor: InputProcessor, number: int, piece: Piece, salt: str | None) -> EncoderInput:
    arrays = {name: PackedArray.pack(array) for name, array in piece.arrays.items()}
    coordinates = None if piece.coordinates is None else PackedArray.pack(piece.coordinates)
    metadata = dict(piece.metadata)
    # With the salt, so that how fast one is encoded tells nothing of others' requests.
    header = repr((salt, processor.modality, arrays, metadata, coordinates))
    digest = sha256(sha256(header.encode()).digest())
    for array in filter(None, [*arrays.values(), coordinates]):
        digest.update(array.data)
    return EncoderInput(
        modality=processor.modality,
        content_hash=digest.digest(),
        arrays=arrays,
        metadata=metadata,
        coordinates=coordinates,
        atomic=processor.atomic,
        number=number,
    )
