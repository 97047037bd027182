"""Tensors under a checkpoint's names, in the forms that callers have them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from vllm import checks

NamedTensors = Mapping[str, Tensor] | Iterable[tuple[str, Tensor]]


def batches(weights: NamedTensors) -> Iterator[dict[str, Tensor]]:
    """All at once if they all exist already, and else one at a time."""
    if isinstance(weights, str | Tensor) or not isinstance(weights, Iterable):
        checks.refuse("weights", weights, "a dict of tensors, or pairs of a name and a tensor")
    pairs = weights.items() if isinstance(weights, Mapping) else weights
    if isinstance(pairs, Collection):
        yield dict(map(_checked, pairs))
    else:
        yield from (dict([_checked(pair)]) for pair in pairs)


def _checked(pair: Any) -> tuple[str, Tensor]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        checks.refuse("weights", pair, "pairs of a name and a tensor")
    name, tensor = pair
    if not isinstance(tensor, Tensor) or tensor.is_meta:
        checks.refuse(name, tensor, "a tensor that holds values")
    if hasattr(tensor, "full_tensor"):
        checks.reject(name, "is one rank's shard. Pass its full_tensor().")
    return name, tensor.detach()
