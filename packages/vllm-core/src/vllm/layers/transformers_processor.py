"""A processor that is the checkpoint's own, from Transformers, so that prompt ids equal its."""

import threading
from abc import abstractmethod
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import numpy as np

from vllm.config import ModelConfig
from vllm.config.hub import ModelFiles
from vllm.layers.processor import InputProcessor, Piece, Processed

_ARGUMENTS = {"image": "images", "video": "videos", "audio": "audio"}
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")
_FRAME_OPTIONS = ("fps", "num_frames")  # They are for `choose_frames`.
_LOADING = threading.Lock()


class TransformersProcessor(InputProcessor):
    """Gives the checkpoint's `AutoProcessor` one item at a time, with only its placeholder as text.

    A subclass sets `modality`, and in `__init__`, `token_id` and `placeholder_ids`.
    """

    _source: tuple[ModelFiles, bool]

    @classmethod
    def load(cls, model: ModelConfig) -> Self:
        loaded = super().load(model)
        loaded._source = model.files, model.trust_remote_code
        return loaded

    @property
    def backing(self) -> Any:
        """Transformers' processor. It is loaded when it is first needed."""
        with _LOADING:
            return _auto_processor(*self._source)

    def process(self, item: Any, tokenizer: Any) -> Processed:
        backing = self.backing
        text = "".join(backing.tokenizer.decode([token]) for token in self.replaced_ids)
        outputs = backing(
            text=[text], add_special_tokens=False, return_tensors="pt", **self.arguments(item)
        )
        token_ids = outputs["input_ids"][0].tolist()
        arrays = {
            key: value.numpy()
            for key, value in outputs.items()
            if key not in _PER_TOKEN and hasattr(value, "numpy")
        }
        return Processed(token_ids, self.pieces(arrays, token_ids.count(self.token_id)))

    def arguments(self, item: Any) -> dict[str, Any]:
        """Of the call to `backing`, besides the text."""
        given = {key: self.settings[key] for key in self.options if key in self.settings}
        if self.modality == "audio":
            given["sampling_rate"] = self.sampling_rate
        if self.modality == "video":
            metadata = {
                "fps": item.fps,
                "total_num_frames": item.total_frames,
                "frames_indices": item.indices,
            }
            given = {key: value for key, value in given.items() if key not in _FRAME_OPTIONS}
            given |= {"video_metadata": [metadata], "do_sample_frames": False}
            item = item.frames
        return {_ARGUMENTS[self.modality]: [item], **given}

    def pieces(self, arrays: Mapping[str, np.ndarray], tokens: int) -> list[Piece]:
        """Override it to cache tiles apart, to keep sizes on the host, or to give coordinates."""
        return [Piece(tokens, arrays)]

    @abstractmethod
    def largest_item(self, max_model_len: int) -> Any:
        """A blank one, as `process` takes it, that takes as much memory to encode as any."""

    def largest_piece(self, max_model_len: int) -> Piece:
        pieces = self.process(self.largest_item(max_model_len), None).pieces
        return max(pieces, key=lambda piece: piece.tokens)


@cache
def _auto_processor(files: ModelFiles, trust_remote_code: bool) -> Any:
    from transformers import AutoProcessor

    return AutoProcessor.from_pretrained(
        files.name,
        revision=files.revision,
        cache_dir=files.download_dir,
        token=files.token,
        trust_remote_code=trust_remote_code,
    )
