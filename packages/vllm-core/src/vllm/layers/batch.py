"""One step's input, as a model sees it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from vllm.ops.attention import AttentionBackend, BatchLayout
from vllm.ops.state import StateLayout

T = TypeVar("T")


class InputSpan(NamedTuple):
    """Where an encoder input lies in a step, from its first feature there to its last."""

    modality: str
    first: int  # Among the step's tokens.
    end: int
    row: int  # Its request's,
    position: int  # and where `first` is in that.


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
    # int32 [tokens, axes], if its `InputProcessor` has axes. Each axis is contiguous.
    coordinates: Tensor | None = None
    # Encoders' features, each with the first token that it replaces. Only a pipeline's first stage
    # has them, and every stage has `inputs`. A step with either is never replayed.
    features: Sequence[tuple[int, Tensor]] = ()
    token_types: Tensor | None = None  # If the model pools: 1 in a pair's second text, or else 0.
    inputs: Sequence[InputSpan] = ()
    layouts: dict[AttentionBackend, BatchLayout] = field(default_factory=dict)  # Behind `plans`.
    _derived: dict[Hashable, Any] = field(default_factory=dict)
    in_prompt: Iterable[bool] = ()  # For each request: whether it starts among its given tokens.
    cross_slots: Tensor | None = None  # int32 [tokens], if `CrossAttention` is absorbed.

    def derive(self, key: Hashable, make: Callable[[], T]) -> T:
        """One value for all layers that ask with `key`. Only for a step that is never replayed."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]

    def embed(self, embedding: Callable[[Tensor], Tensor]) -> Tensor:
        """The tokens' embeddings, with features in their places, cut to the hidden size."""
        x = embedding(self.token_ids)
        for first, rows in self.features:
            x[first : first + len(rows)] = rows[:, : x.shape[1]]
        return x

    def narrow(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Drop the tokens that nobody will read. Optional; call it once no layer mixes tokens."""
        if self.logits_indices is None:
            return tensors
        self.narrowed = True
        return tuple(tensor.index_select(0, self.logits_indices) for tensor in tensors)
