"""Puts encoder inputs, of any requests, in batches, and runs the model's encoder on them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor

from vllm.config import EngineConfig
from vllm.exceptions import PluginError
from vllm.layers.multimodal import MultiModalLM
from vllm.layers.processor import InputProcessor
from vllm.platform import Platform
from vllm.types.encoder_input import EncoderInput, PackedArray


class Encoder:
    def __init__(
        self,
        config: EngineConfig,
        platform: Platform,
        model: MultiModalLM,
        processors: Sequence[InputProcessor],
    ) -> None:
        self.model, self.processors = model, {each.modality: each for each in processors}
        self._config, self._platform = config, platform

    def batches(self, inputs: Iterable[EncoderInput]) -> Iterator[list[EncoderInput]]:
        alike = defaultdict(list)
        for each in inputs:
            shapes = tuple((name, array.shape) for name, array in each.arrays.items())
            alike[each.modality, self.processors[each.modality].ragged or shapes].append(each)
        for group in alike.values():
            batch: list[EncoderInput] = []
            load = 0.0
            for each in group:
                if batch and load + self._share(each) > 1 + 1e-9:
                    yield batch
                    batch, load = [], 0
                batch.append(each)
                load += self._share(each)
            yield batch

    def run(self, batch: Sequence[EncoderInput]) -> Sequence[Tensor] | Tensor:
        """Each one's features."""
        processor = self.processors[batch[0].modality]
        results = self.model.encode_pieces(processor, [self._upload(each) for each in batch])
        for each, features in zip(batch, results, strict=True):
            if len(features) != self._tokens(each):
                raise PluginError(
                    f"{type(self.model).__name__} made {len(features)} features of a piece, and "
                    f"{type(processor).__name__} gave it {self._tokens(each)} tokens."
                )
        return results

    def fullest_batches(self) -> list[list[EncoderInput]]:
        """For the profile run: one for each modality that a request may have."""
        limits, batches = self._config.media_config.limit_mm_per_prompt, []
        for modality, processor in self.processors.items():
            if limits[modality] and self.model.encodes:
                piece = processor.largest_piece(self._config.model_config.max_model_len)
                largest = EncoderInput(
                    modality=modality,
                    content_hash=b"",
                    arrays={name: PackedArray.pack(x) for name, x in piece.arrays.items()},
                    metadata=dict(piece.metadata),
                    runs=((0, piece.tokens),),
                )
                batches.append([largest] * math.ceil(1 / self._share(largest) - 1e-9))
        return batches

    def _tokens(self, each: EncoderInput) -> int:
        return self.processors[each.modality].cross_tokens or each.tokens

    def _share(self, each: EncoderInput) -> float:
        """Of a full batch."""
        processor = self.processors[each.modality]
        values = sum(math.prod(array.shape) for array in each.arrays.values())
        return max(self._tokens(each) / processor.batch_tokens, values / processor.batch_values)

    def _upload(self, each: EncoderInput) -> dict[str, Any]:
        dtype, piece = self._config.model_config.dtype, dict(each.metadata)
        for name, array in each.arrays.items():
            tensor = self._platform.upload(array.unpack().copy())  # PyTorch wants it writable.
            casts = self.processors[each.modality].casts_floats and tensor.is_floating_point()
            piece[name] = tensor.to(dtype) if casts else tensor
        return piece
