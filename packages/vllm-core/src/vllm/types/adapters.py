"""An adapter in host memory, and what a model offers it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class AdapterTargets(NamedTuple):
    """The modules that an adapter may change, as the model's checkpoint names them."""

    sizes: dict[str, tuple[int, int]]  # Inputs and outputs. An embedding's inputs are its rows.
    renames: Mapping[str, str]  # As in `CausalLM`.
    # Those that it may replace whole, with the shape of each of their tensors.
    replaceable: Mapping[str, Mapping[str, tuple[int, ...]]] = {}
    tied: Mapping[str, str] = {}  # From a head to the embedding whose weight it shares.


class Replacement(NamedTuple):
    """An adapter's own tensors for a module, in place of the base's."""

    weight: Tensor
    bias: Tensor | None = None
    token_ids: Tensor | None = None  # If set, `weight` has only these tokens' rows.


@dataclass(eq=False, frozen=True)
class Adapter:
    name: str
    identity: bytes  # A hash of its contents.
    # For each module, lora_A [rank, inputs] and lora_B [outputs, rank] times the scale.
    matrices: dict[str, tuple[Tensor, Tensor]]
    replacements: dict[str, Replacement] = field(default_factory=dict)


class AdapterUse(NamedTuple):
    """Where on the device a request's adapter is."""

    slot: int
    load: Adapter | None  # Set if the slot holds another one so far.
