"""One step's input, as a model sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vllm.ops.attention import AttentionBackend
from vllm.ops.state import StateLayout


@dataclass(slots=True)
class Batch:
    """The tokens of all requests in a step, end to end."""

    token_ids: Tensor  # int32 [tokens]
    positions: Tensor
    plans: dict[AttentionBackend, Any]
    logits_indices: Tensor | None = None  # If set, only these tokens' hidden states will be read.
    narrowed: bool = False
    states: StateLayout | None = None  # If the model has recurrent layers.
    count: Tensor | None = None  # int32 [1]. If set, the tokens from this one on are padding.
    coordinates: Tensor | None = None  # int32 [tokens, axes], if its `ImageProcessor` has axes.
    # Images' features, each with the first token that it replaces. Such a step is never replayed.
    features: Sequence[tuple[int, Tensor]] = ()
    token_types: Tensor | None = None  # If the model pools: 1 in a pair's second text, or else 0.

    def embed(self, embedding: Callable[[Tensor], Tensor]) -> Tensor:
        """The tokens' embeddings, with those of images in their places."""
        x = embedding(self.token_ids)
        for first, rows in self.features:
            x[first : first + len(rows)] = rows
        return x

    def narrow(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Drop the tokens that nobody will read. Optional; call it once no layer mixes tokens."""
        if self.logits_indices is None:
            return tensors
        self.narrowed = True
        return tuple(tensor.index_select(0, self.logits_indices) for tensor in tensors)
